"""From logits to the next token, as mini-llm's `generate` draws it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from minillm_jax._errors import require

BLOCK = 256


class Progress(NamedTuple):
    made: Int[Array, ""]
    last: Int[Array, " batch"]
    finished: Bool[Array, " batch"]
    finite: Bool[Array, ""]
    key: PRNGKeyArray
    seen: Bool[Array, "batch vocab"] | None = None
    """The tokens so far, if a repetition penalty needs them."""

    @classmethod
    def start(cls, batch: int, seed: int) -> "Progress":
        # From NumPy, as each of JAX's own would be one more program to compile or load.
        arrays = (np.int32(0), np.zeros(batch, np.int32), np.zeros(batch, bool), np.bool_(True))
        made, last, finished, finite = jax.device_put(arrays)
        return cls(made, last, finished, finite, jax.random.key(seed))


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float | None = None
    eos_ids: tuple[int, ...] = ()
    valid_vocab: int | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        require(math.isfinite(self.temperature), "temperature must be a finite number.")
        require((self.top_k or 0) >= 0, f"top_k is {self.top_k}; give 0 or None for no limit.")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")
        require(self.valid_vocab is None or self.valid_vocab > 0, "valid_vocab must be positive.")
        require(self.min_p is None or 0 <= self.min_p <= 1, "min_p must be from 0 to 1.")
        penalty = 1 if self.repetition_penalty is None else self.repetition_penalty
        require(0 < penalty < math.inf, "repetition_penalty must be above 0; 1 turns it off.")

    def start(self, prompts: Sequence[np.ndarray], vocab_size: int, seed: int) -> Progress:
        state = Progress.start(len(prompts), seed)
        if self.repetition_penalty in (None, 1):
            return state
        seen = [np.bincount(row, minlength=vocab_size) > 0 for row in prompts]
        return state._replace(seen=jnp.asarray(np.stack(seen)))

    def restrict(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch valid"]:
        """Log-probabilities but for a constant. The order of the steps is mini-llm's.

        Each limit is one of the logits, and meets the others before any arithmetic rounds them.
        """
        logits, temperature = logits[:, : self.valid_vocab], max(self.temperature, 1e-5)
        peak = logits.max(-1, keepdims=True)
        if self.top_k and self.top_k < logits.shape[-1]:
            top = peak if self.top_k == 1 else jax.lax.top_k(logits, self.top_k)[0]
            logits = jnp.where(logits < top.min(-1, keepdims=True), -jnp.inf, logits)
        if self.top_p is not None and self.top_p < 1:
            ranked = jnp.sort(logits, descending=True)
            reached = jnp.cumsum(jax.nn.softmax((ranked - peak) / temperature), -1)
            last = (reached[:, :-1] < self.top_p).sum(-1, keepdims=True)
            logits = jnp.where(logits < jnp.take_along_axis(ranked, last, -1), -jnp.inf, logits)
        logits = (logits - peak) / temperature
        if self.min_p:
            logits = jnp.where(logits < math.log(self.min_p), -jnp.inf, logits)
        return logits

    @functools.partial(jax.jit, static_argnums=0)
    def draw(self, logits: Float[Array, "batch vocab"], state: Progress) -> Progress:
        if (seen := state.seen) is not None and (penalty := self.repetition_penalty):
            logits = jnp.where(
                seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits
            )
        # A model may rule tokens out with -inf, but not all of them.
        finite = state.finite & jnp.isfinite(logits[:, : self.valid_vocab].max(-1)).all()
        finite &= ~jnp.isnan(logits.sum())
        key = jax.random.fold_in(state.key, state.made)
        # A branch reads its logits from memory. Outside one, XLA may compute them anew for each
        # use and round them differently, and then the likeliest need not equal their maximum.
        drawn = jax.lax.cond(
            finite, lambda x: _categorical(key, self.restrict(x)), lambda _: state.last, logits
        )
        token = jnp.where(state.finished, state.last, drawn)
        finished = jnp.isin(token, jnp.array(self.eos_ids, jnp.int32))
        seen = None if seen is None else seen.at[jnp.arange(len(token)), token].set(True)
        return Progress(state.made + 1, token, finished, finite, state.key, seen)


def _categorical(key: PRNGKeyArray, logits: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """A block of tokens, and then one of them: a few hundred random numbers, not one a token."""
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % BLOCK)), constant_values=-jnp.inf)
    blocks, keys = padded.reshape(len(logits), -1, BLOCK), jax.random.split(key)
    block = jax.random.categorical(keys[0], jnp.log(jnp.exp(blocks).sum(-1)))
    within = jax.random.categorical(keys[1], blocks[jnp.arange(len(logits)), block])
    return (block * BLOCK + within).astype(jnp.int32)
