"""Finds where two forward passes first differ, by following their values."""

import linecache
import math
from collections.abc import Collection, Iterable

import numpy as np

from bridge._compare.report.findings import Findings, Place
from bridge._compare.sides.values import Twins, Value, Values, ancestors, descendants
from bridge._compare.trace.torch_trace import Trace

AFTER = 2
"""Operations shown past the culprit."""
BEFORE = 4
NEAR = 0.02


def locate(
    report: Findings, theirs: Trace, their_ends: list[int], ours: Values, our_ends: list[int]
) -> None:
    """Writes into the report where the failing outputs, which are those ends, went wrong."""
    twins = {i: theirs.twins.of(v.sketch) for i, v in ours.items() if v.sketch is not None}
    our_twins = {index for index, found in twins.items() if found}
    their_twins = {index for found in twins.values() for index in found}
    our_misses, their_misses = _near_misses(ours, our_twins, theirs.values, their_twins)
    our_twins -= _too_blunt(ours, our_twins, our_ends, our_misses)
    their_twins -= _too_blunt(theirs.values, their_twins, their_ends, their_misses)
    there = _culprit(theirs.values, their_twins, their_ends, ())
    if there is None:
        return
    agreed = max(ancestors(theirs.values, [there]) & their_twins, default=None)
    its_twins = [index for index, found in twins.items() if agreed in found]
    here = _culprit(ours, our_twins, our_ends, descendants(ours, its_twins))
    culprit = theirs.values[there]
    report.first_divergence, report.torch_source = culprit.path, culprit.source
    report.neighbourhood = _around("PyTorch", theirs.values, their_twins, there, their_ends)
    if agreed is not None:
        report.last_agreed = _place("PyTorch", theirs.values[agreed], "agrees")
    if here is not None:
        report.jax_source = ours[here].source
        report.neighbourhood += _around("JAX", ours, our_twins, here, our_ends)
        reordered = there in their_twins and here in our_twins
        report.cause = report.cause or _cause(ours[here], culprit, reordered)


def _culprit(
    values: Values, twins: set[int], ends: Iterable[int], preferred: Collection[int]
) -> int | None:
    """The first value with no twin, and none among what is computed from it.

    A fused operation skips values, so lacking a twin proves nothing by itself.
    """
    wanted = ancestors(values, ends)
    telling = [i for i, value in values.items() if i in wanted and value.sketch is not None]
    vouched_for = ancestors(values, twins & wanted)
    suspects = [index for index in telling if index not in vouched_for]
    if not suspects:
        return max(wanted, default=None)  # Every value agrees, so the last step is at fault.
    return next((index for index in suspects if index in preferred), suspects[0])


def _near_misses(
    ours: Values, our_twins: set[int], theirs: Values, their_twins: set[int]
) -> tuple[set[int], set[int]]:
    """On each side, the values with no twin that nearly equal such a value on the other."""
    alone = {
        i: v.sketch for i, v in theirs.items() if v.sketch is not None and i not in their_twins
    }
    near = Twins(theirs, {i: NEAR * float(np.linalg.norm(sketch)) for i, sketch in alone.items()})
    pairs = [
        (index, other)
        for index, value in ours.items()
        if value.sketch is not None and index not in our_twins
        for other in near.of(value.sketch)
        if math.prod(value.shape) == math.prod(theirs[other].shape)
    ]
    return {index for index, _ in pairs}, {other for _, other in pairs}


def _too_blunt(values: Values, twins: set[int], ends: list[int], misses: set[int]) -> set[int]:
    """Twins that prove nothing, since they come from a value that is seen to be wrong.

    A norm undoes a stray factor, and a flat softmax hides a small error. The wrong value is known
    by being nearly right or a multiple, and by reaching the outputs past every twin.
    """
    unexplained, wrong = set(ends) - twins, []
    for index, value in reversed(values.items()):
        if index in unexplained:
            unexplained.update(set(value.parents) - twins)
            parents = [one for one in value.parents if one in values and values[one].varies]
            scaled = (
                len(parents) == 1 and parents[0] in twins and _factor(value, values[parents[0]])
            )
            wrong += [index] if index in misses or scaled else []
    return descendants(values, wrong)


def _around(
    side: str, values: Values, twins: set[int], culprit: int, ends: list[int]
) -> list[Place]:
    earlier = sorted(i for i in ancestors(values, [culprit]) if values[i].sketch is not None)
    agreed = [index for index in earlier if index in twins and index != culprit][-2:]
    between = [index for index in earlier if max(agreed, default=-1) < index < culprit][-BEFORE:]
    later = descendants(values, [culprit]) & ancestors(values, ends) - {culprit}
    after = [index for index in sorted(later) if values[index].sketch is not None][:AFTER]
    groups = {"agrees": agreed, "has no twin": between, "parts here": [culprit], "differs": after}
    return [_place(side, values[i], state) for state, indices in groups.items() for i in indices]


def _place(side: str, value: Value, state: str) -> Place:
    file, _, line = (value.source or ":0").rpartition(":")
    linecache.checkcache(file)  # It may have been edited since the last check.
    code = linecache.getline(file, int(line)).strip()
    return Place(side, state, value.operation, value.shape, value.path, value.source, code)


def _cause(ours: Value, theirs: Value, reordered: bool) -> str | None:
    if reordered:
        return "the outputs hold the same numbers in another order or shape"
    if ours.sketch is None or theirs.sketch is None:
        return None
    for side, sketch in (("PyTorch", theirs.sketch), ("JAX", ours.sketch)):
        if np.isnan(sketch).any():
            return f"{side} gives NaN"
    factor = _factor(theirs, ours)
    return f"PyTorch's value is {factor:.5g} times JAX's" if factor else None


def _factor(one: Value, other: Value) -> float | None:
    """If one is a multiple of the other, and not the same."""
    size = math.prod(one.shape)
    if one.sketch is None or other.sketch is None or size <= 16 or size != math.prod(other.shape):
        return None
    factor = float(one.sketch @ other.sketch / (other.sketch @ other.sketch))
    rest = np.linalg.norm(one.sketch - factor * other.sketch) / np.linalg.norm(one.sketch)
    return factor if rest < 2e-6 and abs(factor - 1) > 1e-4 else None
