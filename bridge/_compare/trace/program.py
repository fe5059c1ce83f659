"""A port as one flat list of JAX's primitives, with its loops unrolled and its calls inlined."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.lines import Frame, source_line
from bridge._compare.sides.outputs import Pair, pick
from bridge._compare.sides.rounding import FLOAT32_EPS, MASKED
from bridge._compare.sides.tree import is_float
from bridge._compare.trace.one_device import CALLS, PLACING, as_a_vmap, bind, body_of
from bridge._compare.trace.values import Value, Values, Watch

OF_CONSTANTS = {"neg": np.negative, "sqrt": np.sqrt, "mul": np.multiply, "div": np.divide}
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
    numbers: dict[int, float] = field(default_factory=dict)
    """The constants that are one number, perhaps repeated."""
    widened: bool = False
    """Whether it computes in float32 wherever the port computes in fewer bits."""
    is_narrow: bool = False
    """Whether the port computes anything from the inputs in fewer bits."""
    _makers: dict[int, Step] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        port: Port,
        inputs: Inputs,
        pairs: list[Pair],
        *,
        widened: bool = False,
        outline: bool = False,
    ) -> "Program":
        """An `outline` has each loop's body once. It is quick to make, and can only be read."""

        def wanted(weights: list[Any], arrays: list[Any]) -> list[Any]:
            named = dict(zip(port.tree.weights, weights, strict=True))
            output = port.apply(named, inputs.holding(arrays))
            return [pick(output, pair.jax) for pair in pairs]

        weights, arrays = list(port.tree.weights.values()), list(map(jnp.asarray, inputs.arrays))
        # Without jit, scans become loops, and no cached trace brings its old lines.
        with jax.disable_jit(not outline):
            closed = jax.make_jaxpr(wanted)(weights, arrays)
        program = cls(widened=widened)
        numbers = [program._new(variable.aval) for variable in closed.jaxpr.invars]
        program.weights = dict(zip(port.tree.weights, numbers, strict=False))
        program.given = dict(zip(numbers[len(weights) :], map(program._plain, arrays), strict=True))
        program.varying = set(program.given)
        results = program._inline(closed, numbers, None, ("scan",) * outline)
        program.outputs = dict(zip(pairs, results, strict=True))
        needed, steps = set(program.outputs.values()), []
        for step in reversed(program.steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        program.steps = steps[::-1]
        return program

    def is_telling(self, step: Step, number: int) -> bool:
        """Whether a twin of this result proves anything."""
        is_new = number in self.varying and step.operation not in REARRANGING
        return is_new and jnp.issubdtype(self.shapes[number].dtype, jnp.inexact)

    def outline(self) -> Values:
        """Its values without their contents."""
        start = sorted([*self.given, *self.weights.values()])
        values = {
            n: self._value("input" if n in self.varying else "constant", n, ()) for n in start
        }
        for step in self.steps:
            for number in step.outputs:
                values[number] = self._value(step.operation, number, step.inputs, step.source)
        return values

    def values(
        self,
        weights: Mapping[str, Any],
        watch: Watch,
        seen: Callable[[int, Value, Any], Any] = lambda number, value, array: array,
    ) -> Values:
        """Runs it, keeping each array only while it is needed. `seen` may replace a result."""
        values, random = self.outline(), np.random.default_rng(watch.seed)
        arrays, waiting = dict(self.given), {n: weights[name] for name, n in self.weights.items()}

        def note(number: int, telling: bool) -> None:
            if not jax.dtypes.issubdtype(self.shapes[number].dtype, jax.dtypes.extended):
                watch.note(number, values[number], lambda: np.asarray(arrays[number]), telling)
                arrays[number] = seen(number, values[number], arrays[number])

        for number in self.given.keys() & self.varying:
            note(number, values[number].is_float)
        last_use = {number: step for step in self.steps for number in step.inputs}
        for step in self.steps:
            arrays |= {n: self._plain(waiting.pop(n)) for n in step.inputs if n in waiting}
            for number in (n for n in step.inputs if n in watch.keep and not values[n].parents):
                note(number, telling=False)
            for number, array in run(step, arrays):
                if watch.seed is not None and step.operation not in REARRANGING:
                    arrays[number] = _shaken(array, random)
                note(number, self.is_telling(step, number))
            for number in step.inputs + step.outputs:
                if last_use.get(number, step) is step:
                    arrays.pop(number, None)
        return values

    def _value(
        self, operation: str, number: int, parents: tuple[int, ...], source: str | None = None
    ) -> Value:
        shape = self.shapes[number]
        value = Value(operation, shape.shape, parents, number in self.varying, source)
        constants = tuple(self.numbers[one] for one in parents if one in self.numbers)
        inexact = jnp.issubdtype(shape.dtype, jnp.inexact)
        return dataclasses.replace(value, constants=constants, is_float=bool(inexact))

    def _plain(self, array: Any) -> Any:
        """On one device, and widened if the program is."""
        if isinstance(array, jax.Array) and isinstance(array.sharding, jax.NamedSharding):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
            with jax.set_mesh(None):
                array = jax.device_put(array, jax.devices()[0]) if is_key else np.asarray(array)
        is_narrow = _is_narrow(getattr(array, "dtype", None))
        return np.asarray(array).astype(np.float32) if self.widened and is_narrow else array

    def _new(self, shape: Any) -> int:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def _constant(self, shape: Any, value: Any) -> int:
        self.given[number := self._new(shape)] = self._plain(value)
        if math.prod(shape.shape) == 1 and is_float(shape):
            self.numbers[number] = float(np.asarray(value).item())
        return number

    def _inline(
        self, body: Any, inputs: Sequence[int], caller: str | None, opened: tuple[str, ...]
    ) -> list[int]:
        jaxpr = getattr(body, "jaxpr", body)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
            numbers[variable] = self._constant(variable.aval, value)

        def number(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.aval, atom.val) if is_literal else numbers[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(number, equation.invars)], caller, opened)
            numbers.update(zip(equation.outvars, results, strict=True))
        return [*map(number, jaxpr.outvars)]

    def _equation(
        self, equation: Any, inputs: list[int], caller: str | None, opened: tuple[str, ...]
    ) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        shapes = [variable.aval for variable in equation.outvars]
        source = source_line(_frames(equation)) or caller
        if name in PLACING:
            return inputs
        if name in CALLS + opened or (name == "shard_map" and opened):
            return self._inline(body_of(equation), inputs, source, opened)
        if name == "shard_map":
            return self._inline(as_a_vmap(equation), inputs, source, opened)
        if name == "cond":
            branches = [self._inline(one, inputs[1:], source, opened) for one in params["branches"]]
            return [
                self._add("select", {}, _select, (inputs[0], *options), [shape], source)[0]
                for shape, *options in zip(shapes, *branches, strict=True)
            ]
        if name == "slice" and (layer := self._stacked_layer(inputs[0], params)) is not None:
            reshape = functools.partial(_reshape, shapes[0].shape)
            return self._add("reshape", {}, reshape, (layer,), shapes, source)
        if self.widened:
            params = {key: np.dtype("float32") if _is_narrow(x) else x for key, x in params.items()}
        function = functools.partial(bind, equation.primitive, params)
        return self._add(name, params, function, inputs, shapes, source)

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
            self.is_narrow |= any(_is_narrow(shape.dtype) for shape in shapes)
        elif name in (*REARRANGING, "convert_element_type", *OF_CONSTANTS) and is_float(shapes[0]):
            self._fold(step)
        return step.outputs

    def _fold(self, step: Step) -> None:
        """Notes the result if it is one number."""
        operands = []
        for number in step.inputs:
            is_scalar = number in self.given and not self.shapes[number].shape
            if not (is_scalar or number in self.numbers):
                return
            operands.append(self.numbers[number] if number in self.numbers else self.given[number])
        with np.errstate(all="ignore"):
            function: Any = OF_CONSTANTS.get(step.operation, np.real)
            self.numbers[step.outputs[0]] = float(function(*map(np.real, operands)))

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
    with jax.set_mesh(None):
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


def _is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.name in ("bfloat16", "float16")


def _shaken(array: Any, random: np.random.Generator) -> Any:
    """As `Rounding` does to PyTorch's results."""
    if not is_float(array):
        return array
    wide, eps = np.asarray(array, np.float32), max(float(jnp.finfo(array.dtype).eps), FLOAT32_EPS)
    is_exact = ~np.isfinite(wide) | (wide <= MASKED) | (wide == np.round(wide))
    noise = np.where(is_exact, 0, random.uniform(-eps, eps, wide.shape))
    return (wide * (1 + noise)).astype(array.dtype)


def _select(index: Any, *options: Any) -> list[Any]:
    return [options[int(index)]]


def _reshape(shape: tuple[int, ...], array: Any) -> list[Any]:
    return [jnp.reshape(array, shape)]


def _frames(equation: Any) -> Iterator[Frame]:
    traceback = equation.source_info.traceback
    for frame in traceback.frames if traceback else ():
        yield Frame(frame.file_name, frame.line_num, frame.function_name.rpartition(".")[2])
