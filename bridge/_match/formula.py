"""A rule of a mapping: it moves elements as any `Rule` does, and may then compute with them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bridge._layouts.rule import Rows, Rule
from minillm_jax._base.errors import require
from minillm_jax._base.types import Shape


@dataclass(frozen=True)
class Formula(Rule):
    summed: bool = False
    """The pieces are added, and not joined."""
    resized: bool = False
    """The tensor gains rows of zeros along `axis`, or loses its last ones, to fit the weight."""
    scale: float = 1
    offset: float = 0
    """The weight is `scale` times what the other steps give, plus this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.summed or (self.torch[1:] and not self.rope and self.join_by == "block"),
            "summed needs several tensors, and no rope or join_by.",
        )
        require(not (self.resized and self.moves_rows), "resized takes one whole tensor as it is.")
        require(
            self.scale != 0 and math.isfinite(self.scale + self.offset),
            "scale and offset must be finite, and scale cannot be 0.",
        )

    @property
    def rounds(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @property
    def way_back(self) -> str | None:
        """How the tensors that come back differ from those that went in. None if they do not."""
        if self.summed:
            return "the first tensor comes back as the sum, and the others as zeros"
        if self.resized:
            return "added rows are dropped again, and dropped rows cannot come back"
        return "it comes back rounded" if self.rounds else None

    def to_jax(self, tensors: Mapping[str, np.ndarray], shape: Shape) -> np.ndarray:
        if self.resized:
            whole = tensors[self.torch[0]]
            resized = np.zeros(self.sizes_taken([whole.shape], shape)[0], whole.dtype)
            rows = min(whole.shape[self.axis], resized.shape[self.axis])
            self.by_rows(resized)[:, :rows] = self.by_rows(whole)[:, :rows]
            tensors = {self.torch[0]: resized}
        first, *others = (Rule.to_jax(term, tensors, shape) for term in self.terms())
        if not (others or self.rounds):
            return first
        total = sum((term.astype(np.float32) for term in others), first.astype(np.float32))
        total *= np.float32(self.scale)
        total += np.float32(self.offset)
        return total.astype(first.dtype, copy=False)

    def pieces(self, weight: np.ndarray, shapes: Sequence[Shape]) -> list[tuple[Rows, np.ndarray]]:
        if self.rounds:
            weight = ((weight.astype(np.float32) - self.offset) / self.scale).astype(weight.dtype)
        if self.summed:
            shares = [weight, *[np.zeros_like(weight)] * len(shapes[1:])]
            terms = zip(self.terms(), shares, shapes, strict=True)
            return [Rule.pieces(term, share, [shape])[0] for term, share, shape in terms]
        found = Rule.pieces(self, weight, self.sizes_taken(shapes, weight.shape))
        end = shapes[0][self.axis] if self.resized else None
        return [(rows[:end], piece[:, :end]) for rows, piece in found]

    def joined(self, shapes: Sequence[Shape], shape: Shape) -> Shape:
        """What the tensors make before their axes are ordered."""
        if not self.summed:
            return self.joining(self.sizes_taken(shapes, shape))[0]
        made = {term.joining([one])[0] for term, one in zip(self.terms(), shapes, strict=True)}
        require(len(made) == 1, f"{', '.join(self.torch)} differ in shape, and cannot be added.")
        return made.pop()

    def sizes_taken(self, shapes: Sequence[Shape], shape: Shape) -> Sequence[Shape]:
        """The tensors' shapes, once they are resized for a weight of `shape`."""
        if not self.resized:
            return shapes
        [own] = shapes
        require(self.axis < len(own), f"{self.torch[0]} has no axis {self.axis}.")
        rows = math.prod(shape) * own[self.axis] // math.prod(own)
        return [(*own[: self.axis], rows, *own[self.axis + 1 :])]

    def terms(self) -> list["Formula"]:
        if not self.summed:
            return [self]
        return [
            dataclasses.replace(self, torch=(name,), parts=self.parts[n : n + 1], summed=False)
            for n, name in enumerate(self.torch)
        ]

    def __str__(self) -> str:
        steps = super().__str__().replace("joined", "added" if self.summed else "joined")
        more = {
            "padded or cut to size": self.resized,
            f"times {self.scale:.6g}": self.scale != 1,
            f"plus {self.offset:g}": self.offset,
        }
        said = [words for words, applies in more.items() if applies]
        return "; ".join(said if said and steps == "as it is" else [steps, *said])
