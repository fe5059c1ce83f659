"""Chooses a mesh that divides the work, and arranges the devices in it."""

import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from minillm_jax._base.errors import InputError, require
from minillm_jax._model.config import ModelConfig
from minillm_jax._ops.sharding import MeshShape


def possible_meshes(
    devices: int, config: ModelConfig | None, batch_size: int
) -> Iterator[MeshShape]:
    """The meshes that divide the work, with the least tensor and then FSDP parallelism first."""
    for tensor in divisors(devices):
        for fsdp in divisors(devices // tensor):
            shape = MeshShape(devices // tensor // fsdp, fsdp, tensor)
            if not _obstacle(shape, devices, config, batch_size):
                yield shape


def choose_mesh(
    asked: str | None,
    devices: int,
    config: ModelConfig | None,
    batch_size: int,
    *,
    fsdp: int,
) -> MeshShape:
    """The mesh asked for. By default, the one whose `fsdp` axis comes nearest to the size given."""
    possible = list(possible_meshes(devices, config, batch_size))
    if possible:
        default = min(possible, key=lambda x: (x.tensor, x.fsdp < fsdp, abs(x.fsdp - fsdp)))
        remedy = f"--mesh {default} would work"
    else:
        default = MeshShape(data=devices)
        fitting = devices * math.ceil(batch_size / devices)
        remedy = f"--mesh {default} with --batch-size {fitting} would work"
    shape = default if asked is None else MeshShape.parse(asked)
    if obstacle := _obstacle(shape, devices, config, batch_size):
        raise InputError(f"The mesh {shape} {obstacle}; {remedy}.")
    return shape


def count_slices(devices: Sequence[jax.Device]) -> int:
    """TPU slices, or GPUs that NVLink joins, as in a node. The network between them is slower."""
    return len({getattr(x, "slice_index", 0) for x in devices})


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(device_grid(shape, devices), shape._fields)


def device_grid(shape: MeshShape, devices: Sequence[jax.Device]) -> np.ndarray:
    """The axes that send least go across slices: data, and then fsdp."""
    if (slices := count_slices(devices)) == 1 or devices[0].platform != "tpu":
        # XLA numbers GPUs node by node, so `data`, the outermost axis, is the one that spans them.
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


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _obstacle(
    shape: MeshShape, devices: int, config: ModelConfig | None, batch_size: int
) -> str | None:
    if math.prod(shape) != devices:
        return f"needs {math.prod(shape)} devices, but there are {devices}"
    divided = [(shape.batch_shards, batch_size, f"the batch of {batch_size}")]
    if config is not None:
        divided += [
            (shape.tensor, config.n_heads, f"the {config.n_heads} heads"),
            (shape.tensor, config.n_kv_heads, f"the {config.n_kv_heads} KV heads"),
            (shape.tensor, config.ffn_dim, f"the feed-forward width of {config.ffn_dim}"),
            (shape.fsdp, config.d_model, f"the model's width of {config.d_model}"),
        ]
    for parts, size, what in divided:
        if size % parts:
            return f"does not divide {what} into {parts} equal parts"
    return None
