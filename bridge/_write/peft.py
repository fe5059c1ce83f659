"""A LoRA run's adapter, for the model that transformers makes of its base."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from jax.typing import DTypeLike

from bridge._files.safetensors import write_safetensors
from bridge._hints import Hints
from bridge._layouts.fitting import fitted
from bridge._layouts.hugging_face.choice import (
    CLASS_WITH_VISION,
    HUGGING_FACE,
    IN_MEMORY_WITH_VISION,
)
from bridge._layouts.table import Table
from bridge._layouts.tokenizer_class import as_we_tokenize
from bridge._read.load import checked_weights, open_checkpoint
from bridge._read.peft import PREFIX, TOKEN_ROWS
from bridge._read.peft_base import difference_from, metadata_for
from bridge._read.sources import ADAPTER, ADAPTER_WEIGHTS
from minillm_jax._base.errors import InputError, log, require
from minillm_jax._checkpoint.lazy_array import LazyArray
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import (
    SOURCE_CONFIG,
    SOURCE_TRAINER,
    Tokenizer,
    sidecar_json,
    write_sidecars,
)
from minillm_jax._io.hub import is_hub_id
from minillm_jax._io.paths import to_json
from minillm_jax._model.config_diff import differing_fields


def peft_writer(snapshot: Snapshot, dtype: DTypeLike | None) -> Callable[[Snapshot, Path], None]:
    if snapshot.adapter is None:
        raise InputError("Only a run with --lora-rank has an adapter; convert that run's folder.")
    require(not snapshot.optimizer, "An adapter holds no optimizer; leave out --with-optimizer.")
    source = sidecar_json(snapshot.sidecars, SOURCE_CONFIG)
    has_vision = source.get("architectures") == [CLASS_WITH_VISION]
    layout = IN_MEMORY_WITH_VISION if has_vision else fitted(snapshot, HUGGING_FACE)[1]
    metadata = _metadata_of_the_named_base(snapshot)
    if not (names_its_base := metadata is not None):
        metadata = metadata_for(snapshot.adapter.weights, snapshot.config)
        log.warning(
            "No Hugging Face model that is known here holds the run's base, so the adapter names "
            "none. Give PeftModel.from_pretrained %s.",
            f"the {CLASS_WITH_VISION} that the run began with"
            if has_vision
            else f"what `minillm convert {snapshot.run}/base BASE --to llama` writes",
        )
    base = snapshot.adapter.base if names_its_base else None
    return functools.partial(_write, Table(layout, snapshot.config), dtype, base, metadata)


def _write(
    table: Table,
    dtype: DTypeLike | None,
    base: str | None,
    metadata: Any,
    snapshot: Snapshot,
    folder: Path,
) -> None:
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
    is_every &= table.layout is not IN_MEMORY_WITH_VISION  # Its tower has the same endings.
    config: dict[str, Any] = {
        **{"peft_type": "LORA", "task_type": "CAUSAL_LM"},
        **_named(base),
        **{"r": rank, "lora_alpha": _plain(scale * rank), "lora_dropout": 0.0, "bias": "none"},
        "target_modules": endings if is_every else list(ranks),
        "rank_pattern": larger,
        "alpha_pattern": {module: _plain(scale * own) for module, own in larger.items()},
    }
    ids, modules = (
        list(snapshot.adapter.token_ids),
        {"embed": table.layout.embed, "head": table.layout.head},
    )
    for name in snapshot.adapter.rows:  # peft's rows replace the base's, whatever its name says.
        module = modules[name].removesuffix(".weight")
        tensors[f"{PREFIX}{module}{TOKEN_ROWS}"] = snapshot.weights[name].read()[ids]
        config.setdefault("trainable_token_indices", {})[module.rpartition(".")[2]] = ids
    folder.mkdir()
    lazy = {name: LazyArray.of(tensor) for name, tensor in tensors.items()}
    write_safetensors(folder / ADAPTER_WEIGHTS[0], checked_weights(lazy, dtype), **metadata)
    (folder / ADAPTER).write_bytes(to_json(config))
    files = {x: y for x, y in snapshot.sidecars.items() if x not in (SOURCE_CONFIG, SOURCE_TRAINER)}
    words = Tokenizer.of_model(snapshot.sidecars, None)
    write_sidecars(folder, files | (as_we_tokenize(words, None) if words else {}))


def _plain(number: float) -> float:
    return round(number) if abs(number - round(number)) < 1e-9 else number


def _metadata_of_the_named_base(snapshot: Snapshot) -> dict[str, str] | None:
    """None unless transformers would load those very weights from what `--init` named.

    That may lack the rows of new tokens, if the adapter has them all.
    """
    assert snapshot.adapter is not None
    name, weights, config = snapshot.adapter.base, snapshot.adapter.weights, snapshot.config
    with contextlib.suppress(InputError):
        if not (name and SOURCE_CONFIG in snapshot.sidecars and _is_for_transformers(name)):
            return None
        base = open_checkpoint(name, Hints())
        rows = base.snapshot.vocab_size
        if (new := set(range(rows, config.vocab_size))) and new <= set(snapshot.adapter.token_ids):
            config = dataclasses.replace(config, vocab_size=rows)
            weights = weights | {
                end: weights[end].map(lambda table: table[:rows], (rows, config.d_model))
                for end in weights.keys() & {"embed", "head"}
            }
        metadata = metadata_for(weights, config)
        is_alike = not differing_fields(base.snapshot.config, config)
        if base.source and not base.also_reads and is_alike:
            return None if difference_from(metadata, base.snapshot, name) else metadata
    return None


def _is_for_transformers(name: str) -> bool:
    folder = Path(name).expanduser()
    is_plain = (folder / "config.json").exists() and not (folder / ADAPTER).exists()
    return is_plain if folder.exists() else is_hub_id(name)


def _named(base: str | None) -> dict[str, Any]:
    if base is None or Path(base).expanduser().exists():
        return {"base_model_name_or_path": base and str(Path(base).expanduser().resolve())}
    repository, _, revision = base.partition("@")
    return {"base_model_name_or_path": repository, "revision": revision or None}
