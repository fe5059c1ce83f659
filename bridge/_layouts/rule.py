"""How one JAX weight is made of PyTorch tensors. It only moves elements, so it can be undone.

A mapping has a rule for each weight, and a layout is compiled into rules by `table.py`.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from minillm_jax._base.errors import require
from minillm_jax._base.types import Shape
from minillm_jax._model.rope import pairing_order

Interleaving = Literal["block", "head", "row"]
Sizes = Mapping[str, int]
Rows = Int[np.ndarray, "rows"]

SIZES = ("head_dim", "rotary_dim", "queries_per_key", "channels")


@dataclass(frozen=True)
class Rule:
    """The steps happen in the order of these fields."""

    torch: tuple[str, ...]
    axis: int = 0
    """The tensors' axis along which they are cut, reordered and joined."""
    cut: int | tuple[int, ...] | Literal["qkv"] = 1
    """Into this many equal parts, in these proportions, or into grouped q, k and v."""
    cut_by: Interleaving = "block"
    parts: tuple[int, ...] = ()
    """The part that is taken of each tensor."""
    rope: Literal["to_halves", "to_pairs"] | None = None
    rotated: tuple[int, ...] = ()
    """Which of the pieces `rope` reorders."""
    channels_last: bool = False
    """Within each output's row, from channels and then positions to the reverse."""
    flipped: bool = False
    """A kernel's positions in reverse, as transposed convolutions need."""
    join_by: Interleaving = "block"
    axes: tuple[int, ...] = ()
    """The JAX weight's axes, in the order in which PyTorch stores them. Empty for their own."""
    sizes: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        pieces = len(self.torch)
        require(pieces, "torch names no tensor.")
        count, shares = self.count, self.cut if isinstance(self.cut, tuple) else ()
        require(
            min([count, *shares]) > 0 and self.axis >= 0,
            "cut must be positive, and axis cannot be negative.",
        )
        require(
            len(self.parts) == (pieces if count > 1 else 0)
            and all(0 <= part < count for part in self.parts),
            "With cut, parts needs a number for each tensor, counted from 0; without, it has none.",
        )
        require(
            bool(self.rope) == bool(self.rotated) and {*self.rotated} <= {*range(pieces)},
            "rope and rotated go together; rotated lists places in torch, counted from 0.",
        )
        require(count > 1 or self.cut_by == "block", "cut_by needs cut.")
        require(pieces > 1 or self.join_by == "block", "join_by needs several tensors.")
        require(
            not self.channels_last or (pieces, count, self.axis, self.rope) == (1, 1, 0, None),
            "channels_last takes one whole tensor, with no axis, cut or rope.",
        )
        require(not (self.flipped and self.moves_rows), "flipped takes one whole tensor as it is.")
        require(
            sorted(self.axes) == [*range(len(self.axes))], "axes must list 0, 1, ... once each."
        )

    def to_jax(self, tensors: Mapping[str, np.ndarray], shape: Shape) -> np.ndarray:
        """It may share a tensor's memory."""
        arrays = [tensors[name] for name in self.torch]
        plan = self.plan([array.shape for array in arrays], shape)
        require(
            len({array.dtype for array in arrays}) == 1,
            f"{', '.join(self.torch)} differ in dtype, so one array cannot hold their bits.",
        )
        joined = self._turned(arrays[0])
        if self.moves_rows:
            joined = np.empty(plan.joined, joined.dtype)
            for array, (taken, placed) in zip(arrays, plan.moves, strict=True):
                self.by_rows(joined)[:, placed] = self.by_rows(array)[:, taken]
        return joined.reshape([shape[axis] for axis in plan.axes]).transpose(np.argsort(plan.axes))

    def pieces(self, weight: np.ndarray, shapes: Sequence[Shape]) -> list[tuple[Rows, np.ndarray]]:
        """The reverse: for each tensor, which of its `by_rows` the weight holds, and those rows."""
        plan = self.plan(shapes, weight.shape)
        joined = self.by_rows(self._turned(weight.transpose(plan.axes).reshape(plan.joined)))
        return [(taken, joined[:, placed]) for taken, placed in plan.moves]

    @property
    def count(self) -> int:
        """The number of parts that `cut` makes."""
        return self.cut if isinstance(self.cut, int) else len(self.cut)

    @property
    def moves_rows(self) -> bool:
        return bool(self.torch[1:] or self.parts or self.rope or self.channels_last)

    @property
    def needed_sizes(self) -> set[str]:
        needs = {
            "head_dim": self.rope or "head" in (self.cut_by, self.join_by),
            "queries_per_key": self.cut == "qkv",
        }
        return {name for name, needed in needs.items() if needed}

    def by_rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self._around(array.shape))

    def plan(self, shapes: Sequence[Shape], shape: Shape) -> "Plan":
        """Refuses shapes that the rule does not fit."""
        joined, moves = self.joining(shapes)
        axes = self.axes or tuple(range(len(shape)))
        require(
            len(axes) == len(shape) and fits(joined, tuple(shape[axis] for axis in axes)),
            f"{', '.join(self.torch)} gives the shape {list(joined)}, and with the axes "
            f"{list(axes)} that does not fit {list(shape)}.",
        )
        return Plan(joined, moves, axes)

    def joining(self, shapes: Sequence[Shape]) -> tuple[Shape, list[tuple[Rows, Rows]]]:
        """The shape that the pieces make, and for each the rows taken and where they go."""
        first, names = tuple(shapes[0]), ", ".join(self.torch)
        require(
            all(self.axis < max(len(one), 1) for one in shapes), f"{names} has no axis {self.axis}."
        )
        around = [self._around(one) for one in shapes]
        require(len({(a, b) for a, _, b in around}) == 1, f"{names} differ in their other axes.")
        taken = [self._taken(index, shapes[index]) for index in range(len(shapes))]
        counts = [len(rows) for rows in taken]
        placed = self._shared_out(sum(counts), counts, self.join_by)
        joined = (*first[: self.axis], sum(counts), *first[self.axis + 1 :])
        if self.channels_last:
            joined = (first[0], sum(counts))
        return joined, list(zip(taken, placed, strict=True))

    def _turned(self, array: np.ndarray) -> np.ndarray:
        require(array.ndim > 2 or not self.flipped, f"{self.torch[0]} has no positions to flip.")
        return np.flip(array, tuple(range(2, array.ndim))) if self.flipped else array

    def _around(self, shape: Shape) -> tuple[int, int, int]:
        if self.channels_last:
            require(len(shape) > 1, f"{self.torch[0]} is a vector, and has no channels.")
            return shape[0], math.prod(shape[1:]), 1
        before, rows, after = shape[: self.axis], shape[self.axis :][:1], shape[self.axis + 1 :]
        return math.prod(before), math.prod(rows), math.prod(after)

    def _taken(self, index: int, shape: Shape) -> Rows:
        rows, sizes = np.arange(self._around(shape)[1]), dict(self.sizes)
        if self.channels_last:
            channels = shape[1] if len(shape) > 2 else self._size("channels")
            return self._in_groups(
                rows, len(rows) // channels if len(rows) % channels == 0 else 0
            ).T.ravel()
        if self.parts:
            shares = [self._size("queries_per_key"), 1, 1] if self.cut == "qkv" else self.cut
            shares = [1] * shares if isinstance(shares, int) else shares
            rows = self._shared_out(len(rows), shares, self.cut_by)[self.parts[index]]
        if index in self.rotated:
            heads = self._in_groups(rows, self._size("head_dim")).copy()
            turned = sizes.get("rotary_dim") or sizes["head_dim"]
            require(
                turned % 2 == 0 and turned <= heads.shape[1],
                f"RoPE cannot pair {turned} of a head's {heads.shape[1]} rows.",
            )
            heads[:, :turned] = heads[:, pairing_order(turned, turned, self.rope == "to_halves")]
            rows = heads.ravel()
        return rows

    def _shared_out(self, rows: int, shares: Sequence[int], by: Interleaving) -> list[Rows]:
        """In blocks, or taking turns, in each of which the smallest share gets a head or a row."""
        common = math.gcd(*shares)
        shares = [share // common for share in shares]
        if by == "block":
            unit = len(self._in_groups(np.arange(rows), sum(shares)))
        else:
            unit = self._size("head_dim") if by == "head" else 1
        turns = self._in_groups(np.arange(rows), unit * sum(shares))
        return [part.ravel() for part in np.split(turns, unit * np.cumsum(shares)[:-1], axis=1)]

    def _in_groups(self, rows: Rows, size: int) -> np.ndarray:
        require(
            size and len(rows) % size == 0,
            f"The {len(rows)} rows of {', '.join(self.torch)} do not divide as the rule says "
            f"(sizes: {dict(self.sizes) or 'none'}).",
        )
        return rows.reshape(-1, size)

    def _size(self, name: str) -> int:
        sizes = dict(self.sizes)
        require(name in sizes, f"The rule for {self.torch[0]} needs {name} among the sizes.")
        return sizes[name]

    def __str__(self) -> str:
        """The steps in words."""
        steps = []
        if self.parts:
            whole = "q, k and v" if self.cut == "qkv" else self.cut
            parts = ", ".join(map(str, self.parts))
            steps.append(f"part {parts} of {whole}{_by(self.cut_by)}")
        if self.rope:
            which = f" in {', '.join(map(str, self.rotated))}" if self.torch[1:] else ""
            steps.append(f"RoPE {self.rope.replace('_', ' ')}{which}")
        steps += ["channels last"] if self.channels_last else []
        steps += ["flipped"] if self.flipped else []
        steps += [f"joined{_by(self.join_by)}"] if self.torch[1:] else []
        steps += [f"along axis {self.axis}"] if self.axis else []
        if self.axes:
            steps.append("transposed" if self.axes == (1, 0) else f"axes {list(self.axes)}")
        return "; ".join(steps) or "as it is"


class Plan(NamedTuple):
    joined: Shape
    moves: list[tuple[Rows, Rows]]
    axes: tuple[int, ...]


def fits(one: Shape, other: Shape) -> bool:
    """Whether a reshape between them only splits axes, or only merges them."""
    ends = [{1, *itertools.accumulate(shape, operator.mul)} for shape in (one, other)]
    return math.prod(one) == math.prod(other) and (ends[0] <= ends[1] or ends[1] <= ends[0])


def _by(interleaving: Interleaving) -> str:
    return "" if interleaving == "block" else f", {interleaving} by {interleaving}"
