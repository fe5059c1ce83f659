"""The padding that a mask among the inputs marks. Nobody reads the outputs there."""

import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.torch_side import Original

REAL = {"attention_mask": 1, "key_padding_mask": 0}
"""What these have on a real token, by transformers' and PyTorch's conventions."""


class Mask(NamedTuple):
    name: str
    array: np.ndarray
    real: int
    """Its value on a real token."""

    @property
    def tokens(self) -> Bool[np.ndarray, "batch time"]:
        return self.array == self.real

    def marking(self, tokens: np.ndarray, inputs: Inputs) -> Inputs:
        """The inputs, with this mask marking other tokens as real."""
        marks = np.where(tokens, self.real, 1 - self.real).astype(self.array.dtype)
        return inputs.map(lambda array: marks if array is self.array else array)

    def unpadded(self, inputs: Inputs) -> Inputs:
        return self.marking(np.ones_like(self.tokens), inputs)


def masks_among(original: Original, inputs: Inputs) -> list[Mask]:
    found = (_as_a_mask(name, value) for name, value in original.by_name(inputs).items())
    return [mask for mask in found if mask]


def mask_of_the_outputs(original: Original, inputs: Inputs) -> Mask | None:
    """None unless it marks some padding. With a decoder, only the decoder's own counts."""
    decoders = [name for name in original.by_name(inputs) if name.startswith(("decoder", "tgt"))]
    masks = [one for one in masks_among(original, inputs) if one.name in decoders or not decoders]
    return masks[0] if len(masks) == 1 and not masks[0].tokens.all() else None


def _as_a_mask(name: str, array: Any) -> Mask | None:
    if not (re.search(r"(^|_)mask$", name) and isinstance(array, np.ndarray) and array.ndim == 2):
        return None
    stated = [real for ending, real in REAL.items() if name.endswith(ending)]
    # Under any other name, only a row without padding tells which value marks it.
    whole_rows = {int(row[0] != 0) for row in array if row.min() == row.max()}
    if not stated and (len(whole_rows) != 1 or len(array) == array.shape[1]):
        return None
    mask = Mask(name, array, (stated or [*whole_rows])[0])
    runs = (np.diff(mask.tokens.astype(int), prepend=0) == 1).sum(1)
    return mask if np.isin(array, (0, 1)).all() and runs.max() == 1 else None
