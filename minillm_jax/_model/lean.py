"""Forms of the norm and the gate whose backward passes read fewer bytes. They are for GPUs."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from minillm_jax._model.config import Activation
from minillm_jax._model.execution import Execution

Vectors = Float[Array, "*rest dim"]
Scale = Float[Array, " dim"]
Saved = tuple[Vectors, Float[Array, "*rest 1"], Scale]


def gated(run: Execution, activation: Activation, gate: Vectors, up: Vectors) -> Vectors:
    return (_lean_gate if run.saves_bytes else _gate)(activation, gate, up)


def _gate(activation: Activation, gate: Vectors, up: Vectors) -> Vectors:
    if activation == "silu":
        return jax.nn.silu(gate) * up
    return jax.nn.gelu(gate.astype(jnp.float32)).astype(gate.dtype) * up


def _gate_backward(
    activation: Activation, saved: tuple[Vectors, Vectors], d_out: Vectors
) -> tuple[Vectors, Vectors]:
    # Without the barrier, the compiler would keep the forward pass's sigmoid for this one.
    gate, up, d_out = jax.lax.optimization_barrier((*saved, d_out))
    return jax.vjp(functools.partial(_gate, activation), gate, up)[1](d_out)


_lean_gate = jax.custom_vjp(_gate, nondiff_argnums=(0,))
_lean_gate.defvjp(lambda activation, *x: (_gate(activation, *x), x), _gate_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def lean_norm(x: Vectors, weight: Scale, eps: float) -> Vectors:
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


lean_norm.defvjp(_norm_forward, _norm_backward)
