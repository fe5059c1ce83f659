"""Any JAX port as one function of named weights and the inputs."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from bridge._compare.sides.inputs import Inputs, is_float
from bridge._compare.sides.lines import call_users_code
from bridge._compare.sides.outputs import Pair, paired
from minillm_jax._base.errors import require
from minillm_jax._base.user_code import failing_as
from minillm_jax._model.calls import for_inference
from minillm_jax._model.decoder import Decoder, differences
from minillm_jax._model.skeleton import Skeleton, named_arrays, path_name


@dataclass(frozen=True)
class Tree:
    """An NNX module or a pytree, as its float arrays by name."""

    weights: dict[str, Any]
    filled: Callable[[Mapping[str, Any]], Any]
    """A new module or pytree, with these weights in place of its own."""

    @classmethod
    def of(cls, holder: Any) -> "Tree":
        if isinstance(holder, nnx.Module):
            leaves, rebuild = named_arrays(holder), Skeleton.of(holder).fill
        else:
            with_paths, structure = jax.tree.flatten_with_path(holder)
            leaves = {path_name(path) or "params": leaf for path, leaf in with_paths}
            require(len(leaves) == len(with_paths), "Two of the params have one name; rename one.")

            def rebuild(arrays: Mapping[str, Any]) -> Any:
                return jax.tree.unflatten(structure, arrays.values())

        weights = {name: leaf for name, leaf in leaves.items() if is_float(leaf)}
        rest = {name: None if name in weights else leaf for name, leaf in leaves.items()}
        return cls(weights, lambda arrays: rebuild({**rest, **weights, **arrays}))


@dataclass(frozen=True)
class Port:
    tree: Tree
    """A function that is given no params has no weights here: it holds them itself."""
    bound: Callable[[Any], Callable[..., Any]]
    """From a filled tree to the function of the inputs."""

    @classmethod
    def of(cls, port: Any, params: Any = None, precision: str | None = None) -> "Port":
        if isinstance(port, nnx.Module):
            require(params is None, "An NNX module holds its own weights; leave params out.")
            return cls(Tree.of(port), lambda module: _for_a_check(module, precision))
        if isinstance(port, linen.Module) and port.scope is None:
            require(params is not None, "A Linen module needs its variables; give them as params.")
            port = port.apply
        hint = "; make an instance of it" if isinstance(port, type) else ""
        require(
            callable(port) and not hint and not hasattr(port, "state_dict"),
            f"The port must be an NNX module or a JAX function, not {type(port).__name__}{hint}. "
            "It comes first, and the PyTorch module second.",
        )
        if params is not None:
            return cls(Tree.of(params), lambda tree: jax.tree_util.Partial(port, tree))
        if jax.tree_util.all_leaves([port]):
            return cls(Tree.of(()), lambda _: port)
        equinox = sys.modules.get("equinox")  # A callable pytree is mostly one of its modules.
        return cls(Tree.of(port), equinox.nn.inference_mode if equinox else lambda model: model)

    def holding(self, weights: Mapping[str, Any]) -> "Port":
        return replace(self, tree=replace(self.tree, weights={**self.tree.weights, **weights}))

    def apply(self, weights: Mapping[str, Any], inputs: Inputs) -> Any:
        with jax.default_matmul_precision("highest"):  # Or a GPU or TPU would round to fewer bits.
            function = self.bound(self.tree.filled(weights))
            return call_users_code(function, *inputs.args, **inputs.kwargs)

    def __call__(self, inputs: Inputs) -> Any:
        for name, weight in self.tree.weights.items():
            require(not is_abstract(weight), f"The port's {name} has a shape but no values.")
        with failing_as(f"The JAX port failed on {inputs}"):
            return self.apply(self.tree.weights, inputs.map(jnp.asarray))

    def pairs(self, inputs: Inputs, their_output: Any) -> list[Pair]:
        """Without running it, so its weights may be abstract."""
        found: list[Pair] = []

        def pair(weights: Mapping[str, Any], arrays: list[Any]) -> None:
            found.extend(paired(self.apply(weights, inputs.holding(arrays)), their_output)[0])

        with failing_as(f"The JAX port failed on {inputs}"):
            jax.eval_shape(pair, self.tree.weights, inputs.arrays)
        return found


def is_abstract(weight: Any) -> bool:
    return not isinstance(weight, jax.Array | np.ndarray | np.generic)


def _for_a_check(module: nnx.Module, precision: Any) -> Callable[..., Any]:
    copy = for_inference(module)
    # A subclass's own call may take no options.
    if (
        isinstance(copy, Decoder)
        and precision
        and (precision != "float32" or not differences(copy))
    ):
        return lambda *args, **kwargs: copy(*args, **kwargs, precision=precision)
    return copy
