"""Says where a port that fails goes wrong, or why that cannot be told."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bridge._compare.reference import Reference
from bridge._compare.report.figures import differing_places
from bridge._compare.report.findings import Findings
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, distance, pick
from bridge._compare.sides.padding import mask_of_the_outputs
from bridge._compare.sides.torch_side import NARROW, Original
from bridge._compare.sides.tree import is_float
from bridge._compare.trace.locate import Follower
from bridge._compare.trace.pieces import Pieces
from bridge._compare.trace.program import Program
from bridge._compare.trace.torch_trace import trace
from bridge._compare.trace.values import Watch

ROUNDED = 2.0**-8
"""How far constants that were rounded to 16 bits move a value."""


def note_the_spread(
    report: Findings, inputs: Inputs, found: np.ndarray, expected: np.ndarray, tolerance: float
) -> None:
    """In which rows, and at which positions, an output differs."""
    if found.shape != expected.shape or found.ndim < 2 or not is_float(expected):
        return
    by_position = found.ndim == 3 and any(x.shape[:2] == found.shape[:2] for x in inputs.arrays)
    if not by_position:
        found, expected = (x.reshape(len(x), 1, -1) for x in (found, expected))
    places = differing_places(found, expected, tolerance)
    rows, positions = places.any(1), places.any(0)
    report.differing_rows = [] if rows.all() else np.flatnonzero(rows).tolist()
    report.differing_positions = [] if positions.all() else np.flatnonzero(positions).tolist()


def find_the_place(
    report: Findings, port: Port, original: Original, inputs: Inputs, failed: list[Pair]
) -> None:
    with telling_why_not(report):
        inputs = _without_padding_if_it_fails_so(report, port, original, inputs, failed)
        if original.precision == "float32":
            _follow(report, Program.of(port, inputs, failed), port, original, inputs, 0)
        else:
            InFloat32(port, original, inputs, failed).follow(report)


@contextlib.contextmanager
def telling_why_not(report: Findings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The verdict stands, whatever keeps JAX from tracing the port.
        report.notes.append(
            "The place could not be found, since JAX cannot trace the port "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0]})."
        )


def pieces_for(report: Findings, inputs: Inputs, program: Program) -> Watch:
    shape = next((array.shape for array in inputs.ids + inputs.arrays if array.ndim > 1), None)
    row, position = ((*x, 0)[0] for x in (report.differing_rows, report.differing_positions))
    return Watch(pieces=Pieces.around(row, position, shape, program)) if shape else Watch()


def _follow(
    report: Findings, program: Program, port: Port, original: Original, inputs: Inputs, loose: float
) -> None:
    theirs = trace(original, inputs, [*program.outputs], pieces_for(report, inputs, program))
    Follower(theirs, program, port.tree.weights, loose).locate(report)


class InFloat32:
    """Both sides of a check in 16 bits, widened. There, rounding is as large as many a fault."""

    def __init__(self, port: Port, original: Original, inputs: Inputs, pairs: list[Pair]) -> None:
        self._original, self._inputs = original, inputs.map(_widened)
        try:
            self._port = port.holding(jax.tree.map(_widened, port.tree.weights))
            self._program = Program.of(self._port, self._inputs, pairs, widened=True)
        except (TypeError, ValueError):  # It insists on its dtypes.
            self._port, self._program = port, Program.of(port, inputs, pairs, widened=True)
        stored = {*map(id, original.state.values())}
        own = (x for x in original.module.buffers() if x.dtype in NARROW and id(x) not in stored)
        self.has_rounded_tables = any(bool(table.frac().nan_to_num().any()) for table in own)
        """Such as RoPE's frequencies after `module.bfloat16()`. The port has the exact ones."""

    def errors(self) -> dict[Pair, float]:
        """Of the outputs that have the module's shape."""
        ends = self._program.outputs
        ours = self._program.values(
            self._port.tree.weights, Watch(sketches=False, keep=ends.values())
        )
        with self._original.in_float32() as module:
            theirs = Reference(module, self._inputs, module(self._inputs), [*ends], None)
        return {
            pair: distance(found, expected)
            for pair, expected in theirs.expected.items()
            if (found := theirs.counted(pair, ours[ends[pair]].array)).shape == expected.shape
        }

    def follow(self, report: Findings) -> None:
        if (errors := [*self.errors().values()]) and np.max(errors) < ROUNDED:
            report.notes.append(
                f"In float32 the two agree within {max(errors):.0e}, so they differ in where they "
                "round to 16 bits. That cannot be located; compare their casts."
            )
            return
        loose = ROUNDED if self._program.is_narrow or self.has_rounded_tables else 0
        with self._original.in_float32() as module:
            _follow(report, self._program, self._port, module, self._inputs, loose)
        report.notes.append("The place was found with both sides computing in float32.")


def _widened(array: Any) -> Any:
    return array.astype(np.float32) if is_float(array) else array


def _without_padding_if_it_fails_so(
    report: Findings, port: Port, original: Original, inputs: Inputs, failed: list[Pair]
) -> Inputs:
    """Values that differ only on padding would take the blame."""
    if (mask := mask_of_the_outputs(original, inputs)) is None:
        return inputs
    unpadded = mask.unpadded(inputs)
    ours, theirs = port(unpadded), original(unpadded)
    apart = [distance(pick(ours, pair.jax), pick(theirs, pair.torch)) for pair in failed]
    if np.max(apart) <= min(row.tolerance for row in report.rows if not row.ok):
        report.conditions.append("Without padding, they agree.")
        return inputs
    return unpadded
