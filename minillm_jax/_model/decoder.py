"""The decoder: an embedding, the blocks, a norm and a head."""

import functools
from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from minillm_jax import _ops as ops
from minillm_jax._base.errors import require
from minillm_jax._base.types import Precision
from minillm_jax._model import decoding, layers, stock
from minillm_jax._model import weights as stored
from minillm_jax._model.cache import KVCache
from minillm_jax._model.calls import Options, compiled, execution_of
from minillm_jax._model.config import ModelConfig, shared_fields
from minillm_jax._model.context import Context, for_tokens
from minillm_jax._model.layers import Block, Hidden, RMSNorm, matrix, times
from minillm_jax._model.logits import Logits, summed_loss
from minillm_jax._model.reconfigure import reconfigure_layers
from minillm_jax._model.rope import Rope
from minillm_jax._model.skeleton import Arrays
from minillm_jax._model.stack import scan_blocks
from minillm_jax._ops.chunked_loss import Head
from minillm_jax._ops.plain import shares_of_mean
from minillm_jax._ops.token_ids import Tokens, checked_tokens
from minillm_jax._ops.visibility import capped


class Decoder(nnx.Module):
    """A Llama-style decoder. Give `rngs` for fresh weights, or `weights` by their stored names.

    Override any method of the forward pass, or swap any layer: the loss, the KV cache and the
    trainer all follow. An `abstract` decoder has shapes and no values.
    """

    _call_context: Context | None = None
    """What the trainer or a call's options have set, on a copy of the model. See `calls.py`."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs | None = None,
        weights: Mapping[str, Array | np.ndarray] | None = None,
        abstract: bool = False,
    ) -> None:
        sources = [rngs is not None, weights is not None, abstract]
        require(sources.count(True) == 1, "Give Decoder either rngs= or weights=.")
        self._seed = stored.Seed()
        if rngs is not None:
            rngs, self._seed = stored.numbered_keys(rngs, abstract_decoder(shared_fields(config)))

        table, axes = (config.vocab_size, config.d_model), ("vocab", "model")
        self.config = config
        self.embed = matrix(config, table, axes, rngs, table=True)
        self.layers = nnx.List(Block(config, rngs=rngs, layer=n) for n in range(config.n_layers))
        self.norm = RMSNorm(config, rngs=rngs)
        self.head = nnx.data(None if config.tie_embeddings else matrix(config, table, axes, rngs))
        if weights is not None:
            stored.set_weights(self, weights)

    @compiled
    def __call__(self, tokens: Tokens) -> Logits:
        """The float32 logits. It also takes the keywords of `Options`."""
        return self.unembed(self.hidden_states(tokens))

    @compiled
    def hidden_states(self, tokens: Tokens) -> Hidden:
        """The residual stream after the last block and the final norm."""
        assert self._call_context is not None
        x = self._call_context.execution.as_residual(self.embed_tokens(tokens))
        context = for_tokens(self._call_context, tokens, Rope.of(self.config))
        context._record("hidden_states", x)
        x = self.apply_blocks(x, context)
        return self.norm(x.astype(context.execution.residual_dtype))

    @jax.named_scope("embedding")
    def embed_tokens(self, tokens: Tokens) -> Hidden:
        """Each token's row of the embedding."""
        execution = execution_of(self)
        if isinstance(self.embed, nnx.Module):
            x = self.embed(tokens)
        else:
            x = ops.embed(execution, self.embed[...], tokens)
        if self.config.embedding_scale != 1:  # A narrow table must not round a wider stream.
            x = x.astype(jnp.promote_types(x.dtype, execution.residual_dtype))
        return times(x, self.config.embedding_scale)

    def apply_blocks(self, x: Hidden, context: Context) -> Hidden:
        """Takes `x` through each of `self.layers` in turn. Override it to wire them otherwise."""
        if context.execution.scan:
            return scan_blocks(list(self.layers), x, context)
        for number, block in enumerate(self.layers):
            x = context.execution.as_residual(block(x, context.at(number)))
        return x

    def unembed(self, hidden: Hidden) -> Logits:
        """The head: from the hidden states to the logits."""
        if isinstance(self.head, nnx.Module):
            logits = self.head(hidden).astype(jnp.float32)
        else:
            rows = hidden.reshape(-1, hidden.shape[-1])
            logits = ops.linear(execution_of(self), rows, self._head_matrix(), out=jnp.float32)
            logits = logits.reshape(*hidden.shape[:-1], -1)
        return capped(times(logits, 1 / self.config.logit_divisor), self.config.logit_cap)

    def hidden_and_head(self, tokens: Tokens) -> tuple[Hidden, Head] | None:
        """The two factors of the logits, from which a loss can take them a chunk at a time.

        None if the logits are not simply `hidden @ head.T`.
        """
        return None if self.config.logit_cap else self._uncapped_factors(tokens)

    def loss(
        self,
        tokens: Tokens,
        targets: Tokens,
        mask: Float[Array | np.ndarray, "batch time"] | None = None,
        **options: Unpack[Options],
    ) -> Float[Array, ""]:
        """sum(loss * mask) / max(sum(mask), 1). A target of -100 adds 0, but still counts."""
        tokens = checked_tokens(tokens, self.config.vocab_size, self.config.context_len)
        targets = checked_tokens(targets, self.config.vocab_size, targets=True)
        shares = shares_of_mean(jnp.ones(tokens.shape) if mask is None else jnp.asarray(mask))
        require(
            tokens.shape == targets.shape == shares.shape,
            f"Tokens {tokens.shape}, targets {targets.shape} and mask {shares.shape} "
            "must have the same shape.",
        )
        return compiled(summed_loss)(self, tokens, targets, shares, **options)

    def new_cache(
        self, batch_size: int, capacity: int, *, precision: Precision | None = None
    ) -> KVCache:
        """An empty KV cache with room for `capacity` tokens a row, to be filled by `extend`."""
        return decoding.new_cache(self, batch_size, capacity, precision, not differences(self))

    def extend(
        self, tokens: Tokens, cache: KVCache, *, precision: Precision | None = None
    ) -> tuple[Logits, KVCache]:
        """The logits of `tokens` read after what the cache holds, and a cache that holds both."""
        return decoding.extend(self, tokens, cache, precision)

    def weights(self) -> Arrays:
        """Every parameter under its stored name."""
        return stored.get_weights(self, abstract_decoder(shared_fields(self.config)))

    def num_params(self, non_embedding: bool = True) -> int:
        """Counts as mini-llm does: a tied head once, and by default without the embedding."""
        sizes = {name: np.size(weight) for name, weight in self.weights().items()}
        return sum(sizes.values()) - non_embedding * sizes.get("embed", 0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "config" and "layers" in vars(self):
            reconfigure_layers(self, value)
        super().__setattr__(name, value)

    def _uncapped_factors(self, tokens: Tokens) -> tuple[Hidden, Head] | None:
        if isinstance(self.head, nnx.Module):
            return None
        return times(self.hidden_states(tokens), 1 / self.config.logit_divisor), self._head_matrix()

    def _head_matrix(self) -> Head:
        matrix = self.embed if self.head is None else self.head
        require(isinstance(matrix, nnx.Variable), "With embed swapped, set a head of its own too.")
        return matrix[...]


AS_WRITTEN: dict[Any, dict[str, Any]] = layers.AS_WRITTEN | {Decoder: dict(vars(Decoder))}


@functools.lru_cache(32)
def abstract_decoder(config: ModelConfig) -> Decoder:
    """The stock decoder with no values. Callers share it, so they only read it."""
    return Decoder(config, abstract=True)


def differences(model: Decoder) -> list[str]:
    """How a decoder differs from the stock one of its config, in words."""
    return stock.differences(model, abstract_decoder(shared_fields(model.config)), AS_WRITTEN)
