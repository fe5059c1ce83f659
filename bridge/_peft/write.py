"""A LoRA run's adapter, for the model that transformers makes of its base."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from jax.typing import DTypeLike

from bridge._files.safetensors import write_safetensors
from bridge._files.sources import ADAPTER, ADAPTER_WEIGHTS
from bridge._layouts.fitting import fitted
from bridge._layouts.hugging_face.choice import HUGGING_FACE
from bridge._layouts.table import Table
from bridge._load import checked_weights
from bridge._peft.read import PREFIX
from minillm_jax._data.tokenizer import SOURCE_CONFIG, SOURCE_TRAINER, write_companions
from minillm_jax._errors import InputError, log, require
from minillm_jax._files import to_json
from minillm_jax._hub import is_hub_id
from minillm_jax._storage.lazy_array import LazyArray
from minillm_jax._storage.snapshot import Snapshot


def peft_writer(snapshot: Snapshot, dtype: DTypeLike | None) -> Callable[[Snapshot, Path], None]:
    if snapshot.adapter is None:
        raise InputError("Only a run with --lora-rank has an adapter; convert that run's folder.")
    require(not snapshot.optimizer, "An adapter holds no optimizer; leave out --with-optimizer.")
    return functools.partial(
        _write, Table(fitted(snapshot, HUGGING_FACE)[1], snapshot.config), dtype
    )


def _write(table: Table, dtype: DTypeLike | None, snapshot: Snapshot, folder: Path) -> None:
    assert snapshot.adapter is not None
    factors, tensors, ranks = snapshot.adapter.factors, dict[str, np.ndarray](), dict[str, int]()
    for theirs, ours in table.names.items():
        if not factors.keys() & ours:
            continue
        # Where they stack several of our matrices, the ranks add up.
        a = np.concatenate([factors[name].a.read() for name in ours if name in factors])
        nothing = {name: np.zeros((snapshot.weights[name].shape[0], 0), a.dtype) for name in ours}
        b = scipy.linalg.block_diag(
            *(factors[x].b.read() if x in factors else nothing[x] for x in ours)
        )
        module = theirs.removesuffix(".weight")
        ranks[module] = len(a)
        tensors |= {f"{PREFIX}{module}.lora_{x}.weight": y for x, y in (("A", a), ("B", b))}
    first = next(iter(factors.values()))
    rank, scale = first.a.shape[0], first.scale
    larger = {re.escape(module): own for module, own in ranks.items() if own != rank}
    endings = sorted({module.rpartition(".")[2] for module in ranks})
    is_every = len(ranks) == len(endings) * snapshot.config.n_layers
    config = {
        **{"peft_type": "LORA", "task_type": "CAUSAL_LM", **_base(snapshot)},
        **{"r": rank, "lora_alpha": _plain(scale * rank), "lora_dropout": 0.0, "bias": "none"},
        "target_modules": endings if is_every else list(ranks),
        "rank_pattern": larger,
        "alpha_pattern": {module: _plain(scale * own) for module, own in larger.items()},
    }
    folder.mkdir()
    lazy = {name: LazyArray.of(tensor) for name, tensor in tensors.items()}
    write_safetensors(folder / ADAPTER_WEIGHTS[0], checked_weights(lazy, dtype))
    (folder / ADAPTER).write_bytes(to_json(config))
    files = snapshot.companions.items()
    write_companions(folder, {x: y for x, y in files if x not in (SOURCE_CONFIG, SOURCE_TRAINER)})


def _plain(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number


def _base(snapshot: Snapshot) -> dict[str, Any]:
    """It is named only if transformers would load those very weights from there."""
    name = (snapshot.adapter and snapshot.adapter.base) or ""
    folder, is_theirs = Path(name).expanduser(), SOURCE_CONFIG in snapshot.companions
    if name and is_theirs and (folder / "config.json").exists() and not (folder / ADAPTER).exists():
        return {"base_model_name_or_path": str(folder.resolve())}
    if is_theirs and is_hub_id(name) and not folder.exists():
        repository, _, revision = name.partition("@")
        return {"base_model_name_or_path": repository, "revision": revision or None}
    log.warning(
        "The run's base is no Hugging Face model that is known here, so the adapter names none. "
        "`minillm convert %s BASE --to llama` writes it, for PeftModel.from_pretrained.",
        snapshot.run and snapshot.run / "base",
    )
    return {"base_model_name_or_path": None}
