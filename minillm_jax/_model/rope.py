"""Rotary position embeddings."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm_jax._model.config import ModelConfig, layer_windows, layers_with_rope
from minillm_jax._model.rope_scaling import Rates, RopeScaling, amplitude, slowed, turning_point

Rotation = tuple[Float[Array, "#batch time 1 half"], Float[Array, "#batch time 1 half"]]


@dataclass(frozen=True)
class Rope:
    head_dim: int
    theta: float
    scaling: RopeScaling | None = None
    still: int = 0
    """How many of a head's last dimensions do not turn."""

    @classmethod
    def of(cls, config: ModelConfig, layer: int | None = None) -> "Rope":
        """Without a layer, the one that the config's plain fields describe."""
        dim = config.head_dim
        still = dim - (config.rope_dim or dim)
        if layer is not None and not layers_with_rope(config)[layer]:
            return cls(dim, config.rope_theta, None, dim)
        if layer is not None and layer_windows(config)[layer] and config.window_rope_theta:
            return cls(dim, config.window_rope_theta, None, still)
        return cls(dim, config.rope_theta, config.rope_scaling, still)


def paired_rows(rows: int, config: ModelConfig, to_halves: bool) -> np.ndarray:
    """The rows of queries or keys in RoPE's other pairing. Those that do not turn stay."""
    turning = config.rope_dim or config.head_dim
    order = np.arange(rows).reshape(-1, config.head_dim)
    order[:, :turning] = order[:, pairing_order(turning, turning, to_halves)]
    return order.ravel()


def pairing_order(rows: int, head_dim: int, to_halves: bool) -> np.ndarray:
    """Within each head: the evens and then the odds, or the reverse of that."""
    pairs = (head_dim // 2, 2) if to_halves else (2, head_dim // 2)
    return np.arange(rows).reshape(-1, *pairs).swapaxes(1, 2).ravel()


def frequencies(rope: Rope, dtype: type = np.float32, is_long: bool = False) -> Rates:
    """Radians per position. Rounded where PyTorch rounds, since position multiplies any error."""
    dim = rope.head_dim - rope.still
    exponents = np.arange(0, dim, 2, dtype=dtype) / dim
    periods: Rates = (rope.theta ** exponents.astype(np.float64)).astype(dtype)
    return slowed(rope.scaling, periods, rope.theta, is_long) if rope.scaling else 1 / periods


def rotation_at(rope: Rope, positions: Int[Array, "#batch time"]) -> Rotation:
    rates: Array | Rates = frequencies(rope)
    if point := turning_point(rope.scaling):
        rates = jnp.where(positions.max() >= point, frequencies(rope, is_long=True), rates)
    angles = positions.astype(jnp.float32)[:, :, None, None] * rates[None, None, None]
    cos, sin, size = jnp.cos(angles), jnp.sin(angles), amplitude(rope.scaling)
    return (cos, sin) if size == 1 else (cos * size, sin * size)


@jax.named_scope("rope")
def rotate(
    x: Float[Array, "batch time heads dim"], rotation: Rotation
) -> Float[Array, "batch time heads dim"]:
    cos, sin = rotation
    ends = [end for end in (cos.shape[-1], 2 * cos.shape[-1]) if end < x.shape[-1]]
    first, second, *still = jnp.split(x.astype(jnp.float32), ends, axis=-1)
    turned = [first * cos - second * sin, first * sin + second * cos]
    return jnp.concatenate(turned + still, axis=-1).astype(x.dtype)
