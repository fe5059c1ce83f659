"""From a translated port's run to a folder that the original class loads, with no PyTorch."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from etils import epath
from jax.typing import DTypeLike

from bridge._compare.sides.tree import Tree, is_float
from bridge._files.safetensors import read_metadata, write_safetensors
from bridge._hints import Hints
from bridge._match.mapping import load_mapping
from bridge._match.way_back import tensors_of
from bridge._read.load import open_snapshot
from bridge._translate.folder import CONFIG, WEIGHTS, OriginalFacts, sample_of
from bridge._write.save import with_tokenizer
from minillm_jax._base.errors import require
from minillm_jax._base.user_code import failing_as
from minillm_jax._checkpoint.lazy_array import LazyArray
from minillm_jax._checkpoint.snapshot import on_one_device
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES, write_sidecars
from minillm_jax._io.destination import Destination, Output
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import exists, locate, to_json
from minillm_jax._io.staging import staged
from minillm_jax._io.transfer import local_copy
from minillm_jax._model.calls import for_inference
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._train.setup.factory import named_module

FILE, MARK = "model.safetensors", "minillm_translated_back"
SAME = 1e-3
"""The most that rounding moves a port's outputs from the module's, as the check allows."""


def convert_back(
    source: str,
    dest: str,
    mapping: str,
    module: str,
    *,
    hints: Hints,
    dtype: DTypeLike | None,
    tokenizer: str | None,
    allows_changes: bool,
    force: bool,
) -> None:
    rules, folder = load_mapping(mapping), locate(mapping).parent
    facts, snapshot = OriginalFacts.read(folder), open_snapshot(source, hints, "float32")
    destination = Destination(
        locate(dest), OUTPUT, force, [source, folder, module.rpartition(":")[0]]
    )
    destination.require_free()
    port = snapshot.to_model(named_module(module, snapshot), source)
    blanks = {name: np.broadcast_to(np.float32(0), shape) for name, shape in facts.shapes.items()}
    tensors = tensors_of(rules._conversion(blanks, Tree.of(port), None)) | facts.rest
    if not allows_changes:
        _require_the_same_function(port, folder, facts, module)
    has_config = exists(folder / CONFIG)
    if not has_config:  # `load_state_dict` wants a tied tensor under each of its names.
        tensors |= {name: tensors[first] for name, first in rules._contents.tied.items()}
    lazy = {name: LazyArray.of(x) for name, x in tensors.items()}
    lazy = {name: x.astype(dtype) if dtype and is_float(x) else x for name, x in lazy.items()}
    with staged(destination) as target:
        target.mkdir()
        write_safetensors(target / FILE, lazy, **{MARK: "1"})
        write_sidecars(target, with_tokenizer(snapshot, tokenizer).sidecars)
        if has_config:
            config = read_json(folder / CONFIG) | {"dtype": str(np.dtype(dtype or "float32"))}
            (target / "config.json").write_bytes(to_json(config))


def _require_the_same_function(
    port: Any, folder: epath.Path, facts: OriginalFacts, address: str
) -> None:
    """With the weights that were translated, the port must still give what PyTorch gave."""
    first, own = open_snapshot(folder / WEIGHTS, Hints(), "float32").arrays, named_arrays(port)
    model = for_inference(
        Skeleton.of(port).fill(own | on_one_device({k: x for k, x in first.items() if k in own}))
    )
    with jax.default_matmul_precision("highest"), failing_as(f"{address} failed"):
        found = sample_of(jax.tree.leaves(model(*map(jax.numpy.asarray, facts.inputs))))
    error = np.linalg.norm(found - facts.sample) if found.shape == facts.sample.shape else np.inf
    require(
        error <= SAME * np.linalg.norm(facts.sample),
        f"{address} no longer computes what was translated, so the original class would not "
        "compute what you trained. Make the same change in PyTorch, and give --allow changed-code.",
    )


def _is_ours(path: epath.Path) -> bool:
    try:
        return exists(path / FILE) and MARK in read_metadata(Path(local_copy(path / FILE)))
    except safetensors.SafetensorError:
        return False


OUTPUT = Output(
    noun="model that came back from a translation",
    is_one=_is_ours,
    could_write=lambda _, name: name in (FILE, "config.json", *SIDECAR_NAMES),
)
