"""A port as one flat list of JAX's primitives, with its loops unrolled and its calls inlined."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from bridge._compare.sides.inputs import Inputs, is_float
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.lines import Frame, source_line
from bridge._compare.sides.outputs import Pair, pick, real
from bridge._compare.sides.values import Sketch, Value, Values, sketch_of

CALLS = (
    "jit",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
REARRANGING = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "copy", "stop_gradient")


@dataclass(frozen=True)
class Step:
    operation: str
    params: Mapping[str, Any]
    run: Callable[..., Sequence[Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    source: str | None


@dataclass
class Program:
    """Every array goes by a number."""

    steps: list[Step] = field(default_factory=list)
    shapes: list[Any] = field(default_factory=list)
    """Each array's shape and dtype."""
    given: dict[int, Any] = field(default_factory=dict)
    """The inputs and the constants."""
    weights: dict[str, int] = field(default_factory=dict)
    outputs: dict[Pair, int] = field(default_factory=dict)
    varying: set[int] = field(default_factory=set)
    """What is computed from the inputs."""
    _makers: dict[int, Step] = field(default_factory=dict)

    @classmethod
    def of(cls, port: Port, inputs: Inputs, pairs: list[Pair]) -> "Program":
        def wanted(weights: list[Any], arrays: list[Any]) -> list[Any]:
            named = dict(zip(port.tree.weights, weights, strict=True))
            output = port.apply(named, inputs.holding(arrays))
            return [pick(output, pair.jax) for pair in pairs]

        weights, arrays = list(port.tree.weights.values()), list(map(jnp.asarray, inputs.arrays))
        with jax.disable_jit():  # Scans become loops, and no cached trace brings its old lines.
            closed = jax.make_jaxpr(wanted)(weights, arrays)
        program = cls()
        numbers = [program._new(variable.aval) for variable in closed.jaxpr.invars]
        program.weights = dict(zip(port.tree.weights, numbers, strict=False))
        program.given = dict(zip(numbers[len(weights) :], arrays, strict=True))
        program.varying = set(program.given)
        program.outputs = dict(zip(pairs, program._inline(closed, numbers, None), strict=True))
        needed, steps = set(program.outputs.values()), []
        for step in reversed(program.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        program.steps = steps[::-1]
        return program

    @property
    def is_narrow(self) -> bool:
        """Whether it computes anything from the inputs in floats of fewer than 32 bits."""
        shapes = (self.shapes[number] for number in self.varying)
        return any(is_float(shape) and shape.dtype.itemsize < 4 for shape in shapes)

    def sketch(self, step: Step, number: int, array: Any) -> Sketch | None:
        telling = number in self.varying and step.operation not in REARRANGING
        if not (telling and jnp.issubdtype(array.dtype, jnp.inexact)):
            return None
        return sketch_of(real(np.asarray(array)))

    def values(self, weights: Mapping[str, Any]) -> Values:
        """Runs it, keeping each array only while it is needed."""
        arrays = self.given | {number: weights[name] for name, number in self.weights.items()}
        values = {
            number: Value("input", array.shape, (), True, self._input_sketch(array))
            for number, array in self.given.items()
            if number in self.varying
        }
        last_use = {number: step for step in self.steps for number in step.inputs}
        for step in self.steps:
            for number, array in run(step, arrays):
                values[number] = Value(
                    step.operation,
                    array.shape,
                    step.inputs,
                    number in self.varying,
                    self.sketch(step, number, array),
                    step.source,
                )
            for number in step.inputs + step.outputs:
                if last_use.get(number, step) is step:
                    arrays.pop(number, None)
        return values

    def _input_sketch(self, array: Any) -> Sketch | None:
        inexact = jnp.issubdtype(array.dtype, jnp.inexact)
        return sketch_of(real(np.asarray(array))) if inexact else None

    def _new(self, shape: Any) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _constant(self, shape: Any, value: Any) -> int:
        self.given[number := self._new(shape)] = value
        return number

    def _inline(self, body: Any, inputs: Sequence[int], caller: str | None) -> list[int]:
        jaxpr = getattr(body, "jaxpr", body)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            numbers[variable] = self._constant(variable.aval, value)

        def number(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.aval, atom.val) if is_literal else numbers[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(number, equation.invars)], caller)
            numbers.update(zip(equation.outvars, results, strict=True))
        return [*map(number, jaxpr.outvars)]

    def _equation(self, equation: Any, inputs: list[int], caller: str | None) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        shapes = [variable.aval for variable in equation.outvars]
        source = source_line(_frames(equation)) or caller
        if name in CALLS:
            return self._inline(params.get("call_jaxpr") or params["jaxpr"], inputs, source)
        if name == "cond":
            branches = [self._inline(one, inputs[1:], source) for one in params["branches"]]
            return [
                self._add("select", {}, _select, (inputs[0], *options), [shape], source)[0]
                for shape, *options in zip(shapes, *branches, strict=True)
            ]
        if name == "slice" and (layer := self._stacked_layer(inputs[0], params)) is not None:
            reshape = functools.partial(_reshape, shapes[0].shape)
            return self._add("reshape", {}, reshape, (layer,), shapes, source)
        return self._add(name, params, functools.partial(_bind, equation), inputs, shapes, source)

    def _add(
        self,
        name: str,
        params: Mapping[str, Any],
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[int],
        shapes: list[Any],
        source: str | None,
    ) -> tuple[int, ...]:
        step = Step(name, params, function, tuple(inputs), tuple(map(self._new, shapes)), source)
        self.steps.append(step)
        self._makers.update(dict.fromkeys(step.outputs, step))
        if self.varying.intersection(inputs):
            self.varying.update(step.outputs)
        return step.outputs

    def _stacked_layer(self, number: int, params: Mapping[str, Any]) -> int | None:
        """The array that this slice takes back out of a stack, which then needs no other layer."""
        maker, shape = self._makers.get(number), self.shapes[number].shape
        if not maker or maker.operation not in ("stack", "concatenate"):
            return None
        axis = maker.params.get("axis", maker.params.get("dimension"))
        layer = unit_slice(shape, params)
        is_one_each = len(maker.inputs) == shape[axis]
        return maker.inputs[layer[1]] if layer and layer[0] == axis and is_one_each else None


def run(step: Step, arrays: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    """Adds the step's results to `arrays`, and gives them."""
    results = dict(zip(step.outputs, step.run(*(arrays[n] for n in step.inputs)), strict=True))
    arrays.update(results)
    return iter(results.items())


def unit_slice(shape: tuple[int, ...], params: Mapping[str, Any]) -> tuple[int, int] | None:
    """The axis and the index, if the slice takes one index of one axis and all of the others."""
    spans = list(zip(params["start_indices"], params["limit_indices"], strict=True))
    cut = [axis for axis, span in enumerate(spans) if span != (0, shape[axis])]
    strided = any(stride != 1 for stride in params["strides"] or ())
    if len(cut) != 1 or strided or spans[cut[0]][1] - spans[cut[0]][0] != 1:
        return None
    return cut[0], spans[cut[0]][0]


def _bind(equation: Any, *arrays: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _select(index: Any, *options: Any) -> list[Any]:
    return [options[int(index)]]


def _reshape(shape: tuple[int, ...], array: Any) -> list[Any]:
    return [jnp.reshape(array, shape)]


def _frames(equation: Any) -> Iterator[Frame]:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        yield Frame(frame.file_name, frame.line_num, frame.function_name.rpartition(".")[2])
