"""Attention: the plain definition, and the choice between it and the faster forms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.fused import fused_attention
from minillm_jax._model.kernels import obstacle
from minillm_jax._model.stepped_attention import stepped_attention
from minillm_jax._model.tiled_attention import tile_size, tiled_attention
from minillm_jax._model.visibility import Visibility, capped

STAIRS = 4

Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch time kv_heads dim"]
KeysByHead = Float[Array, "batch kv_heads source dim"]
Mask = Bool[Array, "#batch time source"]


def attention(
    q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout, run: Execution
) -> Queries:
    """Through the execution's kernel, or in plain XLA where that kernel cannot do this layer."""
    time, dim = q.shape[1], q.shape[3]
    if run.kernel != "xla" and not obstacle(run, visible, time, dim, dropout=dropout.active):
        return fused_attention(q, k, v, visible, dropout, run)
    by_head = k.swapaxes(1, 2), v.swapaxes(1, 2)
    if time <= 2 * tile_size(time, run):
        return plain_attention(q, *by_head, visible.mask(time), dropout, run, visible.cap)
    if run.platform == "cpu" and visible.causal and time <= STAIRS * tile_size(time, run):
        if run.shortcuts and run.precision != "float32" and not (dropout.active or visible.cap):
            wide = (x.astype(jnp.float32) for x in (q, k, v))
            return stepped_attention(run, tile_size(time, run), *wide, visible.mask(time))
        return _in_stairs(q, *by_head, visible, dropout, run)
    return tiled_attention(q, k, v, visible, dropout, run)


def _in_stairs(
    q: Queries, k: KeysByHead, v: KeysByHead, visible: Visibility, dropout: Dropout, run: Execution
) -> Queries:
    """Each tile of queries with the keys up to its end. For a few tiles, it beats a loop."""
    time, size, parts = q.shape[1], tile_size(q.shape[1], run), []
    for start in range(0, time, size):
        end = start + size
        mask, earlier = visible.mask(time)[:, start:end, :end], (k[:, :, :end], v[:, :, :end])
        parts += [
            plain_attention(q[:, start:end], *earlier, mask, dropout.at(start), run, visible.cap)
        ]
    return jnp.concatenate(parts, axis=1)


def attention_weights(
    q: Queries, k: KeysByHead, mask: Mask, run: Execution, cap: float | None = None
) -> Float[Array, "batch heads time source"]:
    batch, time, heads, dim = q.shape
    # Heads go first, and the queries that share a KV head become rows of one matmul.
    rows = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, dim)
    if time == 1 and run.platform == "cpu":  # It repacks the right side, so the keys go left.
        scores = run.einsum("bhsd,bhtd->bhst", k, rows, jnp.float32)
        scores = jax.lax.optimization_barrier(scores).mT
    else:
        scores = run.einsum("bhtd,bhsd->bhts", rows, k, jnp.float32)
    scores = capped(scores * dim**-0.5, cap)
    scores = jnp.where(mask[:, None], scores.reshape(batch, heads, time, -1), -jnp.inf)
    return jax.nn.softmax(scores, axis=-1)


def plain_attention(
    q: Queries,
    k: KeysByHead,
    v: KeysByHead,
    mask: Mask,
    dropout: Dropout,
    run: Execution,
    cap: float | None = None,
) -> Queries:
    (batch, time, heads, _), (kv_heads, source) = q.shape, k.shape[1:3]
    weights = dropout(attention_weights(q, k, mask, run, cap)).reshape(batch, kv_heads, -1, source)
    mixed = run.einsum("bhts,bhsd->bhtd", weights, v)
    return mixed.reshape(batch, heads, time, -1).swapaxes(1, 2)
