"""How a model learns of its `Context`, and how a call from outside becomes one compiled program.

Layers take only their inputs, and a subclass's `__call__` need pass nothing on. So whoever runs a
model first sets the context on a copy of it, much as `eval()` sets a mode.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from minillm_jax._base.types import Precision
from minillm_jax._model.autocast import refuse_rounded_integers
from minillm_jax._model.context import Context
from minillm_jax._model.foreign import blocks_of, give_kernels
from minillm_jax._model.stack import wrap_block, wrap_blocks
from minillm_jax._model.transforms import call_on_copy, write_back
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.token_ids import Tokens, checked_tokens

T = TypeVar("T")
M = TypeVar("M", bound=nnx.Module)


class Options(TypedDict, total=False):
    """The keywords of `model(...)`, `hidden_states`, `loss` and `activations`."""

    precision: Precision | None
    """"mixed" is PyTorch's autocast. By default "bfloat16" for such weights, else "float32"."""
    dropout_key: PRNGKeyArray | None
    """Dropout applies only when there is one."""
    positions: Tokens | None
    """The positions for RoPE. By default each example counts its own tokens from 0."""
    attention_mask: Tokens | None
    """1 on tokens and 0 on padding, which no token attends to."""
    segments: Tokens | None
    """Numbers the examples that are packed in a row. Each attends only to itself."""


def set_context(model: M, context: Context) -> M:
    """Gives the context to each decoder in a model, and its execution to each of our layers."""
    for _, part in list(nnx.iter_modules(model)):
        if hasattr(type(part), "hidden_and_head"):  # Anyone's module may offer that.
            part._call_context = context  # type: ignore[attr-defined]
        elif hasattr(type(part), "_execution"):
            part._execution = context.execution  # type: ignore[attr-defined]
        if hasattr(type(part), "apply_blocks") and hasattr(part, "_call_context"):
            wrap_blocks(part, context)
    if not any(hasattr(type(part), "apply_blocks") for _, part in nnx.iter_modules(model)):
        give_kernels(model, context.execution)
        for block in blocks_of(model) if context.execution.remat != "none" else ():
            wrap_block(block, context)
    return model


def for_inference(model: M, context: Context | None = None) -> M:
    """A copy with Flax's own dropout off, and its batch norms on their running statistics."""
    copy = nnx.clone(model)
    copy.eval()
    return copy if context is None else set_context(copy, context)


def execution_of(decoder: Any, precision: Precision | None = None) -> Execution:
    """The one that has been set, or else the plain one for the dtype of the weights."""
    context, dtype = decoder._call_context, getattr(decoder.embed, "dtype", None)
    execution = context.execution if context else Execution.natural_for(dtype)
    return dataclasses.replace(execution, precision=precision) if precision else execution


def compiled(method: Callable[..., T]) -> Callable[..., T]:
    """Lets a function of a decoder and its tokens take `Options`, and runs it under `jax.jit`."""

    @functools.wraps(method)
    def call(self: Any, tokens: Tokens, *arrays: Any, **options: Any) -> T:
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"A Decoder takes no argument {name!r}.")
        tokens = checked_tokens(tokens, self.config.vocab_size, self.config.context_len)
        given = {name: value for name, value in options.items() if value is not None}
        if self._call_context and not given:  # Whoever set the context is tracing the model.
            return method(self, tokens, *arrays)
        execution = execution_of(self, given.pop("precision", None))
        given = {name: jnp.asarray(value) for name, value in given.items()}
        return call_jitted(method, self, execution, given, tokens, *arrays)

    return call


def call_jitted(
    function: Callable[..., T], model: Any, execution: Execution, given: Any, *arguments: Any
) -> T:
    """`function(model, *arguments)` as one program. `given` are fields of the context."""
    # Flattening takes ten times as long, and is needed only for shared or changing variables.
    parts = model if _has_only_parameters(model) else nnx.flatten(model)
    result, changed = _jitted(function, execution, parts, given, arguments)
    write_back(model, changed)
    return result


@jax.jit(static_argnums=(0, 1))
def _jitted(
    function: Callable[..., T], execution: Execution, parts: Any, given: Any, arguments: Any
) -> tuple[T, nnx.FlatState]:
    model: Any = parts if isinstance(parts, nnx.Module) else nnx.unflatten(*parts)
    before = model._call_context or Context(execution)
    context = dataclasses.replace(before, execution=execution, **given)

    def call() -> tuple[T, nnx.FlatState]:
        return call_on_copy(model, lambda copy: function(set_context(copy, context), *arguments))

    with execution.as_default():
        refuse_rounded_integers(model, execution, lambda: jax.make_jaxpr(lambda: call()[0])().jaxpr)
        return call()


def _has_only_parameters(model: nnx.Module) -> bool:
    def is_parameter(node: object) -> bool:
        return type(node) is nnx.Param

    with contextlib.suppress(RecursionError):  # A part may refer back to its owner.
        return all(map(is_parameter, jax.tree.leaves(model, is_leaf=is_parameter)))
    return False
