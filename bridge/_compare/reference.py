"""What PyTorch gives, and how far from it a correct port may land."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bridge._compare.report.findings import Row
from bridge._compare.report.tolerance import Judge
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.outputs import Pair, distance, pick, real, ruled_out
from bridge._compare.sides.padding import mask_of_the_outputs
from bridge._compare.sides.rounding import Rounding, unwatched
from bridge._compare.sides.torch_side import EPS, Original
from bridge._compare.sides.tree import is_float
from bridge._files.tensors import on_host
from minillm_jax._base.types import Shape

FEW = 256
"""One shaken pass measures the floor of fewer numbers than this too roughly."""


def floors(
    original: Original,
    compute: Callable[[], Sequence[Any]],
    measure: Callable[[Any, Any], float] = distance,
) -> list[float]:
    """How far shaken roundings move each result of `compute`. The port has no say in it."""
    choices: list[Any] = []
    with original.watched(Rounding(EPS[original.precision], choices)):
        clean = compute()
    moved = []
    for seed in range(1 if min(math.prod(np.shape(one)) for one in clean) >= FEW else 4):
        with original.watched(Rounding(EPS[original.precision], choices, seed), seed):
            shaken = compute()
        moved.append([measure(*two) for two in zip(shaken, clean, strict=True)])
    return np.nan_to_num(np.sqrt(np.mean(np.square(moved), axis=0)), posinf=0).tolist()


class Reference:
    def __init__(
        self, original: Original, inputs: Inputs, output: Any, pairs: list[Pair], rtol: float | None
    ) -> None:
        self._original, self._inputs = original, inputs
        self.judge = Judge(original.precision, rtol)
        self._shapes = {pair: np.shape(pick(output, pair.torch)) for pair in pairs}
        mask = mask_of_the_outputs(original, inputs)
        self._padded = [
            pair for pair, shape in self._shapes.items() if mask and shape[:-1] == mask.array.shape
        ]
        self.mask = mask if self._padded else None
        self.expected = {pair: self.counted(pair, pick(output, pair.torch)) for pair in pairs}

    def counted(self, pair: Pair, output: Any) -> np.ndarray:
        """Either side's output, with zeros on padding and without a padded vocabulary's rest."""
        array = on_host(output)
        if extra := self.extra_logits(pair, array.shape):
            array = array[..., :-extra]
        if self.mask and pair in self._padded and array.shape == self._shapes[pair]:
            return np.where(self.mask.tokens[..., None], array, np.zeros((), array.dtype))
        return array

    def extra_logits(self, pair: Pair, shape: Shape) -> int:
        own = self._shapes[pair]
        is_wider = len(shape) == len(own) > 1 and shape[:-1] == own[:-1] and shape[-1] > own[-1]
        return shape[-1] - own[-1] if is_wider and own[-1] in self._original.vocabularies else 0

    def directions(self, random: np.random.Generator) -> dict[Pair, np.ndarray]:
        """Random numbers for each output of floats, and zeros where nothing is compared."""
        return {
            pair: self.counted(pair, random.standard_normal(x.shape, np.float32) * ~ruled_out(x))
            for pair, x in self.expected.items()
            if is_float(x)
        }

    @functools.cached_property
    def floors(self) -> dict[Pair, Any]:
        """Each output's noise floor. None where `rtol` takes its place."""

        def compute() -> list[Any]:
            again = self._original(self._inputs)
            with unwatched():
                return [self.counted(pair, pick(again, pair.torch)) for pair in self.expected]

        if self.judge.rtol is not None:
            return dict.fromkeys(self.expected)
        return dict(zip(self.expected, floors(self._original, compute), strict=True))

    def rows(self, outputs: Sequence[Any]) -> list[Row]:
        """`outputs` are the port's, one for each pair."""
        return [self._row(*two) for two in zip(self.expected, outputs, strict=True)]

    def _row(self, pair: Pair, found: Any) -> Row:
        expected, floor, judge = self.expected[pair], self.floors[pair], self.judge
        # Kernels of 16 bits round less often than the shaking does, so half the margin is enough.
        share = 1 if judge.precision == "float32" else 0.5
        tolerance = judge.rtol if floor is None else judge.tolerance("output", share * floor)
        found, note = self.counted(pair, found), ""
        if np.shape(found) != expected.shape:
            note = f"is {expected.shape} in PyTorch and {np.shape(found)} in JAX"
        elif not is_float(real(expected)):
            tolerance, note = 0, "integers: the error is the share that differ"
        return Row(
            "output", pair.name, distance(found, expected), tolerance or 0, None, floor, note
        )
