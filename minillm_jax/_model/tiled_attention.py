"""Flash attention in plain XLA, for long sequences on any device.

The scores are visited one tile at a time, on and below the diagonal only, and the backward pass
computes them again. So the masked half costs nothing, and memory grows linearly with length.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution

MASKED = -1e30  # Finite, so that a tile with nothing visible gives no NaN.

# A tile's rows are the positions of all the query heads that share one KV head.
Rows = Float[Array, "tiles batch kv_heads rows dim"]
Columns = Float[Array, "tiles batch kv_heads columns dim"]
RowStatistic = Float[Array, "tiles batch kv_heads rows 1"]
SegmentTiles = Int[Array, "tiles batch columns"] | None
Saved = tuple[Rows, Columns, Columns, SegmentTiles, PRNGKeyArray | None, Rows, RowStatistic]
Index = Int[Array, ""]


def tile_size(time: int, platform: str) -> int:
    """On a CPU, small enough to skip most of the masked half, and to stay in the cache."""
    return 512 if platform != "cpu" else 64 if time <= 512 else 128 if time <= 1024 else 256


def tiled_attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch time kv_heads dim"],
    v: Float[Array, "batch time kv_heads dim"],
    segments: Int[Array, "batch time"] | None,
    dropout: Dropout,
    run: Execution,
) -> Float[Array, "batch time heads dim"]:
    batch, time, heads, dim = q.shape
    size = tile_size(time, run.platform)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -time % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def heads_first(x: Array) -> Array:
        tiles = cut(x).swapaxes(2, 3)
        return tiles.reshape(len(tiles), batch, k.shape[2], -1, dim)

    segment_tiles = None if segments is None else cut(segments)
    out = _attend(dropout.rate, run, *map(heads_first, (q, k, v)), segment_tiles, dropout.key)
    out = out.reshape(-1, batch, heads, size, dim).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, -1, heads, dim)[:, :time]


def _scores(
    q: Rows, k: Columns, segments: SegmentTiles, i: Index, j: Index, run: Execution
) -> Float[Array, "batch kv_heads rows columns"]:
    rows, (size, dim) = q.shape[3], k.shape[3:]
    scores = run.einsum("bhtd,bhsd->bhts", q[i], k[j], jnp.float32) * dim**-0.5
    offsets = jnp.arange(size)
    visible = (i * size + offsets[:, None] >= j * size + offsets[None])[None]
    if segments is not None:
        visible &= segments[i][:, :, None] == segments[j][:, None, :]
    return jnp.where(jnp.tile(visible, (1, rows // size, 1))[:, None], scores, MASKED)


def _forward(
    rate: float,
    run: Execution,
    q: Rows,
    k: Columns,
    v: Columns,
    segments: SegmentTiles,
    key: PRNGKeyArray | None,
) -> tuple[Rows, Saved]:
    def row_of_tiles(i: Index) -> tuple[Array, Array]:
        def add_tile(j: Index, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, out = sums
            scores = _scores(q, k, segments, i, j, run)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, shrink = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            kept = Dropout(rate, key).at(i).at(j)(weights)
            mixed = run.einsum("bhts,bhsd->bhtd", kept, v[j], jnp.float32)
            return peak, total * shrink + weights.sum(-1, keepdims=True), out * shrink + mixed

        zero = jnp.zeros(q.shape[1:], jnp.float32)
        start = (zero[..., :1] + MASKED, zero[..., :1], zero)
        peak, total, out = jax.lax.fori_loop(0, i + 1, add_tile, start)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = jax.lax.map(row_of_tiles, jnp.arange(len(q)))
    return out, (q, k, v, segments, key, out, log_total)


def _backward(
    rate: float, run: Execution, saved: Saved, d_out: Rows
) -> tuple[Rows, Columns, Columns, None, None]:
    q, k, v, segments, key, out, log_total = saved
    einsum = functools.partial(run.einsum, out=jnp.float32)
    baseline = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1, keepdims=True)

    # The keys' and values' gradients are summed transposed: on a CPU, a matmul that sums over the
    # rows of its left side is several times slower.
    q_t, d_out_t = q.mT, d_out.mT

    def row_of_tiles(d_kv: tuple[Array, Array], i: Index) -> tuple[tuple[Array, Array], Array]:
        def add_tile(j: Index, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = sums
            dropout = Dropout(rate, key).at(i).at(j)
            weights = jnp.exp(_scores(q, k, segments, i, j, run) - log_total[i])
            d_weights = dropout(einsum("bhtd,bhsd->bhts", d_out[i], v[j]))
            d_scores = weights * (d_weights - baseline[i]) * q.shape[-1] ** -0.5
            return (
                d_q + einsum("bhts,bhsd->bhtd", d_scores, k[j]),
                d_k.at[j].add(einsum("bhdt,bhts->bhds", q_t[i], d_scores)),
                d_v.at[j].add(einsum("bhdt,bhts->bhds", d_out_t[i], dropout(weights))),
            )

        start = (jnp.zeros(q.shape[1:], jnp.float32), *d_kv)
        d_q, d_k, d_v = jax.lax.fori_loop(0, i + 1, add_tile, start)
        return (d_k, d_v), d_q

    zero = jnp.zeros(k.mT.shape, jnp.float32)
    (d_k, d_v), d_q = jax.lax.scan(row_of_tiles, (zero, zero), jnp.arange(len(q)))
    return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward)
