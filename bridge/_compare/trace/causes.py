"""Names the common reasons for a difference, each from the values around it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bridge._compare.sides.rounding import MASKED, looks_like_waves
from bridge._compare.trace.parting import Parting, Side, factor
from bridge._compare.trace.values import CLAMPS, Sketch, Value, sketch_of
from bridge._files.tensors import on_host

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "the exact GELU (approximate=False)": functional.gelu,
    "the tanh GELU (approximate=True)": lambda x: functional.gelu(x, approximate="tanh"),
    "the quick GELU, x * sigmoid(1.702 x)": lambda x: x * (1.702 * x).sigmoid(),
    "SiLU": functional.silu,
    "the squared ReLU": lambda x: x.relu().square(),
    "ReLU": functional.relu,
    "ELU": functional.elu,
    "tanh": torch.tanh,
}
PRODUCTS = ("mm", "bmm", "baddbmm", "convolution", "dot_general", "conv_general_dilated")
KINDS = (PRODUCTS, CLAMPS, ("embedding", "gather"), ("add",), ("mul",), ("div",))
"""Operations that do the same on both sides."""


@dataclass(frozen=True)
class Scene:
    parting: Parting
    sides: tuple[str, str]
    theirs: list[int]
    """The first values that differ, on each side."""
    ours: list[int]
    their_arrays: Mapping[int, np.ndarray]
    """Of those values, their operands and the last that agreed."""
    our_arrays: Mapping[int, np.ndarray]
    weights: Mapping[str, Any]

    @property
    def culprits(self) -> tuple[Value, Value]:
        parting = self.parting
        assert parting.here is not None
        return parting.theirs.values[parting.there], parting.ours.values[parting.here]

    @property
    def are_alike(self) -> bool:
        return any(all(one.operation in kind for one in self.culprits) for kind in KINDS)


def cause_of(scene: Scene) -> str | None:
    parting = scene.parting
    if parting.there in parting.theirs.twins and parting.here in parting.ours.twins:
        return "the outputs hold the same numbers in another order or shape"
    tests = (_nan, _activation, _clamp, _constants, _weight, _factor, _mask, _table)
    return next((cause for test in tests for cause in test(scene)), None)


def _nan(scene: Scene) -> Iterator[str]:
    for side, value in zip(scene.sides, scene.culprits, strict=True):
        if value.sketch is not None and np.isnan(value.sketch.blocks).any():
            yield f"{side} gives NaN"


def _activation(scene: Scene) -> Iterator[str]:
    def applied(side: Side, indices: list[int]) -> str | None:
        sketches = [side.values[index].sketch for index in indices]
        return next(
            (name for name, x in results.items() if any(_same(x, y) for y in sketches)), None
        )

    parting = scene.parting
    if parting.agreed is not None and parting.agreed in scene.their_arrays:
        x = torch.from_numpy(scene.their_arrays[parting.agreed])
        results = {name: sketch_of(function(x).numpy()) for name, function in ACTIVATIONS.items()}
        theirs, ours = applied(parting.theirs, scene.theirs), applied(parting.ours, scene.ours)
        if theirs and ours and theirs != ours:
            yield f"{scene.sides[0]} applies {theirs}, and {scene.sides[1]} {ours}"


def _clamp(scene: Scene) -> Iterator[str]:
    def bounds_of(side: Side, indices: list[int]) -> tuple[float, ...]:
        """JAX clamps at one end at a time."""
        values = (side.values[index] for index in indices[:2])
        clamps = itertools.takewhile(lambda value: value.operation in CLAMPS, values)
        return tuple(sorted(float(f"{x:.6g}") for value in clamps for x in value.constants))

    parting = scene.parting
    bounds = bounds_of(parting.theirs, scene.theirs), bounds_of(parting.ours, scene.ours)
    if any(map(any, bounds)) and bounds[0] != bounds[1]:
        said = (f"clamps at {_listed(one)}" if one else "does not clamp" for one in bounds)
        yield ", and ".join(map(" ".join, zip(scene.sides, said, strict=True)))


def _constants(scene: Scene) -> Iterator[str]:
    theirs, ours = (one.constants for one in scene.culprits)
    if scene.are_alike and len(theirs) == len(ours) == 1 and not math.isclose(*theirs, *ours):
        operation, (one, other) = scene.culprits[0].operation, scene.sides
        is_small = operation == "add" and max(*theirs, *ours) <= 1e-2
        kind = "the epsilon" if is_small else f"the constant of this {operation}"
        if is_small or not _has_split_its_factor(scene):
            yield f"{kind} is {_listed(theirs)} in {one} and {_listed(ours)} in {other}"


def _has_split_its_factor(scene: Scene) -> bool:
    """Then the two constants belong to different values, as in PyTorch's own attention."""
    return scene.culprits[0].operation != "add" and not factor(*scene.culprits)


def _weight(scene: Scene) -> Iterator[str]:
    theirs, ours = scene.culprits
    if not (scene.are_alike and len(theirs.weights) == 1):
        return
    [name], values = theirs.weights, scene.parting.ours.values
    is_whole = math.prod(theirs.shape) == math.prod(ours.shape)  # And no device's partial sum.
    tensor = on_host(scene.weights[name]).astype(np.float32)
    for number in ours.parents:
        array = scene.our_arrays.get(number)
        if array is not None and array.size == tensor.size and not values[number].varies:
            held = sketch_of(array)
            if any(_same(sketch_of(tensor + shift), held) for shift in (1, -1)):
                yield f"one side multiplies by {name} and the other by 1 + {name}"
            elif held is not None and not _same(sketch_of(tensor), held):
                yield f"the port's weight holds other numbers than {name}"
            elif held is not None and theirs.operation in PRODUCTS and is_whole:
                yield f"{name} or its input has its numbers in another order, as if transposed"


def _factor(scene: Scene) -> Iterator[str]:
    theirs, ours = scene.parting.theirs.values, scene.parting.ours.values
    for there in scene.theirs[:4]:
        ratios = [factor(theirs[there], ours[here]) for here in scene.ours[:3]]
        if ratios := [ratio for ratio in ratios if ratio]:
            value = "value is" if there == scene.theirs[0] else f"next {theirs[there].operation} is"
            yield f"{scene.sides[0]}'s {value} {ratios[-1]:.5g} times {scene.sides[1]}'s"


def _mask(scene: Scene) -> Iterator[str]:
    array = scene.their_arrays.get(scene.parting.there)
    if array is not None and (array <= MASKED).any():
        yield "a mask enters here, and the two sides mask other positions or score them otherwise"


def _table(scene: Scene) -> Iterator[str]:
    values = scene.parting.theirs.values
    for value in (values[index] for index in scene.theirs[:4]):
        if value.operation in PRODUCTS:
            return
        for index in value.parents:
            array = scene.their_arrays.get(index)
            if array is None or values[index].varies or len(np.unique(array)) <= 4:
                continue
            if looks_like_waves(torch.from_numpy(array)):
                yield "sines and cosines enter here; compare their positions, base and pairing"


def _same(one: Sketch | None, other: Sketch | None) -> bool:
    if one is None or other is None:
        return False
    return bool(np.linalg.norm(one.blocks - other.blocks) < 4e-6 * np.linalg.norm(one.blocks))


def _listed(numbers: tuple[float, ...]) -> str:
    return " and ".join(f"{number:.6g}" for number in numbers)
