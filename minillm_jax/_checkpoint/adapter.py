"""LoRA's factors at rest, and the weights that they make with their base."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray

A, B, KERNEL = ".lora_a", ".lora_b", ".kernel"
TRAINED_ROWS = "trained_rows"
"""The part of a module that holds the changes to some tokens' rows."""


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
    token_ids: Sequence[int]
    rows: Lazy
    """What those tokens' rows have learnt, by the table that it is added to."""

    def merged(self) -> Lazy:
        def add(change: LazyArray, table: np.ndarray) -> np.ndarray:
            table = table.copy()
            table[rows_of(table.shape, change.shape, self.token_ids)] += change.read()
            return table

        weights = merged(self.weights, self.factors)
        return weights | {
            n: weights[n].map(functools.partial(add, x)) for n, x in self.rows.items()
        }


def rows_of(table: Shape, change: Shape, ids: Sequence[int]) -> tuple[Any, ...]:
    """The index of some tokens in a table, which in a kernel of Flax's has them as columns."""
    return (np.array(ids),) if change[1] == table[1] else (slice(None), np.array(ids))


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
    rows = {name: weights[key] for name in weights if (key := f"{TRAINED_ROWS}.{name}") in weights}
    own |= {f"{TRAINED_ROWS}.{name}" for name in rows}
    base = {name: weight for name, weight in weights.items() if name not in own}
    return Adapter(factors, init, base, settings.get("trained_token_ids") or (), rows)


def _turned(factor: LazyArray) -> LazyArray:
    return LazyArray(factor.shape[::-1], factor.dtype, lambda: factor.read().T)


def merged(base: Lazy, factors: Mapping[str, Factors]) -> Lazy:
    """All in float32, since bfloat16 would round much of a small change away."""

    def add(factors: Factors, weight: np.ndarray) -> np.ndarray:
        a, b = (factor.astype(np.float32).read() for factor in factors[:2])
        return weight + np.float32(factors.scale) * (b @ a)

    wide = {name: weight.astype(np.float32) for name, weight in base.items()}
    return wide | {name: wide[name].map(functools.partial(add, x)) for name, x in factors.items()}
