"""How a weight's first values are drawn."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from minillm_jax._model.config import ModelConfig
from minillm_jax._sharding import Axes

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Draw:
    """It stands in for the weight until that is drawn, so a blank model takes no memory."""

    shape: Shape
    kind: Literal["constant", "normal", "uniform"]
    scale: float
    """The constant, the standard deviation, or the bound."""

    dtype = jnp.dtype("float32")

    @classmethod
    def matrix(cls, config: ModelConfig, shape: Shape, *, residual: bool = False) -> "Draw":
        if config.init == "pico":
            return cls(shape, "uniform", shape[1] ** -0.5)
        return cls(shape, "normal", 0.02 / (math.sqrt(2 * config.n_layers) if residual else 1))

    def sample(
        self, key: PRNGKeyArray, index: int = 0, sharding: jax.sharding.Sharding | None = None
    ) -> Array:
        """The same values on any mesh, each made where it will live."""
        return _sampler(self, sharding)(key, index)

    def parameter(self, axes: Axes | None, rngs: nnx.Rngs | None) -> nnx.Param:
        """Blank if there is no `rngs`."""
        return nnx.Param(self if rngs is None else self.sample(rngs.params()), axes=axes)


@functools.cache
def _sampler(draw: Draw, sharding: jax.sharding.Sharding | None) -> jax.stages.Wrapped:
    def sample(key: PRNGKeyArray, index: int) -> Array:
        key = jax.random.fold_in(key, index)
        if draw.kind == "normal":
            return draw.scale * jax.random.normal(key, draw.shape, jnp.float32)
        if draw.kind == "uniform":
            return jax.random.uniform(key, draw.shape, jnp.float32, -draw.scale, draw.scale)
        return jnp.full(draw.shape, draw.scale, jnp.float32)

    return jax.jit(sample, out_shardings=sharding)
