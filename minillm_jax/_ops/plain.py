"""What each operation computes, in plain JAX. Every faster form is tested against this file."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._base.types import Activation
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.token_ids import IGNORED_TARGET, Tokens
from minillm_jax._ops.visibility import Visibility, capped

Inputs = Float[Array, "rows in"]
Weight = Float[Array, "out in"]
Order = Literal["oi", "io"]
"""Of a weight's axes. Ours are (out, in), and Flax's own layer has them the other way round."""
Stack = Float[Array, "groups out in"]
Sizes = Int[Array, " groups"]
Outputs = Float[Array, "rows out"]
Vectors = Float[Array, "*rest dim"]
Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch time kv_heads dim"]
KeysByHead = Float[Array, "batch kv_heads source dim"]
Mask = Bool[Array, "#batch time source"]


def embed(table: Weight, tokens: Tokens) -> Float[Array, "batch time d_model"]:
    """An id that no check could see gives NaN, never another token's row."""
    return jnp.asarray(table).at[tokens].get(mode="fill", wrap_negative_indices=False)


def linear(
    execution: Execution,
    x: Inputs,
    weight: Weight,
    out: DTypeLike | None = None,
    order: Order = "oi",
) -> Outputs:
    return execution.einsum(f"ti,{order}->to", x, weight, out)


def grouped_linear(execution: Execution, x: Inputs, weights: Stack, sizes: Sizes) -> Outputs:
    """The first `sizes[0]` rows go through the first weight, and so on. Every row is in a group."""
    x, weights = (one.astype(execution.matmul_dtype) for one in (x, weights))
    precision = "highest" if execution.precision == "float32" else "default"
    return jax.lax.ragged_dot(x, weights.mT, sizes, precision=precision)


def rms_norm(x: Vectors, weight: Float[Array, " dim"], eps: float) -> Vectors:
    """Casts back before it scales, as the originals do and `nnx.RMSNorm` does not."""
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return normed.astype(x.dtype) * jnp.broadcast_to(weight.astype(x.dtype), x.shape)


def gated(activation: Activation, gate: Vectors, up: Vectors) -> Vectors:
    if activation == "silu":
        return jax.nn.silu(gate) * up
    return jax.nn.gelu(gate.astype(jnp.float32)).astype(gate.dtype) * up


def attention(
    q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout, execution: Execution
) -> Queries:
    return masked_attention(q, k, v, visible.mask(q.shape[1]), visible.cap, dropout, execution)


def masked_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    mask: Mask,
    cap: float | None,
    dropout: Dropout,
    execution: Execution,
) -> Queries:
    weights = attention_weights(q, k.swapaxes(1, 2), mask, execution, cap)
    return _weighted_sum(dropout(weights), v.swapaxes(1, 2), execution)


def attention_weights(
    q: Queries, k: KeysByHead, mask: Mask, execution: Execution, cap: float | None = None
) -> Float[Array, "batch heads time source"]:
    batch, time, heads, dim = q.shape
    # Heads go first, and the queries that share a KV head become rows of one matmul.
    rows = q.swapaxes(1, 2).reshape(batch, k.shape[1], -1, dim)
    scores = capped(execution.einsum("bhtd,bhsd->bhts", rows, k, jnp.float32) * dim**-0.5, cap)
    scores = jnp.where(mask[:, None], scores.reshape(batch, heads, time, -1), -jnp.inf)
    return jax.nn.softmax(scores, axis=-1)


def _weighted_sum(
    weights: Float[Array, "batch heads time source"], v: KeysByHead, execution: Execution
) -> Queries:
    batch, heads, time, source = weights.shape
    mixed = execution.einsum("bhts,bhsd->bhtd", weights.reshape(batch, v.shape[1], -1, source), v)
    return mixed.reshape(batch, heads, time, -1).swapaxes(1, 2)


class LayerCache(NamedTuple):
    keys: Float[Array, "batch kv_heads capacity dim"]
    values: Float[Array, "batch kv_heads capacity dim"]

    def write(self, keys: Keys, values: Keys, slot: int | Int[Array, ""]) -> "LayerCache":
        def put(buffer: Array, new: Array) -> Array:
            new = new.swapaxes(1, 2).astype(buffer.dtype)
            return jax.lax.dynamic_update_slice_in_dim(buffer, new, slot, axis=2)

        return LayerCache(put(self.keys, keys), put(self.values, values))


def cached_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    cache: LayerCache,
    slot: Int[Array, ""],
    mask: Mask,
    dropout: Dropout,
    execution: Execution,
    cap: float | None = None,
) -> tuple[Queries, LayerCache]:
    """Writes the new keys and values from `slot` on, and attends to the slots in the `mask`."""
    cache = cache.write(k, v, slot)
    weights = attention_weights(q, cache.keys, mask, execution, cap)
    return _weighted_sum(dropout(weights), cache.values, execution), cache


def log_probs(
    logits: Float[Array, "batch time vocab"], targets: Int[Array, "batch time"]
) -> Float[Array, "batch time"]:
    """The log-probability of each target, in float32. A target of -100 gives 0."""
    everything = jax.nn.log_softmax(logits.astype(jnp.float32))
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])[None, None]
    return jnp.where(is_target, everything, 0).sum(-1) * counted(targets, logits.shape[-1])


def counted(targets: Int[Array, "*shape"], vocab: int) -> Float[Array, "*shape"]:
    """1, or 0 for an ignored target, or NaN for an id that no check could see."""
    known = (targets >= 0) & (targets < vocab)
    return jnp.where(known, 1.0, jnp.where(targets == IGNORED_TARGET, 0.0, jnp.nan))


def shares_of_mean(mask: Float[Array | np.ndarray, "batch time"]) -> Float[Array, "batch time"]:
    """Each token's weight in sum(loss * mask) / max(sum(mask), 1)."""
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)
