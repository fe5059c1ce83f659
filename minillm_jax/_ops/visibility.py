"""What each position may attend to, and how strongly: the one description that kernels take."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Visibility(NamedTuple):
    causal: bool = True
    window: int | None = None
    """A position sees those that are fewer than this many places away, itself included."""
    segments: Int[Array, "batch time"] | None = None
    """A position sees only those with the same number."""
    cap: float | None = None
    """What no score's size exceeds."""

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


def capped(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def slope_of_cap(y: Float[Array, "*shape"], cap: float) -> Float[Array, "*shape"]:
    """Where `capped` gives `y`. It is 0 at a value that has been masked since."""
    return 1 - jnp.square(jnp.maximum(y / cap, -1))
