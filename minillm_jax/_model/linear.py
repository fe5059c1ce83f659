"""Rows times a weight matrix, in the form that each device computes fastest."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from minillm_jax._hardware import cores
from minillm_jax._model.execution import Execution
from minillm_jax._sharding import Axes

FEW_ROWS = 32
LEAST_FOR_A_CORE = 2**15  # Weights. Fewer are done sooner than another thread wakes.

Inputs = Float[Array, "rows in"]
Weight = Float[Array, "out in"]
Outputs = Float[Array, "rows out"]


def linear(run: Execution, x: Inputs, weight: Weight, axes: Axes | None) -> Outputs:
    """`axes` are the weight's logical axes. Without any, the compiler decides what to gather."""
    if axes is None:
        return matmul(run, x, weight)
    whole = [None if axis == "model" else axis for axis in axes]
    if run.platform != "cpu":
        weight = weight.astype(run.matmul_dtype)  # Half the bytes to send.
    # FSDP's parts are gathered. Backwards, the same two steps scatter the gradient's sum.
    weight = run.shard(run.shard(weight, *axes), *whole)
    return run.shard(matmul(run, x, weight), "batch", whole[0])


def matmul(run: Execution, x: Inputs, weight: Weight, out: DTypeLike | None = None) -> Outputs:
    if run.platform == "cpu":
        return (_with_own_backward if run.shortcuts else _on_cpu)(run, x, weight)
    return run.einsum("ti,oi->to", x, weight, out)


def _on_cpu(run: Execution, x: Inputs, weight: Weight) -> Outputs:
    """A CPU multiplies bfloat16 faster only into float32, and rounding that again costs a pass."""
    if len(x) > FEW_ROWS:
        return run.einsum("ti,oi->to", x, _not_before(x, weight, run), jnp.float32)
    if len(x) == 1:
        return _one_row(run, x, weight)
    # The right side is repacked for each matmul, which in decoding should not be the weight.
    return jax.lax.optimization_barrier(run.einsum("oi,ti->ot", weight, x, jnp.float32)).T


def _not_before(x: Array, weight: Weight, run: Execution) -> Weight:
    """A bfloat16 weight, widened only once `x` exists. XLA would keep a float32 copy all step."""
    if weight.dtype != jnp.bfloat16 or run.precision != "float32":
        return weight
    return jnp.where(x[0, 0] == x[0, 0], weight.astype(jnp.float32), jnp.nan)


def _one_row(run: Execution, x: Inputs, weight: Weight) -> Outputs:
    """XLA gives a matrix-vector product one core, and widens all of a bfloat16 matrix first."""
    if run.precision == "float32":  # A batch of products does get a core for each.
        parts = math.gcd(len(weight), min(cores(), weight.size // LEAST_FOR_A_CORE) or 1)
        blocks, rows = weight.reshape(parts, -1, x.shape[1]), jnp.tile(x[None], (parts, 1, 1))
        return run.einsum("poi,pti->pot", blocks, rows).reshape(1, -1)
    if not run.fuses_sums:
        return _on_cpu(run, jnp.tile(x, (2, 1)), weight)[:1]
    row, matrix = (one.astype(jnp.bfloat16).astype(jnp.float32) for one in (x, weight))
    # Without the barrier, a later sum would be merged with this one, and read the matrix again.
    return jax.lax.optimization_barrier((matrix * row).sum(-1))[None]


def _backward(run: Execution, saved: tuple[Inputs, Weight], d_y: Outputs) -> tuple[Inputs, Weight]:
    x, weight = saved
    d_x = run.einsum("to,oi->ti", d_y, _not_before(d_y, weight, run), jnp.float32)
    return d_x.astype(x.dtype), _summed_over_rows(run, d_y, x).astype(weight.dtype)


def _summed_over_rows(run: Execution, d_y: Outputs, x: Inputs) -> Weight:
    """A CPU widens bfloat16 if the left side is transposed, so the narrower side is moved."""
    if run.precision == "float32":
        return run.einsum("to,ti->oi", d_y, x, jnp.float32)
    if d_y.shape[1] > x.shape[1]:
        return _summed_over_rows(run, x, d_y).T
    product = run.einsum("ot,ti->oi", run.written_out(d_y.T), x, jnp.float32)
    return jax.lax.optimization_barrier(product)  # Or a later transpose would swap the sides back.


_with_own_backward = jax.custom_vjp(_on_cpu, nondiff_argnums=(0,))
_with_own_backward.defvjp(lambda run, x, weight: (_on_cpu(run, x, weight), (x, weight)), _backward)
