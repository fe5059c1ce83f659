"""Calling a module under JAX's own transformations, and wrapping a layer's call from outside."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

T = TypeVar("T")


def call_on_copy(module: Any, function: Callable[[Any], T]) -> tuple[T, nnx.FlatState]:
    """Calls `function` on a copy, and returns the variables that it set or sowed, for `write_back`.

    NNX's own transformations return and write back every weight, which is slow, and fails when the
    module is closed over by an outer transformation.
    """
    graphdef, state = nnx.flatten(module)
    copy = nnx.unflatten(graphdef, jax.tree.map(lambda array: array, state))
    result, before = function(copy), dict(state)

    def has_changed(path: tuple[Any, ...], variable: Any) -> bool:
        old, new = jax.tree.leaves(before.get(path)), jax.tree.leaves(variable)
        return len(old) != len(new) or any(x is not y for x, y in zip(old, new, strict=True))

    others = (pair for pair in nnx.flatten(copy)[1] if not isinstance(pair[1], nnx.Param))
    return result, nnx.FlatState([pair for pair in others if has_changed(*pair)], sort=False)


def write_back(module: Any, changed: nnx.FlatState) -> None:
    if changed:
        nnx.update(module, nnx.from_flat_state(changed))


def intercept(module: nnx.Module, wrapper: Callable[..., Any]) -> None:
    """Makes `module(*arguments)` mean `wrapper(call, module, *arguments)`, like a PyTorch hook.

    `call` is the method that it had. The module keeps its place and its attributes, and is still an
    instance of its class. Give it a copy, never the user's own.
    """
    if wrapper not in getattr(module, "_wrappers", ()):
        is_pytree = not jax.tree_util.all_leaves([module])
        object.__setattr__(module, "__class__", _subclass(type(module), wrapper, is_pytree))


@functools.cache
def _subclass(kind: Any, wrapper: Callable[..., Any], is_pytree: bool) -> type:
    def call(module: nnx.Module, *arguments: Any, **options: Any) -> Any:
        return wrapper(kind.__call__, module, *arguments, **options)

    wrappers = (*getattr(kind, "_wrappers", ()), wrapper)
    members = {"__call__": call, "__module__": kind.__module__, "_wrappers": wrappers}
    return type(kind)(kind.__name__, (kind,), members, pytree=is_pytree)
