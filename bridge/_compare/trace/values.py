"""The values that a forward pass makes, each kept as a sketch that ignores order and shape."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bridge._compare.sides.outputs import real
from bridge._compare.sides.rounding import FLOAT32_EPS, MASKED

EDGES = (1 - np.cos(np.linspace(0, np.pi, 25))) / 2  # Quantiles, closest together in the tails.
WIDTHS = np.sqrt(np.diff(EDGES))
EXTREMES = np.r_[0:8, -8:0]
ELEMENTWISE_CLAMPS = ("clamp", "clamp_min", "clamp_max", "maximum", "minimum")
CLAMPS = (*ELEMENTWISE_CLAMPS, "hardtanh", "max", "min")


class Sketch(NamedTuple):
    blocks: Float[np.ndarray, "blocks"]
    """The means of blocks of the sorted elements, scaled so that their norm is about the RMS."""
    extremes: Float[np.ndarray, "extremes"]
    """Large random arrays have nearly the same blocks, but not the same largest elements."""

    def over(self, factor: float) -> "Sketch":
        return Sketch(self.blocks / factor, self.extremes / factor)


@dataclass
class Value:
    operation: str
    shape: tuple[int, ...]
    parents: tuple[int, ...]
    varies: bool
    """Whether it is computed from the inputs."""
    source: str | None = None
    path: str = ""
    """The PyTorch module that made it."""
    weights: tuple[str, ...] = ()
    """The weights that enter here, as they are or through other constants."""
    constants: tuple[float, ...] = ()
    """The single numbers among its operands."""
    is_float: bool = True
    eps: float = FLOAT32_EPS
    routed: bool = False
    """Whether it has only some tokens' rows, as an expert's values do."""
    sketch: Sketch | None = None
    """None for what can prove nothing: constants, integers, and one number repeated."""
    pieces: tuple[Sketch | None, ...] = ()
    last_row: Float[np.ndarray, "marks"] | None = None
    span: tuple[float, float] | None = None
    """Its smallest and its largest element."""
    array: np.ndarray | None = None


Values = dict[int, Value]
"""In the order in which they are made."""


@dataclass(frozen=True)
class Watch:
    """What a recorded pass notes of each value."""

    seed: int | None = None
    """Shakes the roundings."""
    sketches: bool = True
    spans: bool = False
    pieces: Callable[[np.ndarray], Iterable[np.ndarray]] = lambda _: ()
    """The parts of a value that the other side may compute by themselves."""
    keep: Collection[int] = ()

    def note(self, index: int, value: Value, read: Callable[[], np.ndarray], telling: bool) -> None:
        if index in self.keep:
            value.array = np.array(real(read()), np.float32)
        if self.spans and (array := real(read())).size:
            value.span = float(array.min()), float(array.max())
        if self.sketches and telling:
            value.sketch = sketch_of(array := real(read()))
            value.pieces = tuple(map(sketch_of, self.pieces(array)))
            if value.routed and value.sketch is not None:
                value.last_row = row_marks(array[-1])


def sketch_of(array: np.ndarray) -> Sketch | None:
    """Blocks end at fractions of an element, so a value that is repeated has the same ones."""
    ordered = np.sort(array.astype(np.float32, copy=False), axis=None)
    if ordered.size and np.isnan(ordered[-1]):
        return Sketch(np.full(len(EDGES) - 1, np.nan), np.full(len(EXTREMES), np.nan))
    ends = np.searchsorted(ordered, np.array([MASKED, np.inf], np.float32))
    ordered = ordered[ends[0] : ends[1]]
    if ordered.size == 0 or ordered[0] == ordered[-1]:
        return None
    edges = EDGES * ordered.size
    whole = edges.astype(int)
    sums = np.add.reduceat(ordered, whole[:-1], dtype=np.float64) * (whole[1:] > whole[:-1])
    fractions = (edges - whole) * ordered[np.minimum(whole, ordered.size - 1)]
    sums += fractions[1:] - fractions[:-1]
    extremes = ordered[EXTREMES % ordered.size].astype(np.float64)
    return Sketch(sums / (ordered.size * WIDTHS), extremes)


def row_marks(rows: Float[np.ndarray, "*rows width"]) -> Float[np.ndarray, "*rows marks"]:
    """A few numbers that tell a row from others, whatever the order of its elements."""
    rows = rows.astype(np.float32, copy=False)
    sizes = np.abs(rows).mean(-1), np.linalg.norm(rows, axis=-1) / np.sqrt(rows.shape[-1])
    return np.stack([rows.min(-1), rows.max(-1), rows.mean(-1), *sizes], -1)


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
