"""Attention: the plain definition, and the way into each kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.kernels import needs, obstacle
from minillm_jax._model.tiled_attention import tile_size, tiled_attention
from minillm_jax._model.visibility import Visibility

Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch time kv_heads dim"]
KeysByHead = Float[Array, "batch kv_heads source dim"]
Mask = Bool[Array, "#batch time source"]


def attention(
    q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout, run: Execution
) -> Queries:
    """Through the execution's kernel, or in plain XLA where that kernel cannot do this layer."""
    time, dim = q.shape[1], q.shape[3]
    asked = needs(visible, dropout=dropout.active, precision=run.precision)
    kernel = "xla" if obstacle(run.kernel, asked, dim) else run.kernel
    if kernel != "xla":  # A layer that is not ours may hand over float32.
        q, k, v = (x.astype(run.matmul_dtype) for x in (q, k, v))
    if kernel == "splash":
        from minillm_jax._model.splash import splash_attention  # Pallas is slow to import.

        return splash_attention(q, k, v, visible, run)
    if kernel == "cudnn":
        # cuDNN's backward pass wants an even length. Nothing attends to what comes after it.
        q, k, v = (jnp.pad(x, ((0, 0), (0, time % 2), (0, 0), (0, 0))) for x in (q, k, v))
        window = None if visible.window is None else (visible.window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=window, implementation="cudnn"
        )[:, :time]
    if time > 2 * tile_size(time, run.platform):
        return tiled_attention(q, k, v, visible, dropout, run)
    return plain_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible.mask(time), dropout, run)


def attention_weights(
    q: Queries, k: KeysByHead, mask: Mask, run: Execution
) -> Float[Array, "batch heads time source"]:
    batch, time, heads, dim = q.shape
    # Heads go first, and the queries that share a KV head become rows of one matmul.
    rows = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, dim)
    scores = run.einsum("bhtd,bhsd->bhts", rows, k, jnp.float32) * dim**-0.5
    scores = jnp.where(mask[:, None], scores.reshape(batch, heads, time, -1), -jnp.inf)
    return jax.nn.softmax(scores, axis=-1)


def plain_attention(
    q: Queries, k: KeysByHead, v: KeysByHead, mask: Mask, dropout: Dropout, run: Execution
) -> Queries:
    (batch, time, heads, _), (kv_heads, source) = q.shape, k.shape[1:3]
    weights = dropout(attention_weights(q, k, mask, run)).reshape(batch, kv_heads, -1, source)
    mixed = run.einsum("bhts,bhsd->bhtd", weights, v)
    return mixed.reshape(batch, heads, time, -1).swapaxes(1, 2)
