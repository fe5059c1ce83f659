"""The least memory that a run can do with, against what there is."""

import math
from typing import Any

import jax

from minillm_jax._base.limits import free_on_device, require_on_devices, require_on_host
from minillm_jax._base.types import Remat
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.placement import microbatch_sizes, place, placement_settings
from minillm_jax._train.setup.job import Job

BATCH_BYTES_PER_TOKEN = 16  # Ids, targets, mask and segments.


def require_memory(job: Job) -> None:
    """Refuses by a lower bound, so that nothing is refused that could have run."""
    (batch_size, seq_len), parameters = job.batch_shape, job.model.skeleton.parameters
    batch = f"A batch of {batch_size:,} x {seq_len:,} tokens"
    on_host = BATCH_BYTES_PER_TOKEN * batch_size * seq_len // jax.process_count()
    require_on_host(on_host, batch, "lower --batch-size or --seq-len")
    training, smaller = f"Training {parameters:,} parameters", "choose a smaller model"
    execution, devices = place(job, jax.devices()), jax.local_device_count()
    step, shape, asked = job.step(execution), execution.mesh_shape, job.config.device
    trainable = step.objective.trainable_parameters
    blank = step.blank
    whole = 4 * trainable + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(blank))
    parts = shape.fsdp * shape.tensor
    remedy = f"{smaller}, or split it over more devices with --mesh"
    require_on_devices(whole // parts, training, remedy, devices)

    state = sum(map(_bytes_on_a_device, jax.tree.leaves(blank)))
    size, remat = microbatch_sizes(job, shape, asked.microbatch_size)[0], asked.remat or "full"
    if free_on_device() is None:  # Nothing will look for a layout that fits.
        size, remat = placement_settings(job, execution)["microbatch_size"], execution.remat
    require_on_devices(
        state + least_activations(job, shape, remat, size),
        f"{training} on microbatches of {size:,} x {seq_len:,} tokens",
        f"lower --microbatch-size or --seq-len, give --remat full, or {smaller}",
        devices,
    )


def least_activations(job: Job, shape: MeshShape, remat: Remat, microbatch: int) -> int:
    """What the backward pass keeps, in bfloat16 or wider."""
    if (config := job.model.decoder_config) is None:
        return 0
    inner = config.ffn_dim * (config.experts_per_token if config.n_experts else 1)
    layer = 2 * (2 * config.d_model + 2 * inner // shape.tensor)
    layers = 1 if job.config.method.freeze or job.config.method.lora_rank else config.n_layers
    kept = layers * (layer if remat == "none" else 2 * config.d_model)
    return microbatch * job.seq_len * (kept + layer)


def _bytes_on_a_device(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
