"""The epsilons of roots, divisions and logarithms, compared as numbers: large values hide them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bridge._compare.report.findings import Difference
from bridge._compare.trace.program import REARRANGING
from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Values

PASSING_ON = (*REARRANGING, "convert_element_type", "to_copy", "view", "unsqueeze", "expand")


class Root(NamedTuple):
    """`result` is a root or a logarithm of, or a division by, `base` plus `epsilon`."""

    base: int
    epsilon: float
    result: int


def differing_epsilons(
    theirs: Trace, ours: Values, sides: tuple[str, str], loose: float
) -> dict[int, Difference]:
    """One for each pair of lines, under the reference's first value that it reaches."""
    sketches = ((root, ours[root.base].sketch) for root in roots(ours))
    candidates = [(root, theirs.twins.of(x, loose)) for root, x in sketches if x is not None]
    found: dict[tuple[object, ...], tuple[int, Difference]] = {}
    for root in roots(theirs.values):
        own = [one for one, twins in candidates if root.base in twins]
        if own and not any(same(root.epsilon, one.epsilon) for one in own):
            value, source = theirs.values[root.result], ours[own[0].result].source
            said = f"{root.epsilon:.3g} in {sides[0]} and {own[0].epsilon:.3g} in {sides[1]}"
            difference = Difference(value.path, value.source, source, f"the epsilon is {said}")
            found.setdefault((value.source, source, said), (root.result, difference))
    return dict(found.values())


def roots(values: Values) -> Iterator[Root]:
    def operand(index: int) -> int:
        [*_, index] = (one for one in values[index].parents if values[one].varies)
        return operand(index) if values[index].operation in PASSING_ON else index

    for index, value in values.items():
        is_a_power = value.operation == "pow" and {*map(abs, value.constants)} == {0.5}
        is_a_root = value.operation in ("sqrt", "rsqrt") or is_a_power
        if value.varies and (is_a_root or value.operation in ("div", "log")):
            under = values[base := operand(index)]
            is_a_sum = under.operation == "add" and len(under.constants) == 1
            if is_a_sum and (is_a_root or 0 < under.constants[0] <= 1e-2):
                yield Root(operand(base), under.constants[0], index)
            elif is_a_root:
                yield Root(base, 0, index)


def same(one: float, other: float) -> bool:
    """Up to rounding to 16 bits."""
    return math.isclose(one, other, rel_tol=2.0**-7)
