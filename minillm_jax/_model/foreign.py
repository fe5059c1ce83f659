"""What the trainer can do for a module that has none of our layers, such as a translated one.

It goes by two conventions. The blocks are the entries of an `nnx.List`, and attention is a module
whose `attention_fn` is `jax.nn.dot_product_attention`. Only that function is replaced, so an edit
to the module's own code still counts.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from minillm_jax import _ops as ops
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Keys, Queries
from minillm_jax._ops.visibility import Visibility


def blocks_of(module: nnx.Module) -> list[Any]:
    """Those of its outermost lists."""
    parts = dict(nnx.iter_modules(module))
    lists = [at for at, part in parts.items() if isinstance(part, nnx.List)]
    outermost = [at for at in lists if not any(at[:end] in lists for end in range(len(at)))]
    return [x for at, x in parts.items() if at and at[:-1] in outermost and callable(x)]


def attentions_of(module: nnx.Module) -> list[Any]:
    def is_one(function: object) -> bool:
        return function is jax.nn.dot_product_attention or isinstance(function, _Attention)

    return [x for _, x in nnx.iter_modules(module) if is_one(getattr(x, "attention_fn", None))]


def give_kernels(module: nnx.Module, execution: Execution) -> None:
    """To a module with such attention, which also gets our products for its `nnx.Linear`."""
    if not (attentions := attentions_of(module)):
        return
    for part in attentions:
        part.attention_fn = _Attention(execution)
    for _, part in nnx.iter_modules(module):
        product = part.dot_general if isinstance(part, nnx.Linear) else None
        if product is jax.lax.dot_general or isinstance(product, _Product):
            part.dot_general = _Product(execution)  # type: ignore[attr-defined]


def given_execution(module: object) -> Execution | None:
    """The one that `give_kernels` gave it, if any."""
    parts = attentions_of(module) if isinstance(module, nnx.Module) else ()
    return next(
        (x.attention_fn.execution for x in parts if isinstance(x.attention_fn, _Attention)), None
    )


@contextlib.contextmanager
def noting_heads(module: nnx.Module) -> Iterator[list[tuple[Array, Array, Array]]]:
    """Collects `(y, hidden, head)` for each `y = hidden @ head.T` of a layer outside the blocks.

    If the logits are such a `y`, the loss can take them a chunk at a time, and `y` is never made.
    """
    noted: list[tuple[Array, Array, Array]] = []

    def noting(call: Callable[..., Array], head: Callable[[], Array]) -> Callable[..., Array]:
        def noted_call(x: Array, *more: Any, **options: Any) -> Array:
            y = call(x, *more, **options)
            noted.extend([(y, x, head())] if y.dtype == x.dtype == jnp.float32 else [])
            return y

        return noted_call

    inside = {id(x) for block in blocks_of(module) for _, x in nnx.iter_modules(block)}
    with contextlib.ExitStack() as stack:
        for _, part in list(nnx.iter_modules(module)):
            if id(part) in inside:
                continue
            if isinstance(part, nnx.Embed) and type(part).attend is nnx.Embed.attend:
                changes = {"attend": noting(part.attend, part.embedding.get_value)}
            elif isinstance(part, nnx.Linear):
                changes = {"dot_general": noting(part.dot_general, lambda x=part: x.kernel[...].T)}  # type: ignore[misc]
            else:
                continue
            stack.enter_context(mock.patch.dict(vars(part), changes))
        yield noted


@dataclass(frozen=True)
class _Attention:
    execution: Execution

    def __call__(self, q: Queries, k: Keys, v: Keys, *more: Any, **options: Any) -> Queries:
        given = {name: x for name, x in options.items() if x is not None}
        is_causal, scale = given.pop("is_causal", False), given.pop("scale", None)
        window = given.pop("local_window_size", None)
        is_usual = q.ndim == 4 and q.shape[1] == k.shape[1] and k.shape == v.shape
        if more or given or not is_usual or (window is not None and not is_causal):
            return jax.nn.dot_product_attention(q, k, v, *more, **options)
        behind = window if window is None or isinstance(window, int) else window[0]
        visible = Visibility(is_causal, None if behind is None else behind + 1)
        scaled = q if scale is None else q * (scale * q.shape[-1] ** 0.5)
        return ops.attention(scaled, k, v, visible, Dropout(), self.execution).astype(q.dtype)


@dataclass(frozen=True)
class _Product:
    execution: Execution

    def __call__(self, x: Array, kernel: Array, axes: Any, **options: Any) -> Array:
        if any(one is not None for one in options.values()) or x.dtype != jnp.float32:
            return jax.lax.dot_general(x, kernel, axes, **options)
        y = ops.linear(self.execution, x.reshape(-1, x.shape[-1]), kernel, out=x.dtype, order="io")
        return checkpoint_name(y, "projection").reshape(*x.shape[:-1], -1)
