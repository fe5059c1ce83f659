"""The decoder: an embedding, the blocks, a norm and a head."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._errors import require
from minillm_jax._model.attention import Segments
from minillm_jax._model.cache import KVCache
from minillm_jax._model.config import ModelConfig, Precision
from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.layers import Block, Context, Hidden, RMSNorm
from minillm_jax._model.linear import matmul
from minillm_jax._model.loss import Head, PerToken, cross_entropy, shares_of_mean
from minillm_jax._model.rope import rotation_at
from minillm_jax._model.tokens import Tokens, check_length, checked_tokens
from minillm_jax._model.weights import (
    Weights,
    check_shapes,
    count_parameters,
    fresh_weights,
    weight_shapes,
)

Logits = Float[Array, "batch time vocab"]


class Decoder(nnx.Module):
    """A Llama-style decoder. Give `rngs` for fresh weights, or `weights` by their stored names.

    Every call takes a `precision`: "float32", "mixed" (PyTorch's autocast) or "bfloat16". The
    default is "bfloat16" for bfloat16 weights and "float32" otherwise.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        weights: Mapping[str, Array | np.ndarray] | None = None,
    ) -> None:
        require((rngs is None) != (weights is None), "Give Decoder either rngs= or weights=.")
        if rngs is not None:
            weights = fresh_weights(config, rngs.params())
        assert weights is not None
        check_shapes(
            {name: w.shape for name, w in weights.items()}, weight_shapes(config), "weights"
        )
        arrays = {name: _on_device(weight) for name, weight in weights.items()}
        self.config = config
        self.embed = nnx.Param(arrays["embed"])
        self.layers = nnx.List(
            Block(config, under(f"layers.{index}.", arrays)) for index in range(config.n_layers)
        )
        self.norm = RMSNorm(arrays["norm"], config.norm_eps)
        self.head = None if config.tie_embeddings else nnx.Param(arrays["head"])

    def __call__(
        self,
        tokens: Tokens,
        *,
        precision: Precision | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Logits:
        """float32 logits. Dropout applies only when it is given a key."""
        return _logits(self, checked_tokens(tokens, self.config), dropout_key, self._run(precision))

    def loss(
        self,
        tokens: Tokens,
        targets: Tokens,
        mask: Float[Array | np.ndarray, "batch time"] | None = None,
        *,
        precision: Precision | None = None,
        dropout_key: PRNGKeyArray | None = None,
    ) -> Float[Array, ""]:
        """sum(loss * mask) / max(sum(mask), 1). A target of -100 adds 0, but still counts."""
        tokens = checked_tokens(tokens, self.config)
        targets = checked_tokens(targets, self.config, targets=True)
        shares = shares_of_mean(jnp.ones(tokens.shape) if mask is None else jnp.asarray(mask))
        require(
            tokens.shape == targets.shape == shares.shape,
            f"Tokens {tokens.shape}, targets {targets.shape} and mask {shares.shape} "
            "must have the same shape.",
        )
        return _loss(self, tokens, targets, shares, dropout_key, self._run(precision))

    def new_cache(
        self, batch_size: int, capacity: int, *, precision: Precision | None = None
    ) -> KVCache:
        """Room for `capacity` tokens a row, to be filled by `extend`."""
        require(min(batch_size, capacity) > 0, "A cache needs a positive batch size and capacity.")
        check_length(capacity, self.config)
        return KVCache.empty(self.config, batch_size, capacity, self._run(precision).matmul_dtype)

    def extend(
        self, tokens: Tokens, cache: KVCache, *, precision: Precision | None = None
    ) -> tuple[Logits, KVCache]:
        """The logits of `tokens` read after what the cache holds, and a cache that holds both."""
        tokens = checked_tokens(tokens, self.config)
        batch, time = tokens.shape
        require(
            batch == len(cache.padding), f"The cache has {len(cache.padding)} rows, not {batch}."
        )
        needed = time + (0 if isinstance(cache.length, jax.core.Tracer) else int(cache.length))
        require(
            needed <= cache.capacity,
            f"{needed} tokens do not fit a cache of {cache.capacity}; make it with more capacity.",
        )
        return _extend(self, tokens, cache, self._run(precision))

    def weights(self) -> Weights:
        """Every weight under its stored name."""
        found = {}
        for path, variable in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            name = ".".join(map(str, path)).removesuffix(".weight").replace(".bias", "_bias")
            found[name] = variable[...]
        return {name: found[name] for name in weight_shapes(self.config)}

    def num_params(self, non_embedding: bool = True) -> int:
        """As mini-llm counts: a tied head once, and by default without the embedding."""
        embedding = self.config.vocab_size * self.config.d_model
        return count_parameters(self.config) - (embedding if non_embedding else 0)

    def _run(self, precision: Precision | None) -> Execution:
        natural: Precision = "bfloat16" if self.embed.dtype == jnp.bfloat16 else "float32"
        return Execution(precision or natural)


def under(prefix: str, weights: Mapping[str, Array]) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _on_device(weight: Any) -> Array:
    # On a CPU, JAX would otherwise share the caller's buffer and change when it does.
    return jnp.asarray(weight.copy()) if isinstance(weight, np.ndarray) else weight


# The forward pass itself. It checks nothing and expects to be traced.

_KEPT = {
    "minimal": jax.checkpoint_policies.save_only_these_names("projection", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def embed(model: Decoder, tokens: Tokens, run: Execution) -> Hidden:
    # An id that no check could see gives NaN, never another token's row.
    rows = model.embed[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
    return run.shard(rows.astype(run.residual_dtype), "batch")


def hidden_states(
    model: Decoder,
    tokens: Tokens,
    run: Execution,
    dropout_key: PRNGKeyArray | None = None,
    segments: Tokens | None = None,
) -> Hidden:
    positions = jnp.arange(tokens.shape[1])[None]
    if segments is not None:  # Each packed example starts again from position 0.
        segments = jnp.asarray(segments)
        starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), positions, 0)
        positions = positions - jax.lax.cummax(starts, axis=1)
    context = Context(run, rotation_at(model.config, positions), segments)
    dropout = Dropout(model.config.dropout, dropout_key)

    def layer(x: Hidden, numbered: tuple[int | Int[Array, ""], Block]) -> tuple[Hidden, None]:
        index, block = numbered
        return block(x, context._replace(dropout=dropout.at(index)))[0], None

    def stack(*weights: Array) -> Array:
        # Rounded first, the stacked copy and its gradient take half the memory.
        dtype = run.matmul_dtype if weights[0].ndim == 2 else weights[0].dtype
        return jnp.stack([weight.astype(dtype) for weight in weights])

    if run.remat != "none":
        layer = jax.checkpoint(layer, policy=_KEPT[run.remat], prevent_cse=not run.scan)
    x = embed(model, tokens, run)
    if run.scan:
        stacked = jax.tree.map(stack, *model.layers)
        x, _ = jax.lax.scan(layer, x, (jnp.arange(len(model.layers)), stacked))
    else:
        for numbered in enumerate(model.layers):
            x, _ = layer(x, numbered)
    return model.norm(x)


def cached_hidden_states(
    model: Decoder, tokens: Tokens, cache: KVCache, run: Execution, *, is_empty: bool = False
) -> tuple[Hidden, KVCache]:
    """Knowing that the cache `is_empty` lets a long prompt use attention in linear memory."""
    time = tokens.shape[1]
    positions = cache.next_positions(time)
    context = Context(run, rotation_at(model.config, positions), slot=cache.length)
    if is_empty:
        segments: Segments = (positions >= 0).astype(jnp.int32)
        context = context._replace(segments=segments)
    else:
        context = context._replace(visible=cache.visible_to_next(time))
    x, layers = embed(model, tokens, run), []
    for block, layer in zip(model.layers, cache.layers, strict=True):
        x, written = block(x, context, layer)
        assert written is not None
        layers.append(written)
    # A write past the end would land on earlier slots and give plausible, wrong logits.
    x = jnp.where(cache.length + time <= cache.capacity, x, jnp.nan)
    return model.norm(x), KVCache(tuple(layers), cache.length + time, cache.padding)


def head(model: Decoder) -> Head:
    return (model.embed if model.head is None else model.head)[...]


def unembed(model: Decoder, hidden: Hidden, run: Execution) -> Logits:
    rows = hidden.reshape(-1, hidden.shape[-1])
    return matmul(run, rows, head(model), jnp.float32).reshape(*hidden.shape[:2], -1)


@jax.jit(static_argnames="run")
def _logits(model: Decoder, tokens: Tokens, key: PRNGKeyArray | None, run: Execution) -> Logits:
    return unembed(model, hidden_states(model, tokens, run, key), run)


@jax.jit(static_argnames="run")
def _loss(
    model: Decoder,
    tokens: Tokens,
    targets: Tokens,
    shares: PerToken,
    key: PRNGKeyArray | None,
    run: Execution,
) -> Float[Array, ""]:
    return cross_entropy(run, hidden_states(model, tokens, run, key), head(model), targets, shares)


@jax.jit(static_argnames="run")
def _extend(
    model: Decoder, tokens: Tokens, cache: KVCache, run: Execution
) -> tuple[Logits, KVCache]:
    hidden, cache = cached_hidden_states(model, tokens, cache, run)
    return unembed(model, hidden, run), cache
