"""Meta's `consolidated.NN.pth`, each of which holds one device's part of every matrix."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray

PART = re.compile(r"consolidated\.(\d\d)\.pth")
BY_COLUMNS = (".wo.weight", ".w2.weight")


def parts_with(file: Path) -> list[Path]:
    """All of them, if the file is one."""
    if not PART.fullmatch(file.name):
        return [file]
    files = sorted(path for path in file.parent.iterdir() if PART.fullmatch(path.name))
    for number, path in enumerate(files):
        name = f"consolidated.{number:02}.pth"
        require(path.name == name, f"The shard {file.parent / name} is missing; copy it too.")
    return files or [file]


def joined(parts: Sequence[Lazy], folder: Path) -> Lazy:
    shapes = [{name: (x.shape, x.dtype) for name, x in part.items()} for part in parts]
    require(
        shapes.count(shapes[0]) == len(parts),
        f"The shards in {folder} differ in their tensors, so they are not of one model.",
    )
    norm, whole = parts[0].get("norm.weight"), {}
    for name, first in parts[0].items():
        pieces, shape = [part[name] for part in parts], list(first.shape)
        # Llama 1 and 2 split the embedding's width, and Llama 3 its rows.
        is_narrow = name == "tok_embeddings.weight" and norm and first.shape[1:] != norm.shape
        axis = int(bool(name.endswith(BY_COLUMNS) or is_narrow)) if len(shape) == 2 else None
        if axis is not None:
            shape[axis] *= len(parts)
        read = functools.partial(_read, pieces, axis, f"{name} in the shards of {folder}")
        whole[name] = LazyArray(tuple(shape), first.dtype, read)
    query = whole.get("layers.0.attention.wq.weight")
    require(
        not query or query.shape[0] >= query.shape[-1],
        f"{folder} lacks consolidated.{len(parts):02}.pth, as its matrices are short; copy it.",
    )
    return whole


def _read(pieces: list[LazyArray], axis: int | None, what: str) -> np.ndarray:
    arrays = [piece.read() for piece in pieces]
    if axis is not None:
        return np.concatenate(arrays, axis) if arrays[1:] else arrays[0]
    require(
        len({array.tobytes() for array in arrays}) == 1,
        f"The copies of {what} differ, so they are not of one model.",
    )
    return arrays[0]
