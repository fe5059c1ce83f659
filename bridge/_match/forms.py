"""The other forms in which a port may store a weight: summed, scaled, shifted or padded."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

from bridge._compare.trace.program import REARRANGING, Program
from bridge._match.clues import Clue
from bridge._match.formula import Formula
from bridge._match.stages import Slot
from minillm_jax._base.types import Shape

MOST_PADDED = 8
"""Times its rows that a vocabulary may grow or shrink to."""


class Forms:
    def __init__(
        self, shapes: Mapping[str, Shape], clues: Mapping[str, Clue], program: Program
    ) -> None:
        self._shapes, self._clues, self._program = shapes, clues, program
        steps = (step for step in program.steps if step.operation in ("mul", "div"))
        self._applied = {
            program.numbers[n] for x in steps for n in x.inputs if n in program.numbers
        }
        self._vocabularies = {shapes[n][0] for n in shapes if clues[n].operation == "embedding"}

    def scaled(self, rules: Iterable[Formula], slot: Slot, thorough: bool) -> Iterator[Formula]:
        """Each rule, and then the same with any factor that only one side applies."""
        own = self._applied_at_once(slot)
        for rule in rules:
            yield rule
            theirs = self._clues[rule.torch[0]].scales
            scales = {1 / c for c in own if not _among(c, theirs)}
            for scale in (c for c in theirs if thorough or not _among(c, self._applied)):
                scales |= {scale, scale**2} if self._clues[rule.torch[0]].head_dim else {scale}
            yield from (dataclasses.replace(rule, scale=tidy(c)) for c in sorted(scales))

    def summed(self, window: Collection[str], size: int) -> Iterator[Formula]:
        for pair in itertools.combinations(window, 2):
            one, other = (self._shapes[name] for name in pair)
            count, rest = divmod(math.prod(one), size)
            if one == other and not rest and set.intersection(*(self._clues[n].sums for n in pair)):
                for part in range(count if count <= 4 else 0):
                    parts = (part, part) if count > 1 else ()
                    yield Formula(pair, cut=count, parts=parts, summed=True)

    def unusual(self, window: Iterable[str], slot: Slot) -> Iterator[Formula]:
        """For when no tensor serves as it is."""
        for name in window:
            shape = self._shapes[name]
            ratio = math.prod(slot.shape) / math.prod(shape)
            if ratio == 1 and sum(size > 1 for size in shape) <= 1:
                yield from (Formula((name,), offset=offset) for offset in (1, -1))
            elif ratio != 1 and 1 / MOST_PADDED < ratio < MOST_PADDED:
                for axis, rows in enumerate(shape[:2]):
                    if rows in self._vocabularies and round(rows * ratio, 6) in slot.shape:
                        yield Formula((name,), axis, resized=True)

    def _applied_at_once(self, slot: Slot) -> set[float]:
        """What the port multiplies the weight itself by, or the rows that it looks up in it."""
        same, found, numbers = {*slot.feeds}, set(), self._program.numbers
        for step in (step for step in slot.steps if same.intersection(step.inputs)):
            if step.operation in (*REARRANGING, "gather", "convert_element_type"):
                same.update(step.outputs)
            elif step.operation in ("mul", "div"):
                constants = (numbers[n] for n in step.inputs if numbers.get(n, 0) > 0)
                found |= {c if step.operation == "mul" else 1 / c for c in constants}
        return found - {1}


def tidy(scale: float) -> float:
    """As many digits as float32 has use for."""
    return float(f"{scale:.9g}")


def _among(factor: float, others: Iterable[float]) -> bool:
    """Also as a divisor, or split between the queries and the keys."""
    forms = [factor**power for power in (1, -1, 2, -2, 0.5, -0.5)]
    return any(math.isclose(form, other, rel_tol=1e-2) for form in forms for other in others)
