"""Builds a model's first weights already sharded, so that it may be larger than one device.

The factory is traced, as under `jax.jit`. Its program then runs one operation at a time, each with
its output sharded. As one program it would take ten times as long to compile, since XLA would
compile every layer's random draws anew, and it would hold all their temporaries at once.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.sharding import NamedSharding

from minillm_jax._model.skeleton import Arrays, Skeleton, named_arrays, require_module
from minillm_jax._ops.sharding import parameter_sharding

LARGE = 2**20
"""Elements. A variable with fewer, such as a counter or a mask, is made whole at once."""


@dataclass(frozen=True, eq=False)
class InitProgram:
    equations: list[core.JaxprEqn]
    constants: dict[Any, Any]
    """The arrays that the factory closed over or loaded."""
    outputs: dict[str, Any]
    """The variable of the program that each of the module's arrays is."""

    def run(self, shardings: Mapping[str, NamedSharding | None]) -> Arrays:
        """Only the arrays named, each in a buffer of its own."""
        wanted = {name: self.outputs[name] for name in shardings}
        layouts = {x: shardings[name] for name, x in wanted.items() if isinstance(x, core.Var)}
        mesh: Any = next((x.mesh for x in shardings.values() if x), None)
        values, equations = dict(self.constants), self._needed_for(wanted.values())
        last_use = {x: at for at, one in enumerate(equations) for x in _variables(one.invars)}

        def layout_of(x: Any) -> NamedSharding | None:
            if x in layouts or mesh is None or math.prod(getattr(x.aval, "shape", ())) < LARGE:
                return layouts.get(x)
            return parameter_sharding(mesh, None, x.aval.shape)

        def read(x: Any) -> Any:
            value = x.val if isinstance(x, core.Literal) else values[x]
            is_a_constant = isinstance(x, core.Var) and x in self.constants
            is_placed = is_a_constant and getattr(value, "committed", False)
            return np.asarray(value) if is_placed else value  # It may be on other devices.

        for at, one in enumerate(equations):
            placed = tuple(map(layout_of, one.outvars))
            operation = _operation(one.primitive, tuple(one.params.items()), placed)
            results = jax.block_until_ready(operation(*map(read, one.invars)))
            values.update(zip(one.outvars, results, strict=True))
            for x in {*_variables(one.invars)} - layouts.keys():
                if last_use[x] == at:
                    del values[x]
        arrays, unclaimed = {}, layouts.keys() - self.constants.keys()
        for name, x in wanted.items():
            is_ready = isinstance(x, core.Var) and x in unclaimed and layouts[x] == shardings[name]
            arrays[name] = read(x) if is_ready else _copier(shardings[name])(read(x))
            unclaimed -= {x} if is_ready else set()
        return arrays

    def is_drawn_afresh(self, name: str) -> bool:
        """Whether no matrix from outside, such as a trained one, goes into this array."""
        inputs = [x for one in self._needed_for([self.outputs[name]]) for x in one.invars]
        outside = (
            x
            for x in (*inputs, self.outputs[name])
            if isinstance(x, core.Literal) or x in self.constants
        )
        return all(getattr(x.aval, "ndim", 0) < 2 for x in outside)

    def _needed_for(self, outputs: Iterable[Any]) -> list[core.JaxprEqn]:
        needed, found = set(_variables(outputs)), []
        for equation in reversed(self.equations):
            if needed.intersection(equation.outvars):
                needed.update(_variables(equation.invars))
                found.append(equation)
        return found[::-1]


def trace_factory(build: Callable[[], nnx.Module]) -> tuple[Any, InitProgram]:
    """The module with abstract weights, and the program that makes them."""
    skeletons, given = [], {}

    def traced() -> Arrays:
        require_module(module := build())
        for _, part in nnx.iter_modules(module):  # Flax takes a bare traced array for a constant.
            for name in [name for name, x in vars(part).items() if isinstance(x, jax.core.Tracer)]:
                setattr(part, name, nnx.data(vars(part)[name]))
        skeletons.append(Skeleton.of(module))
        arrays = named_arrays(module)
        given.update({name: x for name, x in arrays.items() if not isinstance(x, jax.core.Tracer)})
        return {name: x for name, x in arrays.items() if name not in given}

    program, shapes = jax.make_jaxpr(traced, return_shape=True)()
    constants = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    outputs = dict(zip(sorted(shapes), program.jaxpr.outvars, strict=True))
    init, [skeleton] = InitProgram(program.jaxpr.eqns, constants, outputs), skeletons
    small = [name for name in skeleton.variables if name in shapes and shapes[name].size < LARGE]
    return skeleton.fill(given | shapes | init.run(dict.fromkeys(small))), init


@functools.lru_cache(256)
def _operation(primitive: Any, params: tuple[Any, ...], layouts: tuple[Any, ...]) -> Any:
    """Every layer has the same few, so each is compiled once."""

    def apply(*inputs: Any) -> tuple[Any, ...]:
        result = primitive.bind(*inputs, **primitive.get_bind_params(dict(params)))
        return tuple(result) if primitive.multiple_results else (result,)

    return jax.jit(apply, out_shardings=layouts) if any(layouts) else apply


@functools.lru_cache(256)
def _copier(sharding: NamedSharding | None) -> Any:
    return jax.jit(jnp.copy, out_shardings=sharding)


def _variables(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if isinstance(x, core.Var)]
