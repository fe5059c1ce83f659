"""How a step is laid out on the devices at hand: mesh, microbatches, precision and kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax

from minillm_jax._base.errors import require
from minillm_jax._base.hardware import lacks_bfloat16
from minillm_jax._base.limits import GIB, require_within
from minillm_jax._ops import with_fast_forms
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train import hosts
from minillm_jax._train.devices.choose_kernel import with_kernel
from minillm_jax._train.devices.mesh import choose_mesh, count_slices, divisors, make_mesh
from minillm_jax._train.objective import mean_of
from minillm_jax._train.settings.config import DeviceConfig
from minillm_jax._train.setup.job import Job

CPU_MICROBATCH_VALUES = 2**19  # Of the residual stream. More than this falls out of the cache.
BYTES_PER_PARAMETER = 16  # With its gradient and AdamW's moments.
STATES_SHARE = 1 / 3  # Of a device's memory. The rest is for the activations.
LARGE_MODEL = 300_000_000  # Parameters, which take that share of the smallest TPU.


def place(
    job: Job,
    devices: Sequence[jax.Device],
    *,
    packed: bool = False,
    choices: DeviceConfig | None = None,
) -> Execution:
    """What is left open gets the fastest choice. Whether that fits is for `autotune.py` to find.

    `choices` take the place of the job's own device settings.
    """
    choices, (batch_size, seq_len) = choices or job.config.device, job.batch_shape
    require_within("batch_size", batch_size)
    device, shape = devices[0], mesh_shape(job, devices, choices.mesh)
    smallest, *sizes = microbatch_sizes(job, shape, choices.microbatch_size)
    if device.platform == "cpu" and (model := job.model.decoder_config):
        # Each microbatch reads and sums every expert's weights, and gives it only some of its rows.
        most = CPU_MICROBATCH_VALUES * min(model.n_experts // model.experts_per_token or 1, 4)
        sizes = [size for size in sizes if size * seq_len * model.d_model <= most]
    microbatches = batch_size // shape.batch_shards // max([smallest, *sizes])
    # The caller's code may compare a batch's rows, so it keeps a batch that is not cut anyway.
    is_divisible = microbatches > 1 or not (job.loss_name or job.model.differs)
    execution = Execution(
        choices.precision or ("float32" if lacks_bfloat16(device) else "mixed"),
        mesh=make_mesh(shape, devices),
        remat=choices.remat or "none",
        scan=device.platform == "tpu" if choices.scan_layers is None else choices.scan_layers,
        custom_vjp=True,
        microbatches=microbatches,
        sums_locally=shape.data > 1 and is_divisible,
    )
    execution = with_kernel(with_fast_forms(execution), job, device, packed)
    if choices.attention != job.config.device.attention:
        return execution.without_kernel(f"{execution.kernel} would not fit the memory")
    return execution


def placement_settings(job: Job, execution: Execution) -> dict[str, Any]:
    """The settings that give this execution again."""
    rows = job.config.batch.batch_size // execution.batch_shards
    return {
        "precision": execution.precision,
        "mesh": str(execution.mesh_shape),
        "microbatch_size": rows // execution.microbatches,
        "remat": execution.remat,
        "scan_layers": execution.scan,
    }


def mesh_shape(job: Job, devices: Sequence[jax.Device], asked: str | None) -> MeshShape:
    nodes = count_slices(devices)
    return mesh_for(job, asked, len(devices), nodes, least_memory() if nodes > 1 else math.inf)


def mesh_for(job: Job, asked: str | None, devices: int, nodes: int, memory: float) -> MeshShape:
    """By default a large model is split inside a node or slice, and further only if it must be."""
    parameters, fsdp = job.model.skeleton.parameters, 1
    if parameters > LARGE_MODEL:
        room, node = STATES_SHARE * memory, devices // nodes
        fsdp = node * max(math.ceil(BYTES_PER_PARAMETER * parameters / node / room), 1)
    model, batch_size = job.model.decoder_config, job.config.batch.batch_size
    return choose_mesh(asked, devices, model, batch_size, fsdp=fsdp)


@functools.cache
def least_memory() -> float:
    """Of one device, on any host. They must all come to the same mesh."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return min(hosts.gather(limit // GIB)) * GIB or math.inf


def microbatch_sizes(job: Job, shape: MeshShape, asked: int | None) -> list[int]:
    """The sizes that are open on this mesh, the smallest first."""
    rows, group = job.config.batch.batch_size // shape.batch_shards, mean_of(job.loss_fn).together
    sizes = [size for size in divisors(rows) if size % group == 0]
    require(
        sizes and (asked or 0) % group == 0,
        f"The loss keeps {group} rows together, so each device's share of the batch, and "
        "--microbatch-size, must be multiples of that.",
    )
    require(
        asked is None or asked in sizes,
        f"--microbatch-size {asked} does not divide the {rows} sequences that each device gets of "
        f"a step; choose one of {sizes}.",
    )
    return [asked] if asked else sizes
