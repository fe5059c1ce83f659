"""cuDNN builds its kernels on a device. Without one, this takes its place in the program.

It reads and writes the same arrays, and keeps the same ones for the backward pass. What it computes
means nothing. Barriers keep the compiler from fusing it with its neighbours.
"""

import contextlib
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jaxtyping import Array

WHAT_IT_IS = "cuDNN's attention is a stand-in with the same arrays, but no workspace"

Saved = tuple[Array, Array, Array, Array | None, Array, Array]


def stand_in_for_cudnn() -> contextlib.AbstractContextManager[Any]:
    def attention(q: Array, k: Array, v: Array, mask: Array | None, **_: Any) -> Array:
        return _stand_in(q, k, v, None if mask is None else jnp.where(mask, 0, -1).astype(q.dtype))

    return mock.patch("minillm_jax._ops.gpu.dot_product_attention", attention)


@jax.named_scope("stand-in")
def _forward(q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Saved]:
    inputs = jax.lax.optimization_barrier((q, k, v, bias))
    out = _mixed(*inputs)
    out, statistic = jax.lax.optimization_barrier((out, jnp.ones(out.shape[:3], jnp.float32)))
    return out, (q, k, v, bias, out, statistic)


@jax.named_scope("stand-in")
def _backward(saved: Saved, d_out: Array) -> tuple[Array, Array, Array, None]:
    (q, k, v, bias, out, statistic), d_out = jax.lax.optimization_barrier((saved, d_out))
    d_q = _mixed(q + out * d_out * statistic[..., None].astype(q.dtype), k, v, bias)
    d_q, d_k, d_v = jax.lax.optimization_barrier((d_q, k * v, k + v))
    return d_q, d_k, d_v, None


def _mixed(q: Array, k: Array, v: Array, bias: Array | None) -> Array:
    out = q * jnp.repeat(k + v, q.shape[2] // k.shape[2], axis=2)
    return out if bias is None else out + bias[:, 0, :, :1, None]


_stand_in = jax.custom_vjp(lambda *arrays: _forward(*arrays)[0])
_stand_in.defvjp(_forward, _backward)
