"""What a step trains on, and how it gets to the devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._ops.sharding import sharding


class Batch(NamedTuple):
    """What a `loss_fn` is given: the rows of one microbatch."""

    tokens: Int[Array | np.ndarray, "batch time"]
    """The ids that the model reads."""
    targets: Int[Array | np.ndarray, "batch time"]
    """The id that should follow each."""
    mask: Float[Array | np.ndarray, "batch time"]
    """The weight of each target in the loss: 0 on padding and on what is not to be learnt."""
    segments: Int[Array | np.ndarray, "batch time"] | None = None
    """Which packed example each position belongs to."""
    key: PRNGKeyArray | None = None
    """For a loss's own random draws. It follows from the seed, the step and the microbatch."""


BatchSource = Callable[[int, range], Batch]
"""Gives some rows of the batch for a step, counted from 0."""


def on_devices(source: BatchSource, step: int, batch_size: int, mesh: Mesh) -> Batch:
    """This host reads only the rows that its own devices hold."""
    layout = sharding(mesh, "batch")
    wanted = layout.addressable_devices_indices_map((batch_size,))
    rows = {device: range(batch_size)[index[0]] for device, index in wanted.items() if index}
    parts = {part: source(step, part) for part in set(rows.values())}

    def assemble(*pieces: np.ndarray) -> Any:
        placed = [jax.device_put(piece, device) for piece, device in zip(pieces, rows, strict=True)]
        shape = (batch_size, pieces[0].shape[1])
        return jax.make_array_from_single_device_arrays(shape, layout, placed)

    return jax.tree.map(assemble, *(parts[part] for part in rows.values()))
