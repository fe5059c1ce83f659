"""Any JAX port as one function of named weights and the inputs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.lines import call_users_code
from bridge._compare.sides.outputs import Pair, paired
from bridge._compare.sides.tree import Tree, is_abstract
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.user_code import failing_as
from minillm_jax._model.calls import for_inference
from minillm_jax._model.decoder import Decoder, differences
from minillm_jax._model.skeleton import named_arrays


@dataclass(frozen=True)
class Port:
    tree: Tree
    """A function that is given no params has no weights here: it holds them itself."""
    function: Callable[..., Any]
    """Of the module or the params, and then the inputs."""
    batch_statistics: bool | None = False
    """The mode for an NNX module's batch norms. None leaves each in its own."""
    origins: Mapping[str, tuple[str, tuple[int, ...]]] | None = None
    """If it is known: for each weight, its tensor's name and its axes in that tensor's order."""

    @classmethod
    def of(cls, port: Any, params: Any = None, precision: str | None = None) -> "Port":
        if isinstance(port, nnx.Module):
            require(params is None, "An NNX module holds its own weights; leave params out.")
            return cls(Tree.of(port), functools.partial(_call_module, precision))
        if isinstance(port, linen.Module) and port.scope is None:
            require(params is not None, "A Linen module needs its variables; give them as params.")
            has_statistics = isinstance(params, Mapping) and "batch_stats" in params
            port = functools.partial(port.apply, mutable=has_statistics and ["batch_stats"])
        hint = "; make an instance of it" if isinstance(port, type) else ""
        require(
            callable(port) and not hint and not hasattr(port, "state_dict"),
            f"The port must be an NNX module or a JAX function, not {type(port).__name__}{hint}. "
            "It comes first, and the PyTorch module second.",
        )
        if params is not None:
            return cls(Tree.of(params), port)
        if jax.tree_util.all_leaves([port]):
            return cls(Tree({}, lambda _: port), _call)
        return cls(Tree.of(port), _call)

    def holding(self, weights: Mapping[str, Any]) -> "Port":
        return replace(self, tree=replace(self.tree, weights={**self.tree.weights, **weights}))

    def apply(self, weights: Mapping[str, Any], inputs: Inputs) -> Any:
        return self.run(weights, inputs)[0]

    def run(self, weights: Mapping[str, Any], inputs: Inputs) -> tuple[Any, dict[str, Any]]:
        """The output, and the variables as the call leaves them."""
        with jax.default_matmul_precision("highest"):  # Or a GPU or TPU would round to fewer bits.
            model = self._without_dropout(self.tree.filled(weights))
            output = call_users_code(self.function, model, *inputs.args, **inputs.kwargs)
        if self.tree.variables:
            arrays = named_arrays(model)
            return output, {name: arrays[name] for name in self.tree.variables}
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Mapping):
            state = Tree.of(output[1]).weights
            owners = {
                name: array
                for key, array in state.items()
                for name, weight in self.tree.weights.items()
                if f".{name}".endswith(f".{key}") and weight.shape == array.shape
            }
            if len(owners) == len(state) > 0:
                return output[0], owners
        return output, {}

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

    def takes(self, inputs: Inputs) -> bool:
        """Whether it can be traced on inputs of these shapes."""
        with contextlib.suppress(InputError), failing_as("The port failed"):
            trace = jax.make_jaxpr(lambda w, xs: self.apply(w, inputs.holding(xs)) is None)
            return bool(trace(self.tree.weights, inputs.arrays))
        return False

    def _without_dropout(self, model: Any) -> Any:
        if not isinstance(model, nnx.Module):
            equinox = sys.modules.get("equinox")
            is_theirs = equinox and isinstance(model, equinox.Module)
            return equinox.nn.inference_mode(model) if equinox and is_theirs else model
        copy = for_inference(model)
        for (_, own), (_, part) in zip(*map(nnx.iter_modules, (model, copy)), strict=True):
            if hasattr(part, "use_running_average"):
                mode = self.batch_statistics
                part.use_running_average = own.use_running_average if mode is None else not mode
        return copy


def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _call_module(precision: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A subclass's own call may take no options.
    if (
        isinstance(module, Decoder)
        and precision
        and (precision != "float32" or not differences(module))
    ):
        return module(*args, **kwargs, precision=precision)
    return module(*args, **kwargs)
