"""LoRA's factors at rest, and the weights that they make with their base."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray

A, B, KERNEL = ".lora_a", ".lora_b", ".kernel"


class Factors(NamedTuple):
    """They add scale * b @ a to a matrix."""

    a: LazyArray
    b: LazyArray
    scale: float


class Adapter(NamedTuple):
    factors: dict[str, Factors]
    """By the matrix that they change."""
    base: str | None
    """What `--init` named."""
    weights: Lazy
    """The weights that it was trained on."""


def split_off(weights: Lazy, settings: Mapping[str, Any], init: str | None) -> Adapter:
    """A LoRA run's weights as its adapter and its base."""
    scale = settings["lora_alpha"] / settings["lora_rank"]
    factors = {
        name: Factors(weights[name + A], weights[name + B], scale)
        for name in weights
        if name + A in weights
    }
    own = {name + ending for name in factors for ending in (A, B)}
    for layer in (name.removesuffix(KERNEL) for name in weights if name.endswith(KERNEL)):
        if layer + A in weights:  # Flax's matrix is (in, out).
            factors[layer + KERNEL] = Factors(
                _turned(weights[layer + B]), _turned(weights[layer + A]), scale
            )
            own |= {layer + A, layer + B}
    base = {name: weight for name, weight in weights.items() if name not in own}
    return Adapter(factors, init, base)


def _turned(factor: LazyArray) -> LazyArray:
    return LazyArray(factor.shape[::-1], factor.dtype, lambda: factor.read().T)


def merged(base: Lazy, factors: Mapping[str, Factors]) -> Lazy:
    """All in float32, since bfloat16 would round much of a small change away."""

    def add(factors: Factors, weight: np.ndarray) -> np.ndarray:
        a, b = (factor.astype(np.float32).read() for factor in factors[:2])
        return weight + np.float32(factors.scale) * (b @ a)

    wide = {name: weight.astype(np.float32) for name, weight in base.items()}
    return wide | {name: wide[name].map(functools.partial(add, x)) for name, x in factors.items()}
