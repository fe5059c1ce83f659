"""The weights of any port as one safetensors file, each under its path with dots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors

from bridge._compare.sides.tree import Tree
from bridge._files.safetensors import read_safetensors, write_safetensors
from minillm_jax._base.errors import require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.snapshot import on_one_device
from minillm_jax._io.destination import Destination, Output
from minillm_jax._io.paths import PathLike, kind_of, locate
from minillm_jax._io.staging import staged
from minillm_jax._io.transfer import local_copy
from minillm_jax._model.skeleton import shape_faults, shapes_of

MARK, FORMAT_VERSION = "minillm_port_format", "1"


def format_of(path: PathLike) -> str | None:
    """None for any other file."""
    if not str(path).endswith(".safetensors") or kind_of(locate(path)) != "file":
        return None
    try:
        with safetensors.safe_open(local_copy(locate(path)), "np") as file:
            return (file.metadata() or {}).get(MARK)
    except safetensors.SafetensorError:
        return None


WEIGHTS = Output(
    noun="file of a port's weights",
    is_one=lambda path: bool(format_of(path)),
    could_write=lambda *_: False,
)


def lazy_weights(holder: Any) -> Lazy:
    return {name: LazyArray.of(weight) for name, weight in Tree.of(holder).weights.items()}


def save_weights(weights: Lazy, path: PathLike, force: bool, reads: Sequence[PathLike]) -> None:
    with staged(Destination(locate(path), WEIGHTS, force, reads)) as target:
        write_safetensors(Path(target), weights, **{"format": "flax", MARK: FORMAT_VERSION})


def load_weights(path: PathLike, into: Any) -> Any:
    version = format_of(path)
    require(
        version == FORMAT_VERSION,
        f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade it.",
    )
    arrays, tree = read_safetensors(local_copy(locate(path))), Tree.of(into)
    faults = shape_faults(shapes_of(arrays), shapes_of(tree.weights))
    require(not faults, f"The weights in {path} are not this port's ({faults}).")
    return tree.filled(on_one_device(arrays))
