"""Which sequence stands at each place of a run: a pure function of the seed and the place."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from minillm_jax._data.batches.shuffle import SHUFFLE_VERSION, Order, shuffled_order

Pick = tuple[int, int]
"""A source, and one of its sequences."""

Picker = Callable[[Sequence[int]], list[Pick]]


def picker(
    counts: Sequence[int],
    weights: Sequence[float] = (),
    seed: int | None = None,
    version: int = SHUFFLE_VERSION,
) -> Picker:
    """Without weights the sources are one, end to end. Without a seed they keep their order."""

    def order(count: int, source: int) -> Order:
        if seed is None:
            return lambda places: [place % count for place in places]
        return shuffled_order(count, seed + (source << 32), version)

    if not weights:
        starts, whole = [0, *itertools.accumulate(counts)], order(sum(counts), 0)
        return lambda places: [
            (source := bisect.bisect_right(starts, index) - 1, index - starts[source])
            for index in whole(places)
        ]
    orders, exact = list(map(order, counts, itertools.count())), [Fraction(str(x)) for x in weights]
    shares = [weight and weight / sum(exact[at:]) for at, weight in enumerate(exact)]

    def pick(places: Sequence[int]) -> list[Pick]:
        turns = [_turn(place, shares) for place in places]
        indices = {
            source: iter(orders[source]([turn for own, turn in turns if own == source]))
            for source in {source for source, _ in turns}
        }
        return [(source, next(indices[source])) for source, _ in turns]

    return pick


def in_groups(pick: Picker, size: int) -> Picker:
    """From one that picks groups of neighbouring sequences, such as pairs."""

    def rows(places: Sequence[int]) -> list[Pick]:
        groups = zip(places, pick([place // size for place in places]), strict=True)
        return [(source, size * group + place % size) for place, (source, group) in groups]

    return rows


def _turn(place: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """The source at a place, and how often it has come before.

    Each takes its share, evenly spread, of the places that those before it have left. So every
    stretch of the run has the mix to within a few sequences.
    """
    for source, share in enumerate(shares):
        before, after = (math.floor(x * share + Fraction(1, 2)) for x in (place, place + 1))
        if after > before:
            return source, before
        place -= before
    raise AssertionError("The last source with a weight takes all that is left.")
