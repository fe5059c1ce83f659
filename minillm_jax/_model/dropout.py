"""Dropout that is a pure function of a key, so that a resumed run draws the same masks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray


class Dropout(NamedTuple):
    rate: float = 0.0
    key: PRNGKeyArray | None = None

    @property
    def active(self) -> bool:
        return self.key is not None and self.rate > 0

    def at(self, site: int | Int[Array, ""]) -> "Dropout":
        """Independent masks for one numbered place."""
        return self if self.key is None else Dropout(self.rate, jax.random.fold_in(self.key, site))

    def __call__(self, x: Array) -> Array:
        if self.key is None or self.rate == 0:
            return x
        kept = jax.random.bernoulli(self.key, 1 - self.rate, x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0)
