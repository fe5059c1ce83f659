"""Takes each token through the experts that were chosen for it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from minillm_jax import _ops as ops
from minillm_jax._base.types import Activation
from minillm_jax._ops.execution import Execution

Rows = Float[Array, "tokens d_model"]
Chosen = Int[Array, "tokens per_token"]
Shares = Float[Array, "tokens per_token"]
Order = Int[Array, " choices"]


class Experts(NamedTuple):
    gate: Float[Array, "experts ffn d_model"]
    up: Float[Array, "experts ffn d_model"]
    down: Float[Array, "experts d_model ffn"]


def mixture(
    execution: Execution,
    activation: Activation,
    x: Rows,
    chosen: Chosen,
    shares: Shares,
    experts: Experts,
) -> Rows:
    """On a mesh, each device sorts its own tokens, and has its part of every expert's width."""
    if execution.is_replica:  # `gradients.py` then leaves the replicas to the compiler.
        raise NotImplementedError("The experts' loads are those of the whole microbatch.")
    on_one_device = functools.partial(_sorted_by_expert, execution, activation)
    if execution.mesh is None or execution.mesh.size == 1:
        return on_one_device(x, chosen, shares, experts).astype(execution.matmul_dtype)
    rows = execution.sharding(x.shape, "batch").spec
    wide = execution.sharding(experts.gate.shape, None, "ffn", None).spec
    down = execution.sharding(experts.down.shape, None, None, "ffn").spec
    rounded = Experts._make(stack.astype(execution.matmul_dtype) for stack in experts)  # To send.
    return jax.shard_map(
        lambda *parts: jax.lax.psum(on_one_device(*parts), wide[1] or ()),
        mesh=execution.mesh,
        in_specs=(rows, rows, rows, Experts._make([wide, wide, down])),
        out_specs=rows,
        check_vma=False,
    )(x, chosen, shares, rounded).astype(execution.matmul_dtype)


def _sorted_by_expert(
    execution: Execution,
    activation: Activation,
    x: Rows,
    chosen: Chosen,
    shares: Shares,
    experts: Experts,
) -> Rows:
    """Each expert's tokens become neighbours, so that one grouped product serves them all."""
    order = jnp.argsort(chosen.ravel())
    back = jnp.argsort(order)
    sizes = (chosen.reshape(-1, 1) == jnp.arange(len(experts.gate))[None]).sum(0, dtype=jnp.int32)
    reordered = _reordered if execution.custom_vjp else _reordered.fun

    def project(rows: Array, weights: Array) -> Array:
        return checkpoint_name(ops.grouped_linear(execution, rows, weights, sizes), "projection")

    rows = reordered(x.astype(execution.matmul_dtype), order, back)
    inner = ops.gated(execution, activation, project(rows, experts.gate), project(rows, experts.up))
    outputs = reordered(project(inner, experts.down), back, order).reshape(*chosen.shape, -1)
    return (outputs * shares[:, :, None]).sum(1)


@jax.custom_vjp
def _reordered(x: Array, order: Order, back: Order) -> Array:
    """`jnp.repeat(x, copies, axis=0)[order]`. Its gradient is gathered too, and not scattered."""
    return x.at[order // (len(order) // len(x))].get(mode="promise_in_bounds")


def _reordered_backward(saved: Int[Array, "rows copies"], d_y: Array) -> tuple[Array, None, None]:
    return d_y.at[saved].get(mode="promise_in_bounds").sum(1), None, None


_reordered.defvjp(
    lambda x, order, back: (_reordered(x, order, back), back.reshape(len(x), -1)),
    _reordered_backward,
)
