"""GPT2LMHeadModel, translated from PyTorch to Flax NNX."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

N_EMBD = 8
RESID_PDROP = 0.1
ATTENTION_DROPOUT = 0.1
N_HEAD = 2
HEAD_DIM = N_EMBD // N_HEAD
LAYER_NORM_EPSILON = 1e-05
VOCAB_SIZE = 11
N_POSITIONS = 16
EMBD_PDROP = 0.1
N_LAYER = 2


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


class MaskedAttention(DotProductAttention):
    """Also takes dropout, a cap, values of another width, and a mask that is True or is added."""

    def __init__(
        self,
        is_causal: bool,
        window: int | None,
        dropout: float,
        rngs: nnx.Rngs,
        scale: float | None = None,
        cap: float | None = None,
    ) -> None:
        super().__init__(is_causal, window, scale)
        self.dropout, self.cap = nnx.Dropout(dropout, rngs=rngs), cap

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None
    ) -> jax.Array:
        drops = self.dropout.rate > 0 and not self.dropout.deterministic
        if mask is None and not drops and not self.cap and q.shape[-1] == v.shape[-1]:
            return super().__call__(q, k, v)
        k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        scores = self.cap * jnp.tanh(scores / self.cap) if self.cap else scores
        if mask is not None:
            scores += jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else mask
        if self.is_causal:
            behind = jnp.arange(q.shape[2])[:, None] - jnp.arange(k.shape[2])
            seen = (behind >= 0) & (behind < (self.window or q.shape[2]))
            scores = jnp.where(seen, scores, -jnp.inf)
        sees_nothing = jnp.isneginf(scores).all(axis=-1, keepdims=True)
        weights = jax.nn.softmax(jnp.where(sees_nothing, 0, scores)) * ~sees_nothing
        return self.dropout(weights) @ v


class GPT2Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_attn = nnx.Linear(N_EMBD, 3 * N_EMBD, rngs=rngs)
        self.c_proj = nnx.Linear(N_EMBD, N_EMBD, rngs=rngs)
        self.resid_dropout = nnx.Dropout(RESID_PDROP, rngs=rngs)
        self.attend = MaskedAttention(
            is_causal=True, window=None, dropout=ATTENTION_DROPOUT, rngs=rngs
        )

    def __call__(self, hidden_states: jax.Array) -> jax.Array:
        query_states, key_states, value_states = jnp.split(self.c_attn(hidden_states), 3, axis=2)
        batch, length, _ = key_states.shape
        key_states = key_states.reshape(batch, length, -1, HEAD_DIM).swapaxes(1, 2)
        value_states = value_states.reshape(batch, length, -1, HEAD_DIM).swapaxes(1, 2)
        query_states = query_states.reshape(batch, length, -1, HEAD_DIM).swapaxes(1, 2)
        attn_output = self.attend(query_states, key_states, value_states)
        attn_output = attn_output.swapaxes(1, 2)
        attn_output = attn_output.reshape(batch, length, -1)
        attn_output = self.c_proj(attn_output)
        return self.resid_dropout(attn_output)


class NewGELUActivation(nnx.Module):
    def __call__(self, input: jax.Array) -> jax.Array:
        return (
            input * 0.5 * (jnp.tanh((input + input**3.0 * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
        )


class GPT2MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(N_EMBD, 4 * N_EMBD, rngs=rngs)
        self.c_proj = nnx.Linear(4 * N_EMBD, N_EMBD, rngs=rngs)
        self.act = NewGELUActivation()
        self.dropout = nnx.Dropout(RESID_PDROP, rngs=rngs)

    def __call__(self, hidden_states: jax.Array) -> jax.Array:
        hidden_states = self.c_fc(hidden_states)
        hidden_states = self.act(hidden_states)
        hidden_states = self.c_proj(hidden_states)
        return self.dropout(hidden_states)


class GPT2Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(
            N_EMBD, epsilon=LAYER_NORM_EPSILON, use_fast_variance=False, rngs=rngs
        )
        self.attn = GPT2Attention(rngs=rngs)
        self.ln_2 = nnx.LayerNorm(
            N_EMBD, epsilon=LAYER_NORM_EPSILON, use_fast_variance=False, rngs=rngs
        )
        self.mlp = GPT2MLP(rngs=rngs)

    def __call__(self, hidden_states: jax.Array) -> jax.Array:
        residual = hidden_states
        hidden_states = self.ln_1(hidden_states)
        attn_output = self.attn(hidden_states)
        hidden_states = attn_output + residual
        residual = hidden_states
        hidden_states = self.ln_2(hidden_states)
        feed_forward_hidden_states = self.mlp(hidden_states)
        return residual + feed_forward_hidden_states


class GPT2Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(VOCAB_SIZE, N_EMBD, rngs=rngs)
        self.wpe = nnx.Embed(N_POSITIONS, N_EMBD, rngs=rngs)
        self.drop = nnx.Dropout(EMBD_PDROP, rngs=rngs)
        self.h = nnx.List([GPT2Block(rngs=rngs) for _ in range(N_LAYER)])
        self.ln_f = nnx.LayerNorm(
            N_EMBD, epsilon=LAYER_NORM_EPSILON, use_fast_variance=False, rngs=rngs
        )

    def __call__(self, input_ids: jax.Array) -> jax.Array:
        inputs_embeds = self.wte(input_ids)
        position_ids = jnp.arange(inputs_embeds.shape[1])
        position_ids = position_ids[None]
        position_embeds = self.wpe(position_ids)
        hidden_states = inputs_embeds + position_embeds
        hidden_states = self.drop(hidden_states)
        for layer in self.h:
            hidden_states = layer(hidden_states)
        return self.ln_f(hidden_states)


class GPT2LMHeadModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.transformer = GPT2Model(rngs=rngs)

    def __call__(self, input_ids: jax.Array) -> jax.Array:
        if input_ids.ndim != 2:
            raise ValueError("input_ids must have 2 axes.")
        if input_ids.shape[1] > 16:
            raise ValueError("Axis 1 of input_ids must be at most 16.")
        hidden_states = self.transformer(input_ids)
        return self.transformer.wte.attend(hidden_states)


def build(rngs: nnx.Rngs) -> GPT2LMHeadModel:
    """With fresh weights, in train() mode. The translated ones are in weights/."""
    return GPT2LMHeadModel(rngs=rngs)
