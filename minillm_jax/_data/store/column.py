"""A long array of which only the stretches asked for are read, from a disk or a bucket."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Column:
    size: int
    read: Callable[[int, int], np.ndarray]
    """From a start to an end that are both inside it."""

    @classmethod
    def of_bytes(cls, read: Callable[[int, int], bytes], size: int, dtype: str) -> "Column":
        """`read` and `size` count in bytes."""
        width = np.dtype(dtype).itemsize
        return cls(size // width, lambda a, b: np.frombuffer(read(a * width, b * width), dtype))

    @classmethod
    def of(cls, values: np.ndarray) -> "Column":
        return cls(len(values), lambda start, end: values[start:end])

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, stretch: slice) -> np.ndarray:
        start, end, _ = stretch.indices(self.size)
        return self.read(start, max(start, end))

    def part(self, first: int, last: int) -> "Column":
        return Column(last - first, lambda start, end: self.read(first + start, first + end))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Column":
        return Column(self.size, lambda start, end: function(self.read(start, end)))


def joined(columns: Sequence[Column]) -> Column:
    starts = [0, *itertools.accumulate(map(len, columns))]

    def read(start: int, end: int) -> np.ndarray:
        first = min(bisect.bisect_right(starts, start), len(columns)) - 1
        last = max(bisect.bisect_left(starts, end), first + 1)
        return np.concatenate(
            [
                columns[at][max(start - starts[at], 0) : end - starts[at]]
                for at in range(first, last)
            ]
        )

    return columns[0] if len(columns) == 1 else Column(starts[-1], read)
