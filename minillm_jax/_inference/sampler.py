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

from minillm_jax._base.errors import require
from minillm_jax._inference.bans import Bans

BLOCK = 256
NO_BANS = Bans()


class Progress(NamedTuple):
    made: Int[Array, ""]
    last: Int[Array, " batch"]
    finished: Bool[Array, " batch"]
    finite: Bool[Array, ""]
    key: PRNGKeyArray
    seen: Bool[Array, "batch vocab"] | None = None
    """The tokens so far, if a repetition penalty needs them."""
    history: Int[Array, "batch time"] | None = None
    """The same in their order, after -1s, if a ban needs that."""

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
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    bans: Bans = NO_BANS

    def __post_init__(self) -> None:
        require(math.isfinite(self.temperature), "temperature must be a finite number.")
        require((self.top_k or 0) >= 0, f"top_k is {self.top_k}; give 0 or None for no limit.")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")
        require(self.valid_vocab is None or self.valid_vocab > 0, "valid_vocab must be positive.")
        require(self.min_p is None or 0 <= self.min_p <= 1, "min_p must be from 0 to 1.")
        require(0 < self.typical_p <= 1, "typical_p must be above 0 and at most 1.")
        penalty = 1 if self.repetition_penalty is None else self.repetition_penalty
        require(0 < penalty < math.inf, "repetition_penalty must be above 0; 1 turns it off.")

    def start(
        self, prompts: Sequence[np.ndarray], vocab_size: int, seed: int, most_new: int = 0
    ) -> Progress:
        state = Progress.start(len(prompts), seed)
        if self.bans.need_history:
            time = max(map(len, prompts)) + most_new
            rows = [np.pad(row, (time - len(row), 0), constant_values=-1) for row in prompts]
            state = state._replace(history=jnp.asarray(np.stack(rows)))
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
        if self.typical_p < 1:
            logits = _typical(logits, self.typical_p)
        if 0 < self.epsilon_cutoff < 1:
            logits = _likelier_than(logits, self.epsilon_cutoff)
        if 0 < (eta := self.eta_cutoff) < 1:
            logits = _likelier_than(logits, jnp.minimum(eta, eta**0.5 * jnp.exp(-_entropy(logits))))
        return logits

    @functools.partial(jax.jit, static_argnums=0)
    def draw(self, logits: Float[Array, "batch vocab"], state: Progress) -> Progress:
        if (seen := state.seen) is not None and (penalty := self.repetition_penalty):
            logits = jnp.where(
                seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits
            )
        if self.bans != NO_BANS:
            banned = self.bans.now(state.made, state.history, self.eos_ids, logits.shape[1])
            logits = jnp.where(banned, -jnp.inf, logits)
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
        history = state.history
        history = None if history is None else jnp.append(history[:, 1:], token[:, None], axis=1)
        return Progress(state.made + 1, token, finished, finite, state.key, seen, history)


def _entropy(logits: Float[Array, "batch vocab"]) -> Float[Array, "batch 1"]:
    return jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1, keepdims=True)


def _typical(logits: Float[Array, "batch vocab"], mass: float) -> Float[Array, "batch vocab"]:
    """Keeps the tokens whose surprise is nearest the expected one, until they have that mass."""
    order = jnp.argsort(jnp.abs(jax.nn.log_softmax(logits) + _entropy(logits)))
    ranked = jnp.take_along_axis(jax.nn.softmax(logits), order, -1)
    last = (jnp.cumsum(ranked, -1) < mass).sum(-1, keepdims=True)
    return jnp.where(jnp.argsort(order) <= last, logits, -jnp.inf)


def _likelier_than(
    logits: Float[Array, "batch vocab"], least: float | Float[Array, "batch 1"]
) -> Float[Array, "batch vocab"]:
    """The likeliest token always stays."""
    is_top = jnp.arange(logits.shape[1]) == logits.argmax(-1, keepdims=True)
    return jnp.where((jax.nn.softmax(logits) >= least) | is_top, logits, -jnp.inf)


def in_blocks(logits: Float[Array, "batch vocab"]) -> Float[Array, "batch blocks block"]:
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, BLOCK)


def _categorical(key: PRNGKeyArray, logits: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """A block of tokens, and then one of them: a few hundred random numbers, not one a token."""
    blocks, keys = in_blocks(logits), jax.random.split(key)
    block = jax.random.categorical(keys[0], jnp.log(jnp.exp(blocks).sum(-1)))
    within = jax.random.categorical(keys[1], blocks[jnp.arange(len(logits)), block])
    return (block * BLOCK + within).astype(jnp.int32)
