"""Follows a port's values past each small difference, to list them all.

Where a value is nearly the reference's, the reference's takes its place, and the values after it
have twins again.
"""

import itertools
import linecache
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge._compare.report.findings import Difference, Findings, Place
from bridge._compare.report.tolerance import relative_l2
from bridge._compare.trace.causes import Scene, cause_of
from bridge._compare.trace.epsilons import differing_epsilons
from bridge._compare.trace.parting import Parting, Side
from bridge._compare.trace.program import Program
from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Value, Watch, ancestors

AFTER = 2
"""Operations shown past the culprit."""
BEFORE = 4
STUDIED = 16
"""Values after the culprit in which a cause and a near twin are sought."""
SMALL = 0.1
TOO_FEW = 8
"""So few numbers may equal a piece of a larger value by chance."""
FAINT = 10
"""An error of fewer tolerances than this is lost in the noise of many values on its way."""
MOST_REPLACEMENTS = 8
OPAQUE = ("while", "scan", "pallas_call", "pure_callback", "io_callback", "ffi_call")
CACHING = ("scatter", "dynamic_update_slice")


@dataclass(frozen=True)
class _Replacement:
    """The reference's values from one line, for whichever of the port's are nearly those."""

    operation: str
    arrays: dict[int, np.ndarray]


class Follower:
    def __init__(
        self, trace: Trace, program: Program, weights: Mapping[str, Any], loose: float = 0
    ) -> None:
        self._trace, self._program, self._weights, self._loose = trace, program, weights, loose
        self._replacements: list[_Replacement] = []
        self._replaced: dict[int, np.ndarray] = {}

    def locate(self, report: Findings) -> None:
        """Writes into the report where the program's outputs went wrong."""
        failed = [row for row in report.rows if not row.ok]
        self._is_faint = bool(failed) and all(row.error < FAINT * row.tolerance for row in failed)
        if (parting := self._parting()) is None:
            return
        culprit = parting.ours.values.get(-1 if parting.here is None else parting.here)
        if culprit and culprit.operation in OPAQUE:
            report.jax_source = culprit.source
            report.notes.append(
                f"The place could not be found: it is inside or after the port's "
                f"{culprit.operation}, whose values cannot be followed."
            )
            return
        _describe(report, parting)
        first, replaced = parting, dict[int, Any]()
        for _ in range(MOST_REPLACEMENTS):
            if parting is None or parting.here is None:
                break
            scene, last = self._scene(parting, report.sides), report.differences[-1:]
            theirs, ours = scene.culprits
            found = Difference(theirs.path, theirs.source, ours.source, cause_of(scene))
            is_part_of_the_last = last and (
                parting.agreed in replaced
                or (last[0].path, last[0].torch_source) == (found.path, found.torch_source)
            )
            if last and parting.is_at_the_end:
                break
            report.differences += [] if is_part_of_the_last else [found]
            if parting.is_at_the_end or not (replaced := self._replace(scene, report.differences)):
                break
            parting = self._parting()
        self._add_epsilons(report, first)
        for one in report.differences[:1]:
            report.cause = report.cause or one.cause
            if self._is_faint and not one.cause:
                report.notes.append(
                    "The difference is so near to rounding that its place is unsure."
                )

    def _add_epsilons(self, report: Findings, first: Parting) -> None:
        """Also those that these inputs hide."""
        loose = max(self._loose, 1e-4)
        for one in differing_epsilons(self._trace, first.ours.values, report.sides, loose).values():
            lines = one.torch_source, one.jax_source
            listed = [x for x in report.differences if (x.torch_source, x.jax_source) == lines]
            for other in listed:
                other.cause = other.cause or one.cause
            report.differences += [] if listed else [one]

    def _parting(self) -> Parting | None:
        twins: dict[int, list[int]] = {}
        waiting = [(one.operation, dict(one.arrays)) for one in self._replacements]

        def seen(number: int, value: Value, array: Any) -> Any:
            if value.sketch is None:
                return array
            near = self._trace.twins
            twins[number] = near.of(value.sketch, self._loose)
            if array.size < TOO_FEW:
                twins[number] = [
                    i for i in twins[number] if math.prod(self._trace.values[i].shape) < TOO_FEW
                ]
            twins[number] += near.among_rows(np.asarray(array), self._loose)
            for operation, arrays in () if twins[number] else waiting:
                for index in arrays if operation == value.operation else ():
                    if (theirs := _aligned(arrays[index], np.asarray(array))) is not None:
                        twins[number], self._replaced[number] = [index], theirs.astype(array.dtype)
                        del arrays[index]
                        return self._replaced[number]
            if not twins[number] and value.operation in CACHING:
                value.sketch = None  # A cache is part empty, so its lack of a twin says nothing.
            return array

        ours = self._program.values(self._weights, Watch(), seen)
        return Parting.of(
            self._trace, ours, [*self._program.outputs.values()], twins, self._is_faint
        )

    def _scene(self, parting: Parting, sides: tuple[str, str]) -> Scene:
        assert parting.here is not None
        theirs = parting.theirs.following(parting.there)[:STUDIED]
        ours = parting.ours.following(parting.here)[:STUDIED]
        operands = (one for index in theirs[:4] for one in self._trace.values[index].parents)
        their_arrays = self._trace.arrays({*theirs, *operands, parting.agreed or 0})
        watch = Watch(sketches=False, keep={*ours, *parting.ours.values[parting.here].parents})
        again = self._program.values(
            self._weights, watch, lambda number, _, array: self._replaced.get(number, array)
        )
        our_arrays = {number: one.array for number, one in again.items() if one.array is not None}
        return Scene(parting, sides, theirs, ours, their_arrays, our_arrays, self._trace.weights)

    def _replace(self, scene: Scene, found: list[Difference]) -> dict[int, np.ndarray]:
        """The values that take the place of the first near twin, in every layer. Empty if none."""
        values, difference = self._trace.values, found[-1]
        for there, here in itertools.product(scene.theirs, scene.ours):
            theirs, ours = scene.their_arrays.get(there), scene.our_arrays.get(here)
            if theirs is None or ours is None or (theirs := _aligned(theirs, ours)) is None:
                continue
            kind = _kind(values[there])
            arrays = self._trace.arrays({i for i, one in values.items() if _kind(one) == kind})
            operation = scene.parting.ours.values[here].operation
            self._replacements.append(_Replacement(operation, arrays))
            difference.error = difference.error or relative_l2(ours, theirs)
            return arrays
        return {}


def _kind(value: Value) -> tuple[Any, ...]:
    return value.source, value.operation, value.constants, value.sketch is None


def _aligned(theirs: np.ndarray, ours: np.ndarray) -> np.ndarray | None:
    """`theirs` in the order of `ours`, if a transposition makes the two nearly equal."""
    if theirs.size != ours.size or ours.dtype.kind == "c":
        return None
    places = np.random.default_rng(0).integers(ours.size, size=512)
    for one, other, order in _turns(theirs.squeeze(), ours.squeeze()):
        expected, found = (x.flat[places].astype(np.float64) for x in (one, other))
        counted = np.abs(expected) < 1e4  # Not masks.
        if np.linalg.norm(found[counted] - expected[counted]) < SMALL * np.linalg.norm(
            expected[counted]
        ):
            return one.reshape(other.shape).transpose(np.argsort(order)).reshape(ours.shape)
    return None


def _turns(theirs: np.ndarray, ours: np.ndarray) -> Iterator[tuple[Any, Any, tuple[int, ...]]]:
    """Both, with either one transposed, and the order of our axes."""
    for order in itertools.islice(itertools.permutations(range(theirs.ndim)), 120):
        yield theirs.transpose(order), ours, tuple(range(ours.ndim))
    for order in itertools.islice(itertools.permutations(range(ours.ndim)), 1, 120):
        yield theirs, ours.transpose(order), order


def _describe(report: Findings, parting: Parting) -> None:
    values, (theirs, ours) = parting.theirs.values, report.sides
    culprit = values[parting.there]
    report.first_divergence, report.torch_source = culprit.path, culprit.source
    report.neighbourhood = _around(theirs, parting.theirs, parting.there)
    if parting.agreed is not None:
        report.last_agreed = _place(theirs, values[parting.agreed], "agrees")
    if parting.here is not None:
        report.jax_source = parting.ours.values[parting.here].source
        report.neighbourhood += _around(ours, parting.ours, parting.here)


def _around(name: str, side: Side, culprit: int) -> list[Place]:
    earlier = side.telling(ancestors(side.values, [culprit]) - {culprit})
    agreed = [index for index in earlier if index in side.twins][-2:]
    between = [index for index in earlier if max(agreed, default=-1) < index][-BEFORE:]
    after = [index for index in side.following(culprit) if index != culprit][:AFTER]
    groups = {"agrees": agreed, "has no twin": between, "parts here": [culprit], "differs": after}
    return [_place(name, side.values[i], state) for state, some in groups.items() for i in some]


def _place(side: str, value: Value, state: str) -> Place:
    file, _, line = (value.source or ":0").rpartition(":")
    linecache.checkcache(file)  # It may have been edited since the last check.
    code = linecache.getline(file, int(line)).strip()
    return Place(side, state, value.operation, value.shape, value.path, value.source, code)
