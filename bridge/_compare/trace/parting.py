"""Finds where two recorded passes first differ."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Value, Values, ancestors, descendants

NEAR, NEAR_AND_FAINT = 2e-2, 1e-3


@dataclass(frozen=True)
class Side:
    values: Values
    twins: set[int]
    """Those of its values that the other side has too."""
    ends: list[int]
    """The outputs that fail."""

    def culprit(self, preferred: Collection[int] = ()) -> int | None:
        """The first value with no twin, and none among what is computed from it.

        A fused operation skips values, so lacking a twin proves nothing by itself.
        """
        wanted = ancestors(self.values, self.ends)
        vouched_for = ancestors(self.values, self.twins & wanted)
        suspects = self.telling(wanted - vouched_for)
        if not suspects:
            return max(wanted, default=None)  # Every value agrees, so the last step is at fault.
        return next((index for index in suspects if index in preferred), suspects[0])

    def following(self, index: int) -> list[int]:
        """That value, and what leads from it to the outputs."""
        return self.telling(descendants(self.values, [index]) & ancestors(self.values, self.ends))

    def telling(self, indices: Collection[int]) -> list[int]:
        return [i for i, value in self.values.items() if i in indices and value.sketch is not None]


@dataclass(frozen=True)
class Parting:
    theirs: Side
    ours: Side
    there: int
    here: int | None
    agreed: int | None
    """The reference's last value before `there` that has a twin."""

    @classmethod
    def of(
        cls,
        trace: Trace,
        ours: Values,
        our_ends: list[int],
        twins: Mapping[int, list[int]],
        is_faint: bool,
    ) -> "Parting | None":
        """`twins` has the reference's values for each of ours.

        A difference that `is_faint` at the outputs may leave twins on the whole way there, so then
        any value that is nearly right counts as wrong.
        """
        our_twins = {index for index, found in twins.items() if found}
        their_twins = {index for found in twins.values() for index in found}
        near = [
            (index, other)
            for index, value in ours.items()
            if value.sketch is not None and index not in our_twins
            for other in trace.twins.of(value.sketch, NEAR_AND_FAINT if is_faint else NEAR)
            if other not in their_twins
            and math.prod(value.shape) == math.prod(trace.values[other].shape)
        ]
        our_side = _side(ours, our_twins, our_ends, {index for index, _ in near}, is_faint)
        theirs = _side(
            trace.values, their_twins, [*trace.outputs.values()], {i for _, i in near}, is_faint
        )
        if (there := theirs.culprit()) is None:
            return None
        agreed = max(ancestors(trace.values, [there]) & theirs.twins, default=None)
        its_twins = [index for index, found in twins.items() if agreed in found]
        return cls(theirs, our_side, there, our_side.culprit(descendants(ours, its_twins)), agreed)

    @property
    def is_at_the_end(self) -> bool:
        """Whether every value has its twin, so that only the order of the outputs is left."""
        return self.there in self.theirs.twins or self.theirs.values[self.there].sketch is None


def _side(
    values: Values, twins: set[int], ends: list[int], misses: set[int], is_faint: bool
) -> Side:
    """Without the twins that prove nothing, since they come from a value that is seen to be wrong.

    A norm undoes a stray factor, and a flat softmax hides a small error. The wrong value is known
    by being nearly right or a multiple, and by reaching the outputs past every twin.
    """
    unexplained, wrong = set(ends) - twins, [*misses] if is_faint else []
    for index, value in reversed(values.items()):
        if index in unexplained:
            unexplained.update(set(value.parents) - twins)
            parents = [one for one in value.parents if values[one].varies]
            scaled = len(parents) == 1 and parents[0] in twins and factor(value, values[parents[0]])
            wrong += [index] if index in misses or scaled else []
    return Side(values, twins - descendants(values, wrong), ends)


def factor(one: Value, other: Value) -> float | None:
    """If one is a multiple of the other, and not the same."""
    size = math.prod(one.shape)
    if one.sketch is None or other.sketch is None or size <= 16 or size != math.prod(other.shape):
        return None
    a, b = one.sketch.blocks, other.sketch.blocks
    ratio = float(a @ b / (b @ b))
    rest = np.linalg.norm(a - ratio * b) / np.linalg.norm(a)
    return ratio if rest < 2e-6 and abs(ratio - 1) > 1e-4 else None
