"""The order in which a run visits its sequences: a pure function of the seed and the place."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np
from jaxtyping import UInt64

Order = Callable[[Sequence[int]], list[int]]
"""From places in the endless stream of epochs to the sequences that stand there."""

SHUFFLE_VERSION: Final = 2
ROUNDS = 64


def shuffled_order(count: int, seed: int, version: int = SHUFFLE_VERSION) -> Order:
    if version == 1:
        import grain  # Slow to import.

        # It can miss a sequence, and seed s + 1 repeats the epochs of seed s one early. It stays
        # for the runs that began with it.
        stream = grain.MapDataset.range(count).shuffle(seed).repeat()
        return lambda places: [stream[place] for place in places]
    return lambda places: _swap_or_not(np.array(places, np.uint64), count, seed).tolist()


def _swap_or_not(
    places: UInt64[np.ndarray, " rows"], count: int, seed: int
) -> UInt64[np.ndarray, " rows"]:
    """The shuffle of Hoang, Morris and Rogaway (2012), which needs no table of any size.

    Each round pairs the numbers off, and swaps each pair or not. So it is a permutation.
    """
    size = np.uint64(count)
    epochs, x = np.divmod(places, size)
    key = _mixed(_mixed(np.full(1, seed, np.uint64)) ^ epochs)
    for round_key in _mixed(key[None] + _mixed(np.arange(ROUNDS, dtype=np.uint64))[:, None]):
        partner = (round_key % size + size - x) % size
        swapped = _mixed(round_key ^ np.maximum(x, partner)) >> np.uint64(63)
        x = np.where(swapped, partner, x)
    return x


def _mixed(x: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """SplitMix64, in which every bit of the result depends on every bit given."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
