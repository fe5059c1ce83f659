"""A port of original.py, with other names and shapes. See docs/porting.md."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int


class Layer(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.first_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.second_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time width"]:
        x += self.attention(self.first_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        hidden = jax.nn.gelu(self.up(self.second_norm(x)), approximate=False)
        return x + self.down(hidden)


class Port(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 32, heads: int = 4, depth: int = 3) -> None:
        self.tokens = nnx.Embed(256, width, rngs=rngs)
        self.positions = nnx.Embed(128, width, rngs=rngs)
        self.layers = nnx.List(Layer(width, heads, rngs) for _ in range(depth))
        self.last_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids: Int[Array, "batch time"]) -> Float[Array, "batch time vocab"]:
        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return self.tokens.attend(self.last_norm(x))
