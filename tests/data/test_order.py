"""Each epoch is a permutation, and no two seeds or epochs share one."""

import collections

import numpy as np
import pytest

from minillm_jax._data.batches.shuffle import shuffled_order

SIZES = [1, 2, 3, 255, 256, 257, 4097, 65_535, 65_536, 65_537, 131_073]


def epoch(count, seed, number):
    return shuffled_order(count, seed)(range(number * count, (number + 1) * count))


@pytest.mark.parametrize(
    "count", [*SIZES, *np.random.default_rng(0).integers(4, 9999, 20).tolist()]
)
def test_an_epoch_visits_each_sequence_once(count):
    for seed, number in ((0, 0), (2**32 - 1, 7)):
        assert sorted(epoch(count, seed, number)) == list(range(count))


def test_seeds_and_epochs_are_independent():
    orders = [epoch(5000, seed, number) for seed in range(4) for number in range(4)]
    correlations = np.corrcoef([range(5000), *orders]) - np.eye(17)
    assert np.abs(correlations).max() < 4 / 5000**0.5


def test_every_order_of_a_few_sequences_is_as_likely():
    stream = np.reshape(shuffled_order(4, seed=0)(range(4 * 24_000)), (-1, 4))
    counts = collections.Counter(map(tuple, stream)).values()
    assert len(counts) == 24 and 880 < min(counts) < max(counts) < 1120


def test_a_place_needs_no_table_and_keeps_its_sequence():
    assert shuffled_order(10**12, 5)([0, 1, 10**13]) == [367351841646, 592562926246, 547593632170]
