"""One transformer block and its parts. Each takes its weights by their stored names."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._model.attention import Segments, causal_attention, plain_attention
from minillm_jax._model.cache import LayerCache
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.linear import linear
from minillm_jax._model.rope import Rotation, rotate

Hidden = Float[Array, "batch time d_model"]


class Context(NamedTuple):
    """What all the layers of one forward pass share."""

    run: Execution
    rotation: Rotation
    segments: Segments | None = None
    dropout: Dropout = Dropout()
    slot: int | Int[Array, ""] = 0
    """Where in the KV cache these tokens go."""
    visible: Bool[Array, "batch time capacity"] | None = None
    """Which slots of the KV cache they read. None when they are its first tokens."""


class Linear(nnx.Module):
    def __init__(self, weights: Mapping[str, Array], name: str, *axes: str) -> None:
        self.axes = axes
        self.weight = nnx.Param(weights[name])
        self.bias = nnx.Param(weights[f"{name}_bias"]) if f"{name}_bias" in weights else None

    def __call__(
        self, x: Float[Array, "batch time in"], run: Execution
    ) -> Float[Array, "batch time out"]:
        y = linear(run, x.reshape(-1, x.shape[-1]), self.weight[...], self.axes)
        y = checkpoint_name(y, "projection").reshape(*x.shape[:2], -1)
        return y if self.bias is None else y + self.bias[None, None].astype(y.dtype)


class RMSNorm(nnx.Module):
    """Casts back before it scales, as the originals do and `nnx.RMSNorm` does not."""

    def __init__(self, weight: Float[Array, " dim"], eps: float) -> None:
        self.weight = nnx.Param(weight)
        self.eps = eps

    def __call__(self, x: Float[Array, "*rest dim"]) -> Float[Array, "*rest dim"]:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * jnp.broadcast_to(self.weight[...].astype(x.dtype), x.shape)


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Mapping[str, Array]) -> None:
        self.head_dim = config.head_dim
        self.q = Linear(weights, "attention.q", "heads", "model")
        self.k = Linear(weights, "attention.k", "heads", "model")
        self.v = Linear(weights, "attention.v", "heads", "model")
        self.out = Linear(weights, "attention.out", "model", "heads")
        self.qk_norm = config.qk_norm
        if config.qk_norm:
            self.q_norm = RMSNorm(weights["attention.q_norm"], config.norm_eps)
            self.k_norm = RMSNorm(weights["attention.k_norm"], config.norm_eps)

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None = None
    ) -> tuple[Hidden, LayerCache | None]:
        run, (batch, time, _) = context.run, x.shape
        q, k, v = (
            project(x, run).reshape(batch, time, -1, self.head_dim)
            for project in (self.q, self.k, self.v)
        )
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        if cache is not None:
            cache = cache.write(k, v, context.slot)
        if cache is None or context.visible is None:
            mixed = causal_attention(q, k, v, context.segments, context.dropout, run)
        else:
            mixed = plain_attention(q, *cache, context.visible, context.dropout, run)
        return self.out(mixed.reshape(batch, time, -1), run), cache


class SwiGLU(nnx.Module):
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.gate = Linear(weights, "ffn.gate", "ffn", "model")
        self.up = Linear(weights, "ffn.up", "ffn", "model")
        self.down = Linear(weights, "ffn.down", "model", "ffn")

    @jax.named_scope("ffn")
    def __call__(self, x: Hidden, run: Execution) -> Hidden:
        return self.down(jax.nn.silu(self.gate(x, run)) * self.up(x, run), run)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, weights: Mapping[str, Array]) -> None:
        self.attention_norm = RMSNorm(weights["attention_norm"], config.norm_eps)
        self.attention = Attention(config, weights)
        self.ffn_norm = RMSNorm(weights["ffn_norm"], config.norm_eps)
        self.ffn = SwiGLU(weights)

    def __call__(
        self, x: Hidden, context: Context, cache: LayerCache | None = None
    ) -> tuple[Hidden, LayerCache | None]:
        run, dropout = context.run, context.dropout
        attended, cache = self.attention(
            self.attention_norm(x), context._replace(dropout=dropout.at(0)), cache
        )
        x += dropout.at(1)(attended).astype(x.dtype)
        x += dropout.at(2)(self.ffn(self.ffn_norm(x), run)).astype(x.dtype)
        return run.shard(x, "batch"), cache
