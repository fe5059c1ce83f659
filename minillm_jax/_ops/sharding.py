"""The axes of the device mesh, and the one table from logical axes to mesh axes."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from minillm_jax._base.errors import require

Axes = tuple[str | None, ...]
"""The logical name of each dimension of an array."""

AXES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "batch of a replica": ("fsdp",),
    "model": ("fsdp",),
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
}


class MeshShape(NamedTuple):
    data: int = 1
    """Splits the batch."""
    fsdp: int = 1
    """Splits the batch, and also every matrix with its AdamW state."""
    tensor: int = 1
    """Splits the heads, the feed-forward width and the vocabulary."""

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        parts = [part for part in "".join(text.lower().split()).split(",") if part]
        found = [re.fullmatch(r"(data|fsdp|tensor)=([1-9][0-9]*)", part) for part in parts]
        sizes = {match[1]: int(match[2]) for match in found if match}
        require(
            parts and len(sizes) == len(parts),
            f"The mesh {text!r} cannot be read; write it as data=2,fsdp=4,tensor=1, "
            "each axis at most once.",
        )
        return cls(**sizes)

    def __str__(self) -> str:
        return f"data={self.data},fsdp={self.fsdp},tensor={self.tensor}"

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp


def partition(*axes: str | None) -> PartitionSpec:
    """Axes that the table leaves out are whole on every device."""
    return PartitionSpec(*(AXES.get(axis) for axis in axes))


def sharding(mesh: Mesh, *axes: str | None, shape: Sequence[int] = ()) -> NamedSharding:
    """A dimension of `shape` that the mesh does not divide, such as an odd vocabulary, is whole."""
    uneven = {
        axis
        for axis, size in zip(axes, shape, strict=False)
        if size % math.prod(mesh.shape[name] for name in AXES.get(axis, ()))
    }
    return NamedSharding(mesh, partition(*(None if axis in uneven else axis for axis in axes)))


def parameter_sharding(mesh: Mesh, axes: Axes | None, shape: Sequence[int]) -> NamedSharding:
    """Without logical axes, FSDP and then tensor parallelism take the largest axis they divide."""
    if axes is not None:
        return sharding(mesh, *axes, shape=shape)
    left = list(shape)
    taken: list[tuple[str, ...]] = [() for _ in shape]
    for name in ("fsdp", "tensor"):
        parts = mesh.shape[name]
        if parts > 1 and (fitting := [size for size in left if size and size % parts == 0]):
            index = left.index(max(fitting))
            left[index] //= parts
            taken[index] += (name,)
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in taken)))


def check_axes(axes: Axes, shape: Sequence[int], name: str) -> None:
    known = ["model", "heads", "ffn", "vocab"]
    split = [AXES.get(axis) for axis in axes if axis is not None]
    require(
        len(axes) == len(shape) and {*axes} <= {*known, None} and len({*split}) == len(split),
        f"{name} has the shape {tuple(shape)} and the logical axes {axes}. Give each dimension "
        f"None or one of {known}, with at most one 'model' and one of the others.",
    )


def spans_hosts(array: object) -> bool:
    """Whether this host lacks a part of it."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return False
    return not (array.is_fully_addressable or array.is_fully_replicated)


def on_host(array: jax.Array) -> np.ndarray:
    """The whole of it. If it spans hosts, each of them must ask."""
    if spans_hosts(array):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
