"""Dropout that is a pure function of a key, so that a resumed run draws the same masks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray


class Dropout(NamedTuple):
    rate: float = 0.0
    key: PRNGKeyArray | None = None
    place: tuple[int, ...] = ()
    """The numbers that went into the key, for a kernel that takes its seed as a constant."""

    @property
    def active(self) -> bool:
        return self.key is not None and self.rate > 0

    def at(self, site: int | Int[Array, ""]) -> "Dropout":
        """Independent masks for one numbered place."""
        if self.key is None:
            return self
        place = (*self.place, site) if isinstance(site, int) else self.place
        return Dropout(self.rate, jax.random.fold_in(self.key, site), place)

    def __call__(self, x: Array) -> Array:
        if self.key is None or self.rate == 0:
            return x
        kept = jax.random.bernoulli(self.key, 1 - self.rate, x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0)
