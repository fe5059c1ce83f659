"""Calls a module inside a JAX transformation, and brings out what the call changed in it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

T = TypeVar("T")


class Split(NamedTuple):
    """A module as a pytree. Parts and variables that it holds twice stay one."""

    structure: nnx.GraphDef
    state: nnx.FlatState

    @classmethod
    def of(cls, module: "Portable") -> "Split":
        return module if isinstance(module, Split) else cls(*nnx.flatten(module, graph=True))

    def module(self) -> Any:
        """A copy with variables of its own, which shares only the arrays."""
        return nnx.unflatten(self.structure, jax.tree.map(lambda array: array, self.state))

    def call(self, function: Callable[[Any], T]) -> tuple[T, nnx.FlatState]:
        """`function` of a copy, and for `write_back` the variables that it set or sowed."""
        copy = self.module()
        result = function(copy)
        before = {path: _identities(value) for path, value in self.state}
        changed = [
            (path, value)
            for path, value in Split.of(copy).state
            if not isinstance(value, nnx.Param) and before.get(path) != _identities(value)
        ]
        return result, nnx.FlatState(changed, sort=False)


def write_back(module: nnx.Module, changed: nnx.FlatState) -> None:
    if changed:
        nnx.update(module, nnx.from_flat_state(changed))


Portable = nnx.Module | Split


def portable(module: nnx.Module) -> Portable:
    """For an argument of `jit`. Splitting is slow, and one with only parameters can do without."""

    def is_parameter(node: object) -> bool:
        return type(node) is nnx.Param

    with contextlib.suppress(RecursionError):  # A part may refer back to its owner.
        if all(map(is_parameter, jax.tree.leaves(module, is_leaf=is_parameter))):
            return module
    return Split.of(module)


def for_inference(module: Portable) -> Any:
    """A copy with Flax's own dropout off, and its batch norms on their running statistics."""
    copy = Split.of(module).module()
    copy.eval()
    return copy


def _identities(value: Any) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(value)]
