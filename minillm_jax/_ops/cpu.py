"""The CPU's forms. Each calls the C++ in `kernels/`, which sums in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from minillm_jax._base.hardware import has_amx
from minillm_jax._base.types import Shape
from minillm_jax._ops import chunked_loss, cpu_library, plain
from minillm_jax._ops.chunked_loss import Logits, PerRow
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import (
    Inputs,
    Keys,
    LayerCache,
    Mask,
    Order,
    Outputs,
    Queries,
    Sizes,
    Stack,
    Weight,
)
from minillm_jax._ops.token_ids import Tokens
from minillm_jax._ops.visibility import Visibility

FEW_ROWS = 16  # Up to this many, packing the weight would take longer than the product.
MOST_PARTS = 16
"""A long sum is cut into parts by its shape, so that its bits do not depend on the cores."""

Matrix = Float[Array, "rows columns"]


def obstacle(execution: Execution) -> str | None:
    """Why these forms cannot serve the execution."""
    if (jax.device_count() if execution.mesh is None else execution.mesh.size) > 1:
        return "they serve one device only"
    return cpu_library.obstacle()


def _kernel(name: str, results: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """Each of the `results` is an array to resemble, or the shape of one in float32."""
    types = [jax.ShapeDtypeStruct(x, jnp.float32) if isinstance(x, tuple) else x for x in results]
    return jax.ffi.ffi_call(f"minillm_{name}", types, vmap_method="sequential", **options)


def _with_plain_derivatives(fast: Callable[..., Any], slow: Callable[..., Any]) -> jax.custom_jvp:
    function = jax.custom_jvp(fast)
    function.defjvp(lambda primals, tangents: jax.jvp(slow, primals, tangents))
    return function


def embed(table: Weight, tokens: Tokens) -> Float[Array, "batch time d_model"]:
    """Without the barrier, XLA would widen all of a bfloat16 table before a decoding loop."""
    return plain.embed(*jax.lax.optimization_barrier((table, tokens)))


def einsum(
    execution: Execution, equation: str, left: Matrix, right: Matrix, out: DTypeLike | None = None
) -> Matrix:
    """`Execution.einsum` for two matrices, with the left one's free axis first in the result."""
    if left.ndim == 3:  # A batch of them.
        of_one = equation.replace(equation[0], "")
        return jnp.stack(
            [einsum(execution, of_one, *x, out) for x in zip(left, right, strict=True)]
        )
    left, right = _rounded(execution, left, right)
    first, second = equation.partition("->")[0].split(",")
    left_down, right_down = first[0] in second, second[0] in first
    rows, depth = left.shape[::-1] if left_down else left.shape
    columns = right.shape[1] if right_down else len(right)
    if not rows * depth * columns or depth != right.shape[not right_down]:
        return execution.einsum(equation, left, right, out)
    is_large = min(rows, depth, columns) > FEW_ROWS
    if rows <= FEW_ROWS and not (left_down or right_down):
        [result] = _kernel("few_rows", [(rows, columns)])(left, right)
    elif is_large and left.dtype == right.dtype == jnp.bfloat16 and has_amx():
        result = _on_amx(left, right, left_down, right_down)
    else:
        parts = min(max(depth // (8 * max(rows, columns)), 1), MOST_PARTS)
        sides = {"left_down": np.bool_(left_down), "right_down": np.bool_(right_down)}
        [result] = _kernel("product", [(parts, rows, columns)])(left, right, **sides)
        result = _added(result, 0)
    return result.astype(out or execution.matmul_dtype)


def _rounded(execution: Execution, *sides: Array) -> list[Array]:
    """The kernels widen bfloat16 as they read it, so no float32 copy of such a weight is made."""
    return [x if x.dtype == jnp.bfloat16 else x.astype(execution.matmul_dtype) for x in sides]


def _on_amx(left: Matrix, right: Matrix, left_down: bool, right_down: bool) -> Matrix:
    """XLA's product, since only that uses Intel's matrix unit.

    It would widen a transposed left side, so the narrower side is moved, behind barriers that keep
    the move from being folded back into the product.
    """
    if left_down and right_down and left.shape[1] > right.shape[1]:
        return _on_amx(right, left, True, True).T
    if left_down:
        left = jax.lax.optimization_barrier(left.T.reshape(-1)).reshape(left.T.shape)
    equation = "md,dn->mn" if right_down else "md,nd->mn"
    product = jnp.einsum(equation, left, right, preferred_element_type=jnp.float32)
    return jax.lax.optimization_barrier(product)


def linear(
    execution: Execution,
    x: Inputs,
    weight: Weight,
    out: DTypeLike | None = None,
    order: Order = "oi",
) -> Outputs:
    fast = functools.partial(_linear, execution, out, order)
    if execution.custom_vjp:
        return fast(x, weight)
    slow = functools.partial(plain.linear, execution, out=out, order=order)
    return _with_plain_derivatives(fast, slow)(x, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _linear(
    execution: Execution, out: DTypeLike | None, order: Order, x: Inputs, weight: Weight
) -> Outputs:
    return einsum(execution, f"ti,{order}->to", x, weight, out)


def _linear_backward(
    execution: Execution,
    _: DTypeLike | None,
    order: Order,
    saved: tuple[Inputs, Weight],
    d_y: Outputs,
) -> tuple[Inputs, Weight]:
    x, weight = saved
    d_x, sides = einsum(execution, f"to,{order}->ti", d_y, weight), {"o": d_y, "i": x}
    d_weight = einsum(
        execution, f"t{order[0]},t{order[1]}->{order}", *map(sides.__getitem__, order)
    )
    return d_x.astype(x.dtype), d_weight.astype(weight.dtype)


_linear.defvjp(lambda *given: (_linear(*given), given[3:]), _linear_backward)


def grouped_linear(execution: Execution, x: Inputs, weights: Stack, sizes: Sizes) -> Outputs:
    fast, slow = (functools.partial(f, execution) for f in (_grouped_linear, plain.grouped_linear))
    if x.shape[1] != weights.shape[2] or not x.size * weights.size:  # The kernel trusts the shapes.
        return slow(x, weights, sizes)
    return (fast if execution.custom_vjp else _with_plain_derivatives(fast, slow))(
        x, weights, sizes
    )


def _grouped(
    execution: Execution, left: Array, right: Array, sizes: Sizes, shape: Shape, down: bool
) -> Array:
    """`down` says that the right side is summed over its rows."""
    kernel, sides = _kernel("grouped_product", [shape]), _rounded(execution, left, right)
    [result] = kernel(*sides, sizes.astype(jnp.int32), right_down=np.bool_(down))
    return result.astype(execution.matmul_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped_linear(execution: Execution, x: Inputs, weights: Stack, sizes: Sizes) -> Outputs:
    return _grouped(execution, x, weights, sizes, (len(x), weights.shape[1]), down=False)


def _grouped_backward(
    execution: Execution, saved: tuple[Inputs, Stack, Sizes], d_y: Outputs
) -> tuple[Inputs, Stack, None]:
    x, weights, sizes = saved
    d_x = _grouped(execution, d_y, weights, sizes, x.shape, down=True)
    d_weights = _grouped(execution, d_y, x, sizes, weights.shape, down=True)
    return d_x.astype(x.dtype), d_weights.astype(weights.dtype), None


_grouped_linear.defvjp(lambda *given: (_grouped_linear(*given), given[1:]), _grouped_backward)


def _cross_entropy(
    logits: Logits, targets: Int[Array, " rows"], weights: PerRow
) -> tuple[PerRow, Logits]:
    kernel = _kernel("cross_entropy", [logits.shape, weights.shape], input_output_aliases={0: 0})
    d_logits, losses = kernel(logits, targets.astype(jnp.int32), weights.astype(jnp.float32))
    return losses, d_logits


LOSS = chunked_loss.Form(einsum, _cross_entropy)


def takes_heads(q: Queries, k: Keys, v: Keys, cache: LayerCache | None = None) -> bool:
    """The kernels trust these shapes and dtypes. XLA computes or refuses any others."""
    (batch, time, heads, dim), kv_heads = q.shape, k.shape[2]
    held = {(x.shape[:2], x.shape[3], x.dtype.name) for x in cache or ()}
    fits = any(held <= {((batch, kv_heads), dim, dtype)} for dtype in ("float32", "bfloat16"))
    fits &= cache is None or cache.keys.shape == cache.values.shape
    return fits and k.shape == v.shape == (batch, time, kv_heads, dim) and heads % kv_heads == 0


def attention(q: Queries, k: Keys, v: Keys, visible: Visibility, execution: Execution) -> Queries:
    batch, time = q.shape[:2]
    before = int(min(visible.window or time, time)) - 1
    segments = jnp.broadcast_to(0 if visible.segments is None else visible.segments, (batch, time))
    q, k, v = (x.astype(execution.matmul_dtype).astype(jnp.float32) for x in (q, k, v))
    out = _attention(before, 0 if visible.causal else before, q, k, v, segments.astype(jnp.int32))
    return out.astype(execution.matmul_dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(before: int, after: int, *inputs: Array) -> Queries:
    """A position sees that many `before` it and `after` it, within its segment."""
    return _attention_forward(before, after, *inputs)[0]


def _attention_forward(
    before: int, after: int, *inputs: Array
) -> tuple[Queries, tuple[Array, ...]]:
    shape = inputs[0].shape
    kernel = _kernel("attention", [shape, (*shape[:3], 2)])
    results = checkpoint_name(kernel(*inputs, before=before, after=after), "attention")
    return results[0], (*inputs, *results)


def _attention_backward(
    before: int, after: int, saved: tuple[Array, ...], d_out: Queries
) -> tuple[Queries, Keys, Keys, None]:
    (batch, time, heads, dim), kv_heads = d_out.shape, saved[1].shape[2]
    parts = max(min(2 * MOST_PARTS // (batch * heads), time // 512), 1)
    kernel = _kernel("attention_gradients", [(parts, *d_out.shape), d_out.shape, d_out.shape])
    d_q, d_k, d_v = kernel(*saved, d_out, before=before, after=after)
    d_k, d_v = (_added(x.reshape(batch, time, kv_heads, -1, dim), 3) for x in (d_k, d_v))
    return _added(d_q, 0), d_k, d_v, None


_attention.defvjp(_attention_forward, _attention_backward)


def _added(parts: Array, axis: int) -> Array:
    """A sum in a fixed order."""
    return functools.reduce(jnp.add, jnp.unstack(parts, axis=axis))


def cached_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    cache: LayerCache,
    slot: Int[Array, ""],
    mask: Mask,
    execution: Execution,
) -> tuple[Queries, LayerCache]:
    """For one token a row. Each row's `mask` must be one unbroken span that ends at the `slot`."""

    def fast(
        q: Queries, k: Keys, v: Keys, cache: LayerCache, slot: Array, mask: Mask
    ) -> tuple[Queries, LayerCache]:
        q = q.astype(execution.matmul_dtype).astype(jnp.float32)
        k, v = (x.astype(cache.keys.dtype) for x in (k, v))
        kernel = _kernel("cached_attention", [q.shape, *cache], input_output_aliases={3: 1, 4: 2})
        mask = jnp.broadcast_to(mask, (len(q), *mask.shape[1:]))
        out, *written = kernel(q, k, v, *cache, slot.astype(jnp.int32), mask)
        return out.astype(execution.matmul_dtype), LayerCache(*written)

    slow = functools.partial(plain.cached_attention, dropout=Dropout(), execution=execution)
    return _with_plain_derivatives(fast, slow)(q, k, v, cache, slot, mask)
