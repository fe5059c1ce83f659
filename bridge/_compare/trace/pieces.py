"""The parts of each value that a port computes when it goes a token or a row at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bridge._compare.trace.program import Program


@dataclass(frozen=True)
class Pieces:
    batch: int
    time: int
    rows: tuple[slice, ...]
    positions: tuple[slice, ...]

    @classmethod
    def around(cls, row: int, position: int, shape: tuple[int, ...], program: Program) -> "Pieces":
        """That position alone, and whatever the program cuts from its inputs around the place."""
        cuts: tuple[set[tuple[int, int]], ...] = set(), {(position, position + 1)}
        for step in program.steps:
            whole = program.shapes[step.inputs[0]].shape if step.operation == "slice" else ()
            if whole[:2] == shape[:2] and step.inputs[0] in program.varying:
                spans = zip(step.params["start_indices"], step.params["limit_indices"], strict=True)
                for found, at, size, span in zip(cuts, (row, position), shape, spans, strict=False):
                    found.update([span] if span[0] <= at < span[1] and span != (0, size) else [])
        rows, positions = (tuple(slice(*span) for span in sorted(one)[:3]) for one in cuts)
        return cls(shape[0], shape[1], rows, positions)

    def __call__(self, array: np.ndarray) -> Iterator[np.ndarray]:
        if array.ndim < 2:
            return
        if len(array) % self.batch == 0:
            yield from (array.reshape(self.batch, -1)[rows] for rows in self.rows)
        if len(array) == self.batch * self.time:
            array = array.reshape(self.batch, self.time, -1)
        for axis in [axis for axis, size in enumerate(array.shape) if size == self.time][:2]:
            yield from (array[(*[slice(None)] * axis, cut)] for cut in self.positions)
