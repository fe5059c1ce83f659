"""What the port's own program shows: epsilons that differ, and gates that the module lacks.

Either may move the outputs by less than their tolerance, until a value is small or large.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator

import numpy as np

from bridge._compare.coverage.gates import COMPARISONS, Gate, thresholds, through
from bridge._compare.report.findings import TOP, Findings, Row
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair
from bridge._compare.sides.torch_side import Original
from bridge._compare.trace.epsilons import differing_epsilons, roots, same
from bridge._compare.trace.program import Program, run
from bridge._compare.trace.torch_trace import trace
from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Values, Watch, ancestors


class PortSide:
    def __init__(self, port: Port, original: Original, inputs: Inputs, pairs: list[Pair]) -> None:
        self._port, self._original, self._inputs, self._pairs = port, original, inputs, pairs
        self._program = Program.of(port, inputs, pairs, outline=True)
        self._outline = self._program.outline()
        self._loose = 1e-4 if original.precision == "float32" else 1e-2

    @functools.cached_property
    def _followed(self) -> tuple[Trace, Values]:
        """Both passes in float32. It is slow, so the outline tells first if there is any need."""
        program = Program.of(self._port, self._inputs, self._pairs, widened=True)
        with self._original.in_float32() as module:
            theirs = trace(module, self._inputs, self._pairs)
        return theirs, program.values(self._port.tree.weights, Watch(spans=True))

    def _twins(self, index: int) -> list[int]:
        theirs, ours = self._followed
        while ours[index].operation in ("reduce_max", "reduce_min"):  # One number has no twin.
            [index] = ours[index].parents
        sketch = ours[index].sketch
        return [] if sketch is None else theirs.twins.of(sketch, self._loose)

    def compare_epsilons(self, report: Findings, values: Values, ends: Collection[int]) -> None:
        """Adds a row that fails for each line whose epsilon is another in the port."""
        wanted = ancestors(values, ends)
        there = [root.epsilon for root in roots(values) if root.result in wanted]
        here = [root.epsilon for root in roots(self._outline)]
        if len(there) != len(here):  # A loop's body is in the outline once.
            there, here = sorted({*there}), sorted({*here})
        if not there or (len(there) == len(here) and all(map(same, there, here))):
            return
        report.differences = [
            *differing_epsilons(*self._followed, report.sides, self._loose).values()
        ]
        for one in report.differences:
            name, note = (
                f"the epsilon of {one.path or TOP}",
                (one.cause or "").removeprefix("the epsilon "),
            )
            report.rows.append(Row("constant", name, math.inf, 0, note=note))
        for first in report.differences[:1]:
            report.first_divergence, report.cause = first.path, first.cause
            report.torch_source, report.jax_source = first.torch_source, first.jax_source
            report.conditions.append("These inputs hide that, but smaller activations would not.")

    def masks_that_hide_nothing(self) -> set[Gate]:
        """Comparisons of each position with each other, which all come out the same."""
        program, found = self._program, set()
        square = (self._inputs.length,) * 2
        masks = [
            index
            for index, value in self._outline.items()
            if value.operation in COMPARISONS and not value.varies and value.shape[-2:] == square
        ]
        needed = ancestors(self._outline, masks)
        known = {number: x for number, x in program.given.items() if number in needed}
        for step in (step for step in program.steps if needed.intersection(step.outputs)):
            with contextlib.suppress(
                KeyError, TypeError, ValueError
            ):  # It needs a weight or a loop.
                [(number, result), *_] = run(step, known)
                wraps_an_index = not all(np.any(known[operand]) for operand in step.inputs)
                if number in masks and not wraps_an_index and np.ptp(np.int8(result)) == 0:
                    found.add(Gate("mask", None, step.source, step.operation))
        return found

    def unreached_gates(self, bounds: Collection[float]) -> dict[Gate, int | None]:
        """Those with none of the module's `bounds`, each with the twin of its operand."""
        if not any(_own_gates(self._outline, bounds)):
            return {}
        ours = self._followed[1]
        found = [through(gate, index, ours[index]) for gate, index in _own_gates(ours, bounds)]
        reached = {passage.gate for passage in found if passage.reached}
        return {
            passage.gate: min(self._twins(passage.operand or 0), default=None)
            for passage in reversed(found)
            if passage.gate not in reached
        }


def _own_gates(values: Values, bounds: Collection[float]) -> Iterator[tuple[Gate, int]]:
    """Not those at zero, which JAX's own functions are full of."""
    for value in values.values():
        operands = [index for index in value.parents if values[index].varies]
        if len(operands) == 1 and values[operands[0]].is_float:
            for gate in thresholds(value, values):
                if gate.bound and not any(same(gate.bound, bound) for bound in bounds):
                    yield gate, operands[0]
