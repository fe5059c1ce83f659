"""cuDNN's flash attention, the fused kernel for NVIDIA GPUs."""

import zlib

import jax.numpy as jnp

# `jax.nn.dot_product_attention` calls this too, but passes no dropout on.
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention
from jaxtyping import Array, Float

from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.visibility import Visibility


def cudnn_attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch time kv_heads dim"],
    v: Float[Array, "batch time kv_heads dim"],
    visible: Visibility,
    dropout: Dropout,
    run: Execution,
) -> Float[Array, "batch time heads dim"]:
    """On one device's part of the batch and the heads."""
    time, dim, window = q.shape[1], q.shape[3], visible.window
    padding = time % 2  # The backward pass wants an even length. Nothing sees what comes after it.
    q, k, v = (jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))) for x in (q, k, v))
    # Packed rows take a mask, which all heads and layers share. cuDNN's offsets need Hopper, and
    # keep a softmax statistic of the row's whole length for every example, which takes more memory.
    mask = None
    if visible.segments is not None:
        visible = visible._replace(segments=jnp.pad(visible.segments, ((0, 0), (0, padding))))
    if visible.segments is not None or (window and dropout.active):
        mask, window = visible.mask(time + padding)[:, None], None  # It has no window with either.
    out = dot_product_attention(
        *(q, k, v),
        mask=mask,
        scale=dim**-0.5,
        mask_type=MaskType.CAUSAL,
        sliding_window_length=window,
        dropout_rate=dropout.rate if dropout.active else 0.0,
        seed=zlib.crc32(repr((run.tuning.dropout_seed, dropout.place)).encode()) >> 1,
    )
    return out[:, :time]
