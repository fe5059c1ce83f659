"""Weights and inputs on which a wrong port would agree too."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bridge._compare.sides.drawn import context_of, window_of
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.torch_side import Original
from minillm_jax._base.errors import some_of

SHORT = 64
LATER_POSITIONS = "later positions"


class BlindSpot(NamedTuple):
    subject: str
    sentence: str


ONE_ROW = BlindSpot(
    "several rows", "One side takes only one row, so a port that mixes rows would agree too."
)


def of_weights(original: Original) -> Iterator[BlindSpot]:
    if flat := [*_flat_weights(original)]:
        yield BlindSpot(
            f"{some_of(flat, 2)} (each one number repeated)",
            f"{some_of(flat, 3)}: each is one number repeated, as fresh norms and biases are, so "
            "a port that drops or misuses them would agree too. Give randomize=True (--randomize) "
            "to check with random weights as well.",
        )


def of_inputs(original: Original, inputs: Inputs) -> Iterator[BlindSpot]:
    if ids := [array for array in inputs.ids if array.ndim > 1]:
        length = max(array.shape[-1] for array in ids)
        window, context = window_of(original), context_of(original)
        if length < min(context or SHORT, SHORT) or length <= (window or 0) < (context or np.inf):
            beyond = f", such as its window of {window}" if window and length <= window else ""
            yield BlindSpot(
                LATER_POSITIONS,
                f"A sequence of {length} is too short to show faults of later positions{beyond}. "
                "Give a longer one.",
            )
    for name, array in original.by_name(inputs).items():
        if isinstance(array, np.ndarray) and array.size > 1 and array.min() == array.max():
            yield BlindSpot(
                name, f"{name} is one number repeated, which hides faults in its use; vary it."
            )


def interchangeable(original: Original) -> Iterator[BlindSpot]:
    """What random weights cannot show either, since they come by a mapping found for the port."""
    flat = _flat_weights(original)
    counts = Counter(flat.values())
    if alike := [name for name, contents in flat.items() if counts[contents] > 1]:
        yield BlindSpot(
            "your conversion of weights that are equal",
            f"{some_of(alike, 3)}: some hold the same numbers, so no check can tell whether your "
            "conversion swaps them. Convert with bridge.match, or check trained weights.",
        )


def _flat_weights(original: Original) -> dict[str, tuple[int, float]]:
    """Each one's size and its one number."""
    return {
        name: (weight.numel(), weight.amin().item())
        for name, weight in original.module.named_parameters()
        if weight.numel() > 1 and weight.amin() == weight.amax()
    }
