"""Flash attention in plain XLA, for long sequences on any device.

The scores are visited one tile at a time, and the backward pass computes them again. Tiles that
are wholly masked cost nothing, and memory grows linearly with length.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Keys, Queries
from minillm_jax._ops.visibility import Visibility, capped, slope_of_cap

MASKED = -1e30  # Finite, so that a tile with nothing visible gives no NaN.

# A tile's rows are the positions of all the query heads that share one KV head.
Rows = Float[Array, "tiles batch kv_heads rows dim"]
Columns = Float[Array, "tiles batch kv_heads columns dim"]
RowStatistic = Float[Array, "tiles batch kv_heads rows 1"]
SegmentTiles = Int[Array, "tiles batch columns"] | None
Saved = tuple[Rows, Columns, Columns, SegmentTiles, PRNGKeyArray | None, Rows, RowStatistic]
Index = Int[Array, ""]
Three = tuple[Array, Array, Array]


class _How(NamedTuple):
    visible: Visibility
    """Without its segments, which are traced."""
    dropout_rate: float
    execution: Execution

    def columns(self, row: Index, k: Columns) -> tuple[Index | int, Index | int]:
        """From which tile, and up to which, anything is visible to a row of tiles."""
        tiles, size, window = len(k), k.shape[3], self.visible.window
        if window is None:
            return 0, row + 1 if self.visible.causal else tiles
        reach = -(-(window - 1) // size)
        end = row + 1 if self.visible.causal else jnp.minimum(row + 1 + reach, tiles)
        return jnp.maximum(row - reach, 0), end


def tile_size(time: int, execution: Execution) -> int:
    """On a CPU, small enough to skip most of the masked half, and to stay in the cache."""
    on_cpu = 64 if time <= 512 else 128 if time <= 1024 else 256
    return execution.tuning.block or (on_cpu if execution.platform == "cpu" else 512)


def tiled_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    visible: Visibility,
    dropout: Dropout,
    execution: Execution,
) -> Queries:
    batch, time, heads, dim = q.shape
    size = tile_size(time, execution)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -time % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def heads_first(x: Array) -> Array:
        tiles = cut(x).swapaxes(2, 3)
        return tiles.reshape(len(tiles), batch, k.shape[2], -1, dim)

    segments = None if visible.segments is None else cut(visible.segments)
    if not visible.causal:  # Nothing else hides the padding at the end.
        is_real = cut(jnp.ones((batch, time), jnp.int32))
        segments = is_real if segments is None else 2 * segments + is_real
    how = _How(visible._replace(segments=None), dropout.rate, execution)
    attend = _with_own_backward if execution.custom_vjp else _attend
    out = attend(how, *map(heads_first, (q, k, v)), segments, dropout.key)
    out = out.reshape(-1, batch, heads, size, dim).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, -1, heads, dim)[:, :time].astype(execution.matmul_dtype)


def _scores(
    how: _How, q: Array, k: Array, segments: SegmentTiles, i: Index, j: Index
) -> Float[Array, "batch kv_heads rows columns"]:
    """The scores of `q`, which is tile `i` of the queries, and `k`, tile `j` of the keys."""
    rows, (size, dim) = q.shape[2], k.shape[2:]
    scores = how.execution.einsum("bhtd,bhsd->bhts", q, k, jnp.float32) * dim**-0.5
    scores = capped(scores, how.visible.cap)
    offsets = jnp.arange(size)
    visible = how.visible.in_reach(i * size + offsets[:, None], j * size + offsets[None])[None]
    if segments is not None:
        visible &= segments[i][:, :, None] == segments[j][:, None, :]
    return jnp.where(jnp.tile(visible, (1, rows // size, 1))[:, None], scores, MASKED)


def _forward(
    how: _How, q: Rows, k: Columns, v: Columns, segments: SegmentTiles, key: PRNGKeyArray | None
) -> tuple[Rows, Saved]:
    def add_tile(i: Index, j: Index, qkv: Three, sums: Three) -> Three:
        old_peak, total, out = sums
        scores = _scores(how, *qkv[:2], segments, i, j)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        kept = Dropout(how.dropout_rate, key).at(i).at(j)(weights)
        mixed = how.execution.einsum("bhts,bhsd->bhtd", kept, qkv[2], jnp.float32)
        return peak, total * shrink + weights.sum(-1, keepdims=True), out * shrink + mixed

    def row_of_tiles(i: Index) -> tuple[Array, Array]:
        first, end = how.columns(i, k)

        def if_visible(sums: Three, column: Three) -> tuple[Three, None]:
            j, *kv = column
            add = functools.partial(add_tile, i, j, (queries, kv[0], kv[1]))
            return jax.lax.cond((first <= j) & (j < end), add, lambda same: same, sums), None

        zero = jnp.zeros(q.shape[1:], jnp.float32)
        sums = (zero[..., :1] + MASKED, zero[..., :1], zero)
        if how.execution.custom_vjp:
            sums = jax.lax.fori_loop(
                first, end, lambda j, sums: add_tile(i, j, (q[i], k[j], v[j]), sums), sums
            )
        else:  # JAX can differentiate only a loop of fixed length.
            queries = q[i]
            sums, _ = jax.lax.scan(if_visible, sums, (jnp.arange(len(k)), k, v))
        peak, total, out = sums
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    each = row_of_tiles if how.execution.custom_vjp else jax.checkpoint(row_of_tiles)
    out, log_total = jax.lax.map(each, jnp.arange(len(q)))
    return out, (q, k, v, segments, key, out, log_total)


def _backward(how: _How, saved: Saved, d_out: Rows) -> tuple[Rows, Columns, Columns, None, None]:
    q, k, v, segments, key, out, log_total = saved
    einsum = functools.partial(how.execution.einsum, out=jnp.float32)
    baseline = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1, keepdims=True)

    # The keys' and values' gradients are summed transposed: on a CPU, a matmul that sums over the
    # rows of its left side is several times slower.
    q_t, d_out_t = q.mT, d_out.mT

    def row_of_tiles(d_kv: tuple[Array, Array], i: Index) -> tuple[tuple[Array, Array], Array]:
        def add_tile(j: Index, sums: Three) -> Three:
            d_q, d_k, d_v = sums
            dropout = Dropout(how.dropout_rate, key).at(i).at(j)
            scores = _scores(how, q[i], k[j], segments, i, j)
            weights = jnp.exp(scores - log_total[i])
            d_weights = dropout(einsum("bhtd,bhsd->bhts", d_out[i], v[j]))
            d_scores = weights * (d_weights - baseline[i]) * q.shape[-1] ** -0.5
            if how.visible.cap:
                d_scores *= slope_of_cap(scores, how.visible.cap)
            return (
                d_q + einsum("bhts,bhsd->bhtd", d_scores, k[j]),
                d_k.at[j].add(einsum("bhdt,bhts->bhds", q_t[i], d_scores)),
                d_v.at[j].add(einsum("bhdt,bhts->bhds", d_out_t[i], dropout(weights))),
            )

        start = (jnp.zeros(q.shape[1:], jnp.float32), *d_kv)
        d_q, d_k, d_v = jax.lax.fori_loop(*how.columns(i, k), add_tile, start)
        return (d_k, d_v), d_q

    zero = jnp.zeros(k.mT.shape, jnp.float32)
    (d_k, d_v), d_q = jax.lax.scan(row_of_tiles, (zero, zero), jnp.arange(len(q)))
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None


def _attend(how: _How, *arrays: Any) -> Rows:
    return _forward(how, *arrays)[0]


_with_own_backward = jax.custom_vjp(_attend, nondiff_argnums=(0,))
_with_own_backward.defvjp(_forward, _backward)
