"""The weights that had no effect on the outputs."""

import contextlib
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from bridge._compare.gradients import torch_gradients
from bridge._compare.reference import Reference
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.outputs import ruled_out
from bridge._compare.sides.torch_side import Original
from bridge._compare.trace.values import Values, ancestors
from minillm_jax._base.errors import InputError

FAINT = 1e-5
"""A weight whose replacement would move the outputs by less than this hides in their tolerance."""
SMALLEST_SIZE = 0.02
"""What a weight of zeros is taken to be replaced by."""


def idle_weights(
    original: Original, inputs: Inputs, reference: Reference, values: Values, ends: Collection[int]
) -> tuple[set[str], set[str]]:
    """Those that no token met, such as an expert's, and those that were used to no effect."""
    wanted = ancestors(values, ends)
    used = {name for index in wanted for name in values[index].weights}
    filters = {name for x in values.values() if x.operation == "convolution" for name in x.weights}
    parameters = {name: original.weights[name] for name in original.parameters if name in used}
    unmet, faint = {name for name in original.parameters if name not in used}, set()
    outputs = (np.where(ruled_out(x), 0, x).astype(np.float32) for x in reference.expected.values())
    sizes = dict(zip(reference.expected, map(np.linalg.norm, outputs), strict=True))
    directions = reference.directions(np.random.default_rng(0))

    def measure(name: str, gradient: Tensor) -> Tensor:
        weight = parameters[name].detach()
        size = max(float(weight.norm()) / weight.numel() ** 0.5, SMALLEST_SIZE)
        if float(gradient.norm()) * size < FAINT:
            faint.add(name)
        elif gradient.ndim == 3 and min(gradient.shape) > 1 and name not in filters:
            silent = torch.nonzero(~gradient.flatten(1).any(1)).flatten().tolist()
            unmet.update(f"{name}[{index}]" for index in silent)
        return gradient.new_zeros(()).expand_as(gradient)  # Which frees its memory.

    with contextlib.suppress(InputError, RuntimeError):  # Not every module has a backward pass.
        relative = {pair: way / (sizes[pair] or 1) for pair, way in directions.items()}
        torch_gradients(original, parameters, inputs, relative, measure)
    return unmet, faint
