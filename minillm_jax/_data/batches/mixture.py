"""Which sequence stands at each place of a run: a pure function of the seed and the place."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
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
    read: Mapping[int, tuple[int, int]] = {},
) -> Picker:
    """Without weights the sources are one, end to end. Without a seed they keep their order.

    A source that another mix has `read` goes on with the shuffle of that number, after those turns.
    """

    def order(count: int, source: int) -> Order:
        number, taken = read.get(source, (source, 0))
        if seed is None:
            return lambda places: [(taken + place) % count for place in places]
        shuffled = shuffled_order(count, seed + (number << 32), version)
        return lambda places: shuffled([taken + place for place in places])

    if not weights:
        starts, whole = [0, *itertools.accumulate(counts)], order(sum(counts), 0)
        return lambda places: [
            (source := bisect.bisect_right(starts, index) - 1, index - starts[source])
            for index in whole(places)
        ]
    orders, shares = list(map(order, counts, itertools.count())), _shares_of_the_rest(weights)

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


def turns_before(place: int, weights: Sequence[float]) -> list[int]:
    """How often each source has come before a place."""
    turns: list[int] = []
    for share in _shares_of_the_rest(weights or [1]):
        turns.append(_rounded((place - sum(turns)) * share))
    return turns


def _shares_of_the_rest(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(str(x)) for x in weights]
    return [weight and weight / sum(exact[at:]) for at, weight in enumerate(exact)]


def _rounded(x: Fraction) -> int:
    return math.floor(x + Fraction(1, 2))


def _turn(place: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """The source at a place, and how often it has come before.

    Each takes its share, evenly spread, of the places that those before it have left. So every
    stretch of the run has the mix to within a few sequences.
    """
    for source, share in enumerate(shares):
        before, after = (_rounded(x * share) for x in (place, place + 1))
        if after > before:
            return source, before
        place -= before
    raise AssertionError("The last source with a weight takes all that is left.")
