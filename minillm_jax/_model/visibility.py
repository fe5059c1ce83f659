"""Which positions each position may attend to: the one description that every kernel takes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Visibility(NamedTuple):
    causal: bool = True
    window: int | None = None
    """A position sees those that are fewer than this many places away, itself included."""
    segments: Int[Array, "batch time"] | None = None
    """A position sees only those with the same number."""

    def in_reach(
        self, reader: Int[Array, "*#shape"], source: Int[Array, "*#shape"]
    ) -> Bool[Array, "*shape"]:
        """Whether one place can see another, segments aside."""
        seen = reader >= source
        if not self.causal:
            seen = jnp.ones_like(seen)
        return seen if self.window is None else seen & (abs(reader - source) < self.window)

    def mask(self, time: int) -> Bool[Array, "#batch time time"]:
        places = jnp.arange(time)
        seen = self.in_reach(places[:, None], places[None])[None]
        if self.segments is None:
            return seen
        return seen & (self.segments[:, :, None] == self.segments[:, None, :])
