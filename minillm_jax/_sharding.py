"""The device mesh, and the one table from logical axes to mesh axes."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from minillm_jax._errors import InputError, require
from minillm_jax._model.config import ModelConfig

Axes = tuple[str | None, ...]
"""The logical name of each dimension of an array."""

AXES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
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

    def obstacle(self, devices: int, config: ModelConfig | None, batch_size: int) -> str | None:
        if math.prod(self) != devices:
            return f"needs {math.prod(self)} devices, but there are {devices}"
        divided = [(self.batch_shards, batch_size, f"the batch of {batch_size}")]
        if config is not None:
            divided += [
                (self.tensor, config.n_heads, f"the {config.n_heads} heads"),
                (self.tensor, config.n_kv_heads, f"the {config.n_kv_heads} KV heads"),
                (self.tensor, config.ffn_dim, f"the feed-forward width of {config.ffn_dim}"),
                (self.fsdp, config.d_model, f"the model's width of {config.d_model}"),
            ]
        for parts, size, what in divided:
            if size % parts:
                return f"does not divide {what} into {parts} equal parts"
        return None


def possible_meshes(
    devices: int, config: ModelConfig | None, batch_size: int
) -> Iterator[MeshShape]:
    """Those that divide the work, the least tensor and then the least FSDP parallelism first."""
    for tensor in divisors(devices):
        for fsdp in divisors(devices // tensor):
            shape = MeshShape(devices // tensor // fsdp, fsdp, tensor)
            if not shape.obstacle(devices, config, batch_size):
                yield shape


def choose_mesh(
    asked: str | None,
    devices: int,
    config: ModelConfig | None,
    batch_size: int,
    *,
    large: bool,
    slices: int = 1,
) -> MeshShape:
    """The mesh asked for. By default each device holds a whole model, unless that is `large`."""
    possible = list(possible_meshes(devices, config, batch_size))
    if possible:
        default = min(possible, key=lambda x: (x.data % slices > 0, x.tensor, -x.fsdp * large))
        remedy = f"--mesh {default} would work"
    else:
        default = MeshShape(data=devices)
        fitting = devices * math.ceil(batch_size / devices)
        remedy = f"--mesh {default} with --batch-size {fitting} would work"
    shape = default if asked is None else MeshShape.parse(asked)
    if obstacle := shape.obstacle(devices, config, batch_size):
        raise InputError(f"The mesh {shape} {obstacle}; {remedy}.")
    return shape


def count_slices(devices: Sequence[jax.Device]) -> int:
    """TPU slices, which only the slower network of the data centre joins."""
    return len({getattr(x, "slice_index", 0) for x in devices if x.platform == "tpu"}) or 1


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(device_grid(shape, devices), shape._fields)


def device_grid(shape: MeshShape, devices: Sequence[jax.Device]) -> np.ndarray:
    """The axes that send least go across slices: data, and then fsdp."""
    if (slices := count_slices(devices)) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    require(
        shape.batch_shards % slices == 0,
        f"The mesh {shape} would split tensors across the {slices} slices; make data x fsdp a "
        f"multiple of {slices}.",
    )
    across = MeshShape(data := math.gcd(shape.data, slices), slices // data)
    within = [whole // part for whole, part in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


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
    known = [axis for axis in AXES if axis != "batch"]
    split = [AXES.get(axis) for axis in axes if axis is not None]
    require(
        len(axes) == len(shape) and {*axes} <= {*known, None} and len({*split}) == len(split),
        f"{name} has the shape {tuple(shape)} and the logical axes {axes}. Give each dimension "
        f"None or one of {known}, with at most one 'model' and one of the others.",
    )


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
