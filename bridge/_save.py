"""From a snapshot or a Flax model to any layout, on disk or as a state dict."""

import dataclasses
import functools
import importlib.resources
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from bridge._files.pickles import to_tensor, write_pickle
from bridge._files.safetensors import write_safetensors
from bridge._hints import Hints
from bridge._layouts import layout_named
from bridge._layouts.reshape import changes_between
from bridge._layouts.table import Layout, Table
from bridge._load import checked_cast, checked_weights, open_checkpoint
from bridge._optimizer import export_optimizer, write_training
from bridge._outputs import MODEL, PICO_CODE
from minillm_jax._data.answers import end_of_turn_ids
from minillm_jax._data.tokenizer import (
    GENERATION_CONFIG,
    SOURCE_CONFIG,
    TOKENIZER,
    Companions,
    Tokenizer,
    companion_json,
    read_companions,
    write_companions,
)
from minillm_jax._destination import Destination
from minillm_jax._errors import log, require
from minillm_jax._files import PathLike, holds, kind_of, locate, to_json
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.stock import what_differs
from minillm_jax._progress import Advance, progress
from minillm_jax._staging import staged
from minillm_jax._storage.run_folder import RunFolder, find_run
from minillm_jax._storage.saved import Saved
from minillm_jax._storage.snapshot import Lazy, Snapshot

if TYPE_CHECKING:
    import torch

Stored = TypeVar("Stored", bound=Snapshot | Saved)

SHARD_BYTES = 640 * 2**20  # What a conversion to llama holds in memory.


def save(
    model: nnx.Module,
    path: PathLike,
    layout: str = "llama",
    *,
    dtype: DTypeLike | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
) -> None:
    """Write the model as "minillm" (a file), or as "pico", "llama" or "jax" (a folder).

    Only "jax" can hold another module than the stock decoder. A model that was loaded or
    trained here brings its tokenizer, but a copy such as `nnx.merge` makes does not. `tokenizer`
    names one.
    """
    is_own = layout == "jax" and what_differs(model)
    source = with_tokenizer(Saved.of(model) if is_own else Snapshot.of(model), tokenizer)
    source = source.replace(weights=checked_weights(source.weights, dtype))
    if source.config and TOKENIZER not in source.companions:
        log.warning("%s gets no tokenizer, since the model has none; see tokenizer=.", path)
    reads = [tokenizer] if tokenizer else []
    if isinstance(source, Snapshot):
        write(source, path, layout, force, reads)
        return
    with staged(Destination(locate(path), MODEL, force, reads)) as target:
        RunFolder(locate(target)).write_saved(source)


def convert(
    source: PathLike,
    path: PathLike,
    layout: str,
    *,
    dtype: DTypeLike | None = None,
    with_optimizer: bool = False,
    tokenizer: PathLike | None = None,
    force: bool = False,
    **hints: Any,
) -> None:
    """From one layout to another a tensor at a time, keeping the dtype unless one is given."""
    origin = locate(source)
    if run := find_run(origin):
        reads: list[PathLike] = [run[0].checkpoints]
        require(
            not holds(run[0].checkpoints, path),
            f"{path} is among the source's checkpoints; choose another path.",
        )
    else:
        reads = [origin]
    opened = open_checkpoint(source, Hints(**hints))
    reads += opened.source.files if opened.source else []
    snapshot = (
        opened.with_optimizer() if with_optimizer else opened.snapshot.replace(optimizer=None)
    )
    snapshot = with_tokenizer(checked_cast(snapshot, dtype), tokenizer)
    write(snapshot, path, layout, force, reads + ([tokenizer] if tokenizer else []))


def to_torch(model: Decoder, layout: str = "llama") -> "dict[str, torch.Tensor]":
    """A copy of the weights, for the module's `load_state_dict(strict=True)`."""
    snapshot = fitted(Snapshot.of(model), layout_named(layout))
    return state_dict(snapshot, layout_named(layout))


def state_dict(snapshot: Snapshot, layout: Layout) -> "dict[str, torch.Tensor]":
    arrays = Table(layout, snapshot.config).to_theirs(snapshot.weights)
    state = {name: to_tensor(array) for name, array in arrays.items()}
    state.setdefault(layout.head, state[layout.embed])
    return state


def fitted(snapshot: Snapshot, layout: Layout) -> Snapshot:
    fit = layout.fit(snapshot)
    if changes := " and ".join(changes_between(snapshot.config, fit.config)):
        require(
            snapshot.optimizer is None,
            f"The {layout.name} layout {changes}. The model is the same, but its training is not; "
            "leave out --with-optimizer, or convert to llama.",
        )
        log.warning("The %s layout %s. The model computes the same.", layout.name, changes)
    if snapshot.optimizer and snapshot.config.dropout and layout.name != "minillm":
        log.warning("The %s layout has no dropout, so training there goes on without.", layout.name)
    return fit


def write(
    snapshot: Snapshot,
    path: PathLike,
    layout_name: str,
    force: bool,
    reads: Sequence[PathLike] = (),
) -> None:
    destination = locate(path)
    layout = None if layout_name == "jax" else layout_named(layout_name)
    require(
        layout_name != "minillm"
        or not (kind_of(destination) == "folder" or destination.suffix == ".safetensors"),
        f"The minillm layout is one torch.save file; name it like {destination.stem}/model.pt.",
    )
    snapshot = fitted(snapshot, layout) if layout else snapshot
    size = sum(weight.nbytes for weight in snapshot.weights.values())
    with (
        staged(Destination(destination, MODEL, force, reads)) as target,
        progress(f"Writing {layout_name}", size) as advance,
    ):
        snapshot = snapshot.replace(weights=_counted(snapshot.weights, advance))
        if layout is None:
            RunFolder(locate(target)).write_snapshot(snapshot)
        elif layout.name == "minillm":
            _write_file(snapshot, target, layout)
        else:
            _write_folder(snapshot, target, layout)
    if layout_name == "minillm":  # What a replaced model left would be taken for this one's.
        prefix = f"{destination.stem}."
        for name in read_companions(destination.parent, prefix).keys() - snapshot.companions.keys():
            log.warning("%s is not this model's, but will be read with it.", prefix + name)


def _write_file(snapshot: Snapshot, file: Path, layout: Layout) -> None:
    content = {
        "model": state_dict(snapshot, layout),
        "config": layout.write_config(snapshot.config, snapshot.companions),
    }
    training = snapshot.optimizer and {
        "optimizer": export_optimizer(snapshot, layout),
        "step": snapshot.step,
    }
    write_pickle(file, content | (training or {}))
    write_companions(file.parent, snapshot.companions, f"{file.stem}.")


def _write_folder(snapshot: Snapshot, folder: Path, layout: Layout) -> None:
    folder.mkdir()
    tensors, companions = (
        Table(layout, snapshot.config).to_theirs(snapshot.weights),
        dict(snapshot.companions),
    )
    special, dtype = _special_ids(companions), snapshot.weights["embed"].dtype.name
    config = special | layout.write_config(snapshot.config, companions)
    (folder / "config.json").write_bytes(to_json(config | {"dtype": dtype, "torch_dtype": dtype}))
    if layout.name == "pico":  # pico-train reads one file, and transformers needs the model's code.
        write_safetensors(
            folder, {f"pico_decoder.{name}": t for name, t in tensors.items()}, sys.maxsize
        )
        for name in PICO_CODE:
            (folder / name).write_bytes(
                (importlib.resources.files("bridge") / "twins" / name).read_bytes()
            )
    else:
        write_safetensors(folder, tensors, SHARD_BYTES)
        companions.pop(SOURCE_CONFIG, None)
    if snapshot.optimizer:
        write_training(folder, snapshot, layout)
    companions.setdefault(GENERATION_CONFIG, to_json({key: config[key] for key in special}))
    write_companions(folder, _stopping_as_we_do(companions, snapshot))


def _stopping_as_we_do(companions: Companions, snapshot: Snapshot) -> Companions:
    """transformers stops only at what the generation config lists, and not at the end of a turn."""
    tokenizer = Tokenizer.of_model(snapshot.companions, None)
    ours = [*tokenizer.eos_ids, *end_of_turn_ids(tokenizer)] if tokenizer else []
    config = companion_json(companions, GENERATION_CONFIG)
    stated = [id_ for id_ in np.ravel(config.get("eos_token_id", [])).tolist() if id_ is not None]
    more = [
        id_ for id_ in dict.fromkeys(ours) if id_ not in stated and id_ < snapshot.config.vocab_size
    ]
    if not more:
        return companions
    return companions | {GENERATION_CONFIG: to_json(config | {"eos_token_id": stated + more})}


def _special_ids(companions: Companions) -> dict[str, int | None]:
    """Left out, transformers would stop at Llama's ids, which here are ordinary tokens."""
    tokenizer = Tokenizer.of_model(companions, None)
    bos, eos = (tokenizer.bos_ids, tokenizer.eos_ids) if tokenizer else ([], [])
    return {"bos_token_id": next(iter(bos), None), "eos_token_id": next(iter(eos), None)}


def with_tokenizer(snapshot: Stored, source: PathLike | None) -> Stored:
    if source is None:
        return snapshot
    kept = {name: file for name, file in snapshot.companions.items() if name == SOURCE_CONFIG}
    return dataclasses.replace(snapshot, companions=Tokenizer.open(str(source)).files | kept)


def _counted(arrays: Lazy, advance: Advance) -> Lazy:
    def count(size: int, values: np.ndarray) -> np.ndarray:
        advance(size)
        return values

    return {name: a.map(functools.partial(count, a.nbytes)) for name, a in arrays.items()}
