"""From a snapshot or a Flax model to any layout, on disk or as a state dict."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from bridge._files.pickles import to_tensor
from bridge._hints import Hints
from bridge._layouts.fitting import fitted
from bridge._layouts.layout import Layout
from bridge._layouts.registry import layout_named
from bridge._layouts.table import Table
from bridge._read.load import checked_cast, checked_weights, count_not_finite, open_checkpoint
from bridge._write.gguf.file import gguf_writer, is_quantised
from bridge._write.hosts import gathered, on_the_first_host
from bridge._write.outputs import GGUF_FILE, PEFT_FOLDER, model_output
from bridge._write.peft import peft_writer
from bridge._write.writing import write_file, write_folder
from minillm_jax._base.errors import log, require
from minillm_jax._base.progress import Advance, progress
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.run_folder import RunFolder, find_run
from minillm_jax._checkpoint.snapshot import AnySnapshot, Snapshot
from minillm_jax._data.text.tokenizer import OF_THE_MODEL, SIDECAR_NAMES, TOKENIZER, Tokenizer
from minillm_jax._io.destination import Destination
from minillm_jax._io.paths import (
    PathLike,
    children,
    exists,
    holds,
    kind_of,
    locate,
    require_place_for_a_run,
)
from minillm_jax._io.staging import staged
from minillm_jax._model.decoder import Decoder

if TYPE_CHECKING:
    import torch

NO_TOKENIZER = "none"

Stored = TypeVar("Stored", bound=AnySnapshot)


def save(
    model: nnx.Module,
    path: PathLike,
    layout: str | Layout = "llama",
    *,
    dtype: DTypeLike | None = None,
    tokenizer: PathLike | None = None,
    force: bool = False,
) -> None:
    """Write the model in a layout of ours or in a `Layout` of your own.

    "minillm", "llama2c" and "gguf" are files; "jax", "llama", "pico", "meta" and "litgpt" folders.
    Only "jax" can hold another module than the stock decoder. A model that was loaded or
    trained here brings its tokenizer, and so does a copy of it. `tokenizer` names another.
    On several hosts, each makes the same call, and the first one writes.
    """
    model = gathered(model, path)
    with on_the_first_host(path) as is_first:
        if not is_first:
            return
        source = Snapshot.of(model) if layout == "jax" else Snapshot.of_stock(model)
        source = with_tokenizer(source, tokenizer)
        source = source.replace(weights=checked_weights(source.weights, _cast_for(layout, dtype)))
        if source.config and TOKENIZER not in source.sidecars and not tokenizer:
            log.warning("%s gets no tokenizer, since the model has none; see tokenizer=.", path)
        write(source, path, layout, force, [tokenizer] if tokenizer else [], dtype)


def convert(
    source: PathLike,
    path: PathLike,
    layout: str | Layout,
    *,
    dtype: DTypeLike | None = None,
    with_optimizer: bool = False,
    tokenizer: PathLike | None = None,
    force: bool = False,
    source_layout: str | Layout | None = None,
    **hints: Any,
) -> None:
    """From one layout to another a tensor at a time, keeping the dtype unless one is given."""
    with on_the_first_host(path) as is_first:
        if not is_first:
            return
        origin = locate(source)
        if run := find_run(origin):
            reads: list[PathLike] = [run[0].checkpoints]
            require(
                not holds(run[0].checkpoints, path),
                f"{path} is among the source's checkpoints; choose another path.",
            )
        else:
            reads = [origin]
        opened = open_checkpoint(source, Hints(layout=source_layout, **hints))  # type: ignore[arg-type]
        reads += [*opened.also_reads, *(opened.source.files if opened.source else ())]
        snapshot = (
            opened.with_optimizer() if with_optimizer else opened.snapshot.replace(optimizer=None)
        )
        snapshot = with_tokenizer(checked_cast(snapshot, _cast_for(layout, dtype)), tokenizer)
        write(snapshot, path, layout, force, reads + ([tokenizer] if tokenizer else []), dtype)


def to_torch(model: Decoder, layout: str | Layout = "llama") -> "dict[str, torch.Tensor]":
    """A copy of the weights, for the module's `load_state_dict(strict=True)`."""
    return state_dict(*fitted(Snapshot.of_stock(model), layout_named(layout)))


def state_dict(snapshot: Snapshot, layout: Layout) -> "dict[str, torch.Tensor]":
    arrays = Table(layout, snapshot.config).to_theirs(snapshot.weights)
    state = {name: to_tensor(array) for name, array in arrays.items()}
    state.setdefault(layout.head, state[layout.embed])
    return state


def write(
    snapshot: Any,
    path: PathLike,
    name: str | Layout,
    force: bool,
    reads: Sequence[PathLike] = (),
    dtype: DTypeLike | None = None,
) -> None:
    destination, layout = locate(path), None
    writer: Callable[[Snapshot, Path], None] = _write_run
    output, is_file = model_output(), False
    snapshot = snapshot.replace(weights=_fit_to_replace(snapshot.weights, path))
    if name == "gguf":
        snapshot, writer = gguf_writer(snapshot, dtype)
        output, is_file = GGUF_FILE, True
    elif name == "peft":
        writer, output = peft_writer(snapshot, dtype), PEFT_FOLDER
        for weight in snapshot.weights.values() if exists(destination) else ():
            weight.read()  # The merged weights show a NaN in any factor.
    elif name == "jax":
        require_place_for_a_run(path)
    else:
        snapshot, layout = fitted(snapshot, layout_named(name, "--to", "jax, gguf, peft, "))
        name, output, is_file = layout.name, model_output(layout), not layout.files
        writer = functools.partial(write_file if is_file else write_folder, layout)
    require(
        not (
            is_file and (kind_of(destination) == "folder" or destination.suffix == ".safetensors")
        ),
        f"The {name} layout is one {'torch.save file' if layout else 'file'}; name it like "
        f"{destination.stem}/model.{'pt' if layout else name}.",
    )
    beside = [f"{destination.stem}.{x}" for x in SIDECAR_NAMES] if layout and is_file else []
    size = sum(weight.nbytes for weight in snapshot.weights.values())
    with (
        staged(Destination(destination, output, force, reads, beside=beside)) as target,
        progress(f"Writing {name}", None if name == "peft" else size) as advance,
    ):
        writer(snapshot.replace(weights=_counted(snapshot.weights, advance)), target)


def _write_run(snapshot: Snapshot, folder: Path) -> None:
    RunFolder(locate(folder)).write_snapshot(snapshot)


def _cast_for(layout: str | Layout, dtype: DTypeLike | None) -> DTypeLike | None:
    """GGUF casts by itself, as it keeps the vectors wide."""
    require(layout == "gguf" or not is_quantised(dtype), "Only the gguf layout has q8_0.")
    return None if layout == "gguf" else dtype


def with_tokenizer(stored: Stored, source: PathLike | None) -> Stored:
    """In place of the model's own, it may bring another template, but no other ids."""
    if source is None:
        return stored
    if source == NO_TOKENIZER:
        files = {name: x for name, x in stored.sidecars.items() if name in OF_THE_MODEL}
    else:
        files = Tokenizer.open(str(source)).for_model(stored.sidecars, stored.vocab_size).files
    return dataclasses.replace(stored, sidecars=files)


def _fit_to_replace(weights: Lazy, path: PathLike) -> Lazy:
    """Weights that are not finite may be written, to be examined, but not over others."""

    def checked(name: str, values: np.ndarray) -> np.ndarray:
        require(
            not count_not_finite(values),
            f"{name} has NaN or infinite values, so {path} is not replaced; choose another path.",
        )
        return values

    is_taken = kind_of(locate(path)) == "file" or children(locate(path))
    return (
        {n: x.map(functools.partial(checked, n)) for n, x in weights.items()}
        if is_taken
        else weights
    )


def _counted(arrays: Lazy, advance: Advance) -> Lazy:
    def count(size: int, values: np.ndarray) -> np.ndarray:
        advance(size)
        return values

    return {name: a.map(functools.partial(count, a.nbytes)) for name, a in arrays.items()}
