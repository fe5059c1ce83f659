"""The least memory that a run can do with, against what there is."""

import math
from typing import Any

import jax

from minillm_jax._limits import free_on_device, require_on_devices, require_on_host
from minillm_jax._model.config import Remat
from minillm_jax._sharding import MeshShape
from minillm_jax._train.placement import place
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.state import blank_state
from minillm_jax._train.workload import Workload

BATCH_BYTES_PER_TOKEN = 16  # Ids, targets, mask and segments.


def require_room(resolved: Resolved) -> None:
    """A lower bound, so that nothing is refused that could have run."""
    work = resolved.workload
    batch = f"A batch of {work.batch_size:,} x {work.seq_len:,} tokens"
    on_host = BATCH_BYTES_PER_TOKEN * work.batch_size * work.seq_len // jax.process_count()
    require_on_host(on_host, batch, "lower --batch-size or --seq-len")
    training, smaller = f"Training {work.parameters:,} parameters", "choose a smaller model"
    placement, devices = place(work, jax.devices()), jax.local_device_count()
    plan = resolved.plan(placement)
    learning = plan.objective.learning_parameters
    blank = blank_state(plan.objective, plan.optimizer)
    whole = 4 * learning + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(blank))
    parts = placement.shape.fsdp * placement.shape.tensor
    remedy = f"{smaller}, or split it over more devices with --mesh"
    require_on_devices(whole // parts, training, remedy, devices)

    state = sum(map(_bytes_on_a_device, jax.tree.leaves(blank)))
    size, remat = work.microbatch_sizes(placement.shape)[0], work.remat or "full"
    if free_on_device() is None:  # Nothing will look for a layout that fits.
        size, remat = placement.microbatch_size, placement.run.remat
    require_on_devices(
        state + least_activations(work, placement.shape, remat, size),
        f"{training} on microbatches of {size:,} x {work.seq_len:,} tokens",
        f"lower --microbatch-size or --seq-len, give --remat full, or {smaller}",
        devices,
    )


def least_activations(work: Workload, shape: MeshShape, remat: Remat, microbatch: int) -> int:
    """What the backward pass keeps, in bfloat16 or wider."""
    if (config := work.config) is None:
        return 0
    layer = 2 * (2 * config.d_model + 2 * config.ffn_dim // shape.tensor)
    layers = 1 if work.freeze or work.lora_rank else config.n_layers
    kept = layers * (layer if remat == "none" else 2 * config.d_model)
    return microbatch * work.seq_len * (kept + layer)


def _bytes_on_a_device(array: Any) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
