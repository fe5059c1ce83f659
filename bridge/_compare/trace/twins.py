"""The reference's recorded pass, in which the port's values look for their twins."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge._compare.sides.outputs import Pair
from bridge._compare.sides.rounding import FLOAT32_EPS
from bridge._compare.trace.values import EDGES, EXTREMES, Sketch, Values, Watch, row_marks
from minillm_jax._ops.accuracy import function_error

MARGIN = 8
"""How many times its own noise a value's twin may lie from it."""
CEILING = 1e-3
ROWS_APART = 2e-5

Recording = Callable[[Watch], tuple[Values, dict[Pair, int]]]
"""Runs one side, and gives its values and which of them are the outputs."""


class Twins:
    """Finds the values that hold the same numbers as a given one."""

    def __init__(self, clean: Values, shaken: Values) -> None:
        indices, sketches, allowed = [], [], []
        self._rows = collections.defaultdict(list)
        varying = ([i for i, value in one.items() if value.varies] for one in (clean, shaken))
        for index, again in itertools.zip_longest(*varying):
            if index is None:
                break
            value, other = clean[index], clean[index] if again is None else shaken[again]
            two = zip((value.sketch, *value.pieces), (other.sketch, *other.pieces), strict=False)
            for sketch, moved in two:
                if sketch is not None:
                    noise = np.linalg.norm(sketch.blocks - (moved or sketch).blocks)
                    # Constants that are rounded differently move every element the same way.
                    least = max(4 * FLOAT32_EPS, 8 * function_error(), value.eps / 4)
                    size = np.linalg.norm(sketch.blocks)
                    allowed.append(min(MARGIN * noise + least * size, CEILING * size))
                    indices.append(index)
                    sketches.append(sketch)
            if value.last_row is not None and value.shape[-1] > 3:
                self._rows[value.shape[-1]].append((index, value.last_row))
        self._indices, self._allowed = np.array(indices, int), np.array(allowed)
        self._blocks = np.reshape([one.blocks for one in sketches], (-1, len(EDGES) - 1))
        self._extremes = np.reshape([one.extremes for one in sketches], (-1, len(EXTREMES)))
        self._sizes = np.linalg.norm(self._blocks, axis=1)

    def of(self, sketch: Sketch, loose: float = 0) -> list[int]:
        """`loose` admits those that are that far off, as all are after a small difference."""
        offsets = self._blocks - sketch.blocks
        apart = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
        near = apart <= self._allowed
        if not loose:
            return self._indices[near].tolist()
        [maybe] = np.nonzero(~near & (apart < loose * self._sizes))
        ends_apart = np.linalg.norm(self._extremes[maybe] - sketch.extremes, axis=1)
        near[maybe] = ends_apart < loose * np.linalg.norm(sketch.extremes)
        return self._indices[near].tolist()

    def among_rows(self, array: np.ndarray, loose: float = 0) -> list[int]:
        """A port may give every token to an expert that gets only some of them in PyTorch."""
        if array.ndim < 2 or not (wanted := self._rows.get(array.shape[-1])):
            return []
        marks, allowed = row_marks(array.reshape(-1, array.shape[-1])), max(ROWS_APART, loose / 10)
        return [
            index
            for index, row in wanted
            if np.linalg.norm(marks - row, axis=1).min() < allowed * np.linalg.norm(row)
        ]


@dataclass(frozen=True)
class Trace:
    values: Values
    twins: Twins
    outputs: dict[Pair, int]
    record: Recording
    weights: Mapping[str, Any]

    @classmethod
    def of(cls, record: Recording, watch: Watch, weights: Mapping[str, Any]) -> "Trace":
        """Two passes: the second, shaken, gives each value its own tolerance."""
        values, outputs = record(watch)
        shaken, _ = record(dataclasses.replace(watch, seed=0))
        return cls(values, Twins(values, shaken), outputs, record, weights)

    def arrays(self, indices: Collection[int]) -> dict[int, np.ndarray]:
        """It takes another pass, since keeping every value would take too much memory."""
        values, _ = self.record(Watch(sketches=False, keep=indices))
        return {index: one.array for index, one in values.items() if one.array is not None}

    @property
    def first_uses(self) -> dict[str, int]:
        """For each weight that is used, the value in which it first meets the inputs."""
        uses: dict[str, int] = {}
        for index, value in self.values.items():
            for name in value.weights if value.varies else ():
                uses.setdefault(name, index)
        return uses
