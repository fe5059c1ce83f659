"""Rotary position embeddings."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm_jax._model.config import ModelConfig, RopeScaling

Rotation = tuple[Float[Array, "#batch time 1 half"], Float[Array, "#batch time 1 half"]]


@dataclass(frozen=True)
class Rope:
    head_dim: int
    theta: float
    scaling: RopeScaling | None = None

    @classmethod
    def of(cls, config: ModelConfig) -> "Rope":
        return cls(config.head_dim, config.rope_theta, config.rope_scaling)


def frequencies(rope: Rope, dtype: type = np.float32) -> Float[np.ndarray, " half"]:
    """Radians per position. Rounded where PyTorch rounds, since position multiplies any error."""
    exponents = np.arange(0, rope.head_dim, 2, dtype=dtype) / rope.head_dim
    rates = 1 / (rope.theta ** exponents.astype(np.float64)).astype(dtype)
    scaling = rope.scaling
    if scaling is None:
        return rates
    if scaling.kind == "linear":
        return rates / scaling.factor
    turns = scaling.original_context_len / (2 * math.pi / rates)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
    return (1 - kept) * rates / scaling.factor + kept * rates


def rotation_at(rope: Rope, positions: Int[Array, "#batch time"]) -> Rotation:
    angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies(rope)[None, None, None]
    return jnp.cos(angles), jnp.sin(angles)


@jax.named_scope("rope")
def rotate(
    x: Float[Array, "batch time heads dim"], rotation: Rotation
) -> Float[Array, "batch time heads dim"]:
    cos, sin = rotation
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)
