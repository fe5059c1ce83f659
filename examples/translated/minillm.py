"""GPT, translated from PyTorch to Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx

THETA = 10000.0
D_MODEL = 128
EPS = 1e-06
N_HEADS = 4
HIDDEN = 384
VOCAB_SIZE = 2048
N_LAYERS = 3
CONTEXT_LEN = 256


class DotProductAttention(nnx.Module):
    """On [batch, heads, time, dim]. A trainer may put its own kernel in `attention_fn`."""

    def __init__(self, is_causal: bool, window: int | None, scale: float | None = None) -> None:
        self.is_causal, self.window, self.scale = is_causal, window, scale
        self.attention_fn = jax.nn.dot_product_attention

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        window = (self.window - 1, 0) if self.window else None
        mixed = self.attention_fn(
            q, k, v, is_causal=self.is_causal, local_window_size=window, scale=self.scale
        )
        return mixed.swapaxes(1, 2)


def rotate_pairs(x: jax.Array) -> jax.Array:
    _, time, _, dim = x.shape
    steps = jnp.arange(0, dim, 2, dtype=jnp.float32)
    positions = jnp.arange(time)
    angles = positions[:, None, None] * jnp.reciprocal(THETA ** (steps / dim))
    even, odd = jnp.unstack(x.reshape(*x.shape[:3], -1, 2), axis=4)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jax.lax.collapse(jnp.stack([cos * even - sin * odd, sin * even + cos * odd], axis=4), 3)


class Norm(nnx.Module):
    def __init__(self) -> None:
        self.weight = nnx.Param(jnp.ones(D_MODEL))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.weight[...] * (x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + EPS))


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.qkv = nnx.Linear(D_MODEL, 3 * D_MODEL, use_bias=False, rngs=rngs)
        self.proj = nnx.Linear(D_MODEL, D_MODEL, use_bias=False, rngs=rngs)
        self.attend = DotProductAttention(is_causal=True, window=None)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.qkv(x)
        q, k, v = jnp.unstack(x.reshape(*x.shape[:2], 3, N_HEADS, -1), axis=2)
        mixed = self.attend(
            rotate_pairs(q).swapaxes(1, 2), rotate_pairs(k).swapaxes(1, 2), v.swapaxes(1, 2)
        )
        return self.proj(jax.lax.collapse(mixed.swapaxes(1, 2), 2))


class FeedForward(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.w_gate = nnx.Linear(D_MODEL, HIDDEN, use_bias=False, rngs=rngs)
        self.w_up = nnx.Linear(D_MODEL, HIDDEN, use_bias=False, rngs=rngs)
        self.w_down = nnx.Linear(HIDDEN, D_MODEL, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate = jax.nn.silu(self.w_gate(x))
        return self.w_down(gate * self.w_up(x))


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm1 = Norm()
        self.attn = Attention(rngs=rngs)
        self.norm2 = Norm()
        self.ffn = FeedForward(rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.norm1(x))
        return x + self.ffn(self.norm2(x))


class GPT(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCAB_SIZE, D_MODEL, rngs=rngs)
        self.blocks = nnx.List([Layer(rngs=rngs) for _ in range(N_LAYERS)])
        self.norm = Norm()

    def __call__(self, idx: jax.Array) -> jax.Array:
        if idx.ndim != 2:
            raise ValueError("idx must have 2 axes.")
        if idx.shape[1] > CONTEXT_LEN:
            raise ValueError(
                "At these sizes PyTorch stops, or takes another way (minillm.py, line 95)."
            )
        x = self.embed(idx)
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x))


def build(rngs: nnx.Rngs) -> GPT:
    """With fresh weights, in train() mode. The translated ones are in weights/."""
    return GPT(rngs=rngs)
