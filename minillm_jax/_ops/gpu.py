"""The GPU's forms: cuDNN's flash attention, and forms of the rest that move fewer bytes."""

import functools
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

# `jax.nn.dot_product_attention` calls this too, but passes no dropout on.
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jaxtyping import Array, Float, Int

from minillm_jax._base.types import Activation
from minillm_jax._ops import chunked_loss, plain
from minillm_jax._ops.chunked_loss import Logits, PerRow
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Keys, Queries, Vectors
from minillm_jax._ops.visibility import Visibility

Scale = Float[Array, " dim"]
Saved = tuple[Vectors, Float[Array, "*rest 1"], Scale]


def attention(
    q: Queries,
    k: Keys,
    v: Keys,
    visible: Visibility,
    dropout: Dropout,
    execution: Execution,
) -> Queries:
    """On one device's part of the batch and the heads."""
    time, dim = q.shape[1], q.shape[3]
    padding = time % 2  # The backward pass wants an even length. Nothing sees what comes after it.
    q, k, v = (jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))) for x in (q, k, v))
    # Packed rows take a mask, which all heads and layers share. cuDNN's offsets need Hopper, and
    # keep a softmax statistic of the row's whole length for every example, which takes more memory.
    mask = None
    if visible.segments is not None:
        segments = jnp.pad(visible.segments, ((0, 0), (0, padding)))
        mask = Visibility(segments=segments).mask(time + padding)[:, None]
    # JAX 0.10 would ask for the mask's gradient, which takes cuDNN quadratic memory for each head.
    with mock.patch.object(cudnn, "should_export_dbias", lambda *_: False, create=True):
        out = cudnn.dot_product_attention(
            q,
            k,
            v,
            mask=mask,
            scale=dim**-0.5,
            mask_type=cudnn.MaskType.CAUSAL,
            sliding_window_length=visible.window,
            dropout_rate=dropout.rate if dropout.active else 0.0,
            seed=zlib.crc32(repr((execution.tuning.dropout_seed, dropout.place)).encode()) >> 1,
        )
    return out[:, :time]


def _gate_backward(
    activation: Activation, saved: tuple[Vectors, Vectors], d_out: Vectors
) -> tuple[Vectors, Vectors]:
    # Without the barrier, the compiler would keep the forward pass's sigmoid for this one.
    gate, up, d_out = jax.lax.optimization_barrier((*saved, d_out))
    return jax.vjp(functools.partial(plain.gated, activation), gate, up)[1](d_out)


gated = jax.custom_vjp(plain.gated, nondiff_argnums=(0,))
gated.defvjp(lambda activation, *x: (plain.gated(activation, *x), x), _gate_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Vectors, weight: Scale, eps: float) -> Vectors:
    """RMSNorm. It keeps the normed vectors in bfloat16, as a matmul keeps its input."""
    return _norm_forward(x, weight, eps)[0]


def _norm_forward(x: Vectors, weight: Scale, eps: float) -> tuple[Vectors, Saved]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    normed = wide * scale
    out = normed.astype(x.dtype) * jnp.broadcast_to(weight.astype(x.dtype), x.shape)
    return out, (jax.lax.optimization_barrier(normed.astype(jnp.bfloat16)), scale, weight)


def _norm_backward(_: float, saved: Saved, d_out: Vectors) -> tuple[Vectors, Scale]:
    normed, scale, weight = saved
    normed, d_wide = normed.astype(jnp.float32), d_out.astype(jnp.float32)
    d_normed = d_wide * jnp.broadcast_to(weight.astype(jnp.float32), d_out.shape)
    d_x = scale * (d_normed - normed * jnp.mean(d_normed * normed, axis=-1, keepdims=True))
    d_weight = (d_wide * normed).sum(range(d_out.ndim - 1))
    return d_x.astype(d_out.dtype), d_weight.astype(weight.dtype)


rms_norm.defvjp(_norm_forward, _norm_backward)


def _cross_entropy(
    logits: Logits, targets: Int[Array, " rows"], weights: PerRow
) -> tuple[PerRow, Logits]:
    """The largest logit, the sum below it and the target's logit come from one reading."""

    def merge(one: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
        shrink = jnp.exp(-abs(one[0] - other[0]))
        total = jnp.where(one[0] > other[0], one[1] + other[1] * shrink, one[1] * shrink + other[1])
        return jnp.maximum(one[0], other[0]), total, one[2] + other[2]

    is_target = (targets[:, None] == jnp.arange(logits.shape[1])[None]).astype(jnp.float32)
    # With no constant of the logits' shape, which JAX would move out of the loop and store whole.
    each = (logits, (~jnp.isnan(logits)).astype(jnp.float32), logits * is_target)
    nothing = (np.finfo(np.float32).min, np.float32(0), np.float32(0))
    peak, total, wanted = jax.lax.reduce(each, nothing, merge, (1,))
    probabilities = jnp.exp(logits - peak[:, None]) / total[:, None]
    return jnp.log(total) - (wanted - peak), (probabilities - is_target) * weights[:, None]


LOSS = chunked_loss.Form(cross_entropy=_cross_entropy, rounds=True)
