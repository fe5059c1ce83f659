"""The values that a forward pass makes, each kept as a sketch that ignores order and shape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

EDGES = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2  # Quantiles, closest together in the tails.
MASKED = -9e3
"""Masks are written as -1e4, -1e9 or -inf. Leaving them out makes those the same."""

Sketch = Float[np.ndarray, "blocks"]


@dataclass
class Value:
    operation: str
    shape: tuple[int, ...]
    parents: tuple[int, ...]
    varies: bool
    """Whether it is computed from the inputs."""
    sketch: Sketch | None = None
    """None for what can prove nothing: constants, integers, and one number repeated."""
    source: str | None = None
    path: str = ""
    """The PyTorch module that made it."""
    weights: tuple[str, ...] = ()
    """The weights that enter here, as they are or through other constants."""


Values = dict[int, Value]
"""In the order in which they are made."""


def sketch_of(array: np.ndarray) -> Sketch | None:
    """The means of blocks of the sorted elements, scaled so that their norm is about the RMS.

    Blocks end at fractions of an element, so repeating a value (as for grouped heads) keeps it.
    """
    ordered = np.sort(array.astype(np.float32, copy=False), axis=None)
    if ordered.size and np.isnan(ordered[-1]):
        return np.full(len(EDGES) - 1, np.nan)
    ends = np.searchsorted(ordered, np.array([MASKED, np.inf], np.float32))
    ordered = ordered[ends[0] : ends[1]]
    if ordered.size == 0 or ordered[0] == ordered[-1]:
        return None
    edges = EDGES * ordered.size
    whole = edges.astype(int)
    sums = np.add.reduceat(ordered, whole[:-1], dtype=np.float64) * (whole[1:] > whole[:-1])
    sums += np.diff((edges - whole) * ordered[np.minimum(whole, ordered.size - 1)])
    return sums / (ordered.size * np.sqrt(np.diff(EDGES)))


class Twins:
    """Finds the PyTorch values that hold the same numbers as a given one."""

    def __init__(self, values: Values, allowed: Mapping[int, float]) -> None:
        self.indices = np.array(list(allowed), int)
        self._allowed = np.array(list(allowed.values()))
        self._sketches = np.reshape([values[i].sketch for i in allowed], (-1, len(EDGES) - 1))

    def of(self, sketch: Sketch) -> list[int]:
        near: Bool[np.ndarray, "values"] = (
            np.linalg.norm(self._sketches - sketch, axis=1) <= self._allowed
        )
        return self.indices[near].tolist()


def ancestors(values: Values, of: Iterable[int]) -> set[int]:
    """The values given, and all that they are computed from."""
    found = set(of)
    for index in reversed(values):
        if index in found:
            found.update(values[index].parents)
    return found & values.keys()


def descendants(values: Values, of: Iterable[int]) -> set[int]:
    found = set(of)
    for index, value in values.items():
        if found.intersection(value.parents):
            found.add(index)
    return found
