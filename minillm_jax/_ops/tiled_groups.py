"""A grouped product in tiles, for devices on which XLA would take each row through every weight.

Only a TPU has an instruction for `jax.lax.ragged_dot`. Here each group is padded to whole tiles of
rows, each tile gets a copy of its group's weight, and one batched product serves them all.
"""

from typing import Any

import jax.numpy as jnp

from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Inputs, Outputs, Sizes, Stack

TILES_PER_GROUP = 2
"""On average, or up to twice that. The padding then adds at most half to the arithmetic, and the
copies take at most five times the weights' memory, however unequal the groups are."""


def grouped_linear(execution: Execution, x: Inputs, weights: Stack, sizes: Sizes) -> Outputs:
    rows, groups = len(x), len(weights)
    height = 1 << max(rows // (TILES_PER_GROUP * groups), 1).bit_length() - 1
    count = min(rows // height + groups, rows)
    tiles = -(-sizes // height)
    row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)
    shifts = (tile_ends - tiles) * height - (row_ends - sizes)

    def group_of(ends: Sizes, places: int) -> Sizes:
        return jnp.minimum((jnp.arange(places)[:, None] >= ends[None]).sum(1), groups - 1)

    places = jnp.arange(rows) + shifts[group_of(row_ends, rows)]
    in_order: dict[str, Any] = {"unique_indices": True, "indices_are_sorted": True}
    x, weights = (one.astype(execution.matmul_dtype) for one in (x, weights))
    padded = jnp.zeros((count * height, x.shape[1]), x.dtype).at[places].set(x, **in_order)
    copies = weights.at[group_of(tile_ends, count)].get(indices_are_sorted=True)
    product = execution.einsum("nti,noi->nto", padded.reshape(count, height, -1), copies)
    return product.reshape(count * height, -1).at[places].get(**in_order)
