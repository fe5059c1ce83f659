"""Other inputs and weights, each meant to reach something that the check has not."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bridge._compare.coverage.gates import Gate
from bridge._compare.sides.drawn import lengthened, redrawn, window_of
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.padding import Mask, masks_among
from bridge._compare.sides.torch_side import Original, telling_weights
from bridge._compare.sides.tree import is_float
from minillm_jax._base.errors import some_of

INPUT_SCALES = (8, 64, 1024, 1 / 64, -1)
LARGEST_FACTOR = 1e4


@dataclass(frozen=True)
class Trial:
    words: str
    """Completes "with ..."."""
    inputs: Inputs
    weights: Callable[[], Mapping[Tensor, Tensor]] | None = None
    is_random: bool = False
    """Whether all its weights are."""


def scaled_inputs(inputs: Inputs) -> Iterator[Trial]:
    """Not masks or counts, which are floats that hold whole numbers."""

    def is_measured(array: np.ndarray) -> bool:
        return is_float(array) and bool((array != np.round(array)).any())

    for scale in INPUT_SCALES if any(map(is_measured, inputs.arrays)) else ():
        arrays = [(x * scale).astype(x.dtype) if is_measured(x) else x for x in inputs.arrays]
        yield Trial(f"the inputs multiplied by {scale:g}", inputs.holding(arrays))


def scaled_weights(
    original: Original, inputs: Inputs, names: list[str], factor: float
) -> Iterator[Trial]:
    weights = [original.weights[name] for name in names if name in original.parameters]
    if weights and 1 / LARGEST_FACTOR < abs(factor) < LARGEST_FACTOR:
        for scale in (
            float(f"{x:.2g}") for x in (factor, factor * 4 if abs(factor) > 1 else -factor)
        ):
            scaled = {weight: weight.detach() * scale for weight in weights}
            yield Trial(f"{some_of(names, 2)} multiplied by {scale:g}", inputs, scaled.copy)


def longer(original: Original, inputs: Inputs, random: np.random.Generator) -> Iterator[Trial]:
    time, window = inputs.length, window_of(original)
    for length in [window + 32] if window and window >= time else [4 * time, 1056]:
        if made := lengthened(original, inputs, length, random):
            yield Trial(f"longer inputs, of {made}", made)


def padded(original: Original, inputs: Inputs, mask: Mask) -> Iterator[Trial]:
    count = max(mask.array.shape[1] // 4, 1)
    for end, span in (("right", slice(-count, None)), ("left", slice(count))):
        tokens = np.ones_like(mask.tokens)
        tokens[-1, span] = False
        marked = mask.marking(tokens, inputs)
        if (mask.name, mask.real) in [
            (one.name, one.real) for one in masks_among(original, marked)
        ]:
            yield Trial(f"{end} padding in {mask.name}", marked)


def with_the_id(inputs: Inputs, gate: Gate) -> Iterator[Trial]:
    ids = next((array for array in inputs.ids if array.max() > 1), None)
    if ids is not None and gate.bound is not None:
        planted = ids.copy()
        planted.reshape(-1)[-max(ids.shape[-1] // 4, 1) :] = gate.bound
        changed = inputs.map(lambda array: planted if array is ids else array)
        yield Trial(f"the id {gate.bound:g} at the end of a row", changed)


def other_inputs(inputs: Inputs, random: np.random.Generator) -> Iterator[Trial]:
    first = max(inputs.arrays, key=lambda array: len(np.unique(array)))
    for _ in range(2):
        arrays = [redrawn(x, x.shape, random) if x is first else x for x in inputs.arrays]
        yield Trial("other random inputs", inputs.holding(arrays))


def random_weights(original: Original, inputs: Inputs, seed: int) -> Trial:
    return Trial("random weights", inputs, lambda: telling_weights(original, seed), True)
