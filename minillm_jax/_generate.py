"""Sampling, as mini-llm's `generate` does it, with a KV cache and a compiled loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from minillm_jax._errors import require
from minillm_jax._model.cache import KVCache
from minillm_jax._model.config import Precision
from minillm_jax._model.decoder import Decoder, cached_hidden_states, unembed
from minillm_jax._model.execution import Execution
from minillm_jax._model.tokens import check_ids

Prompts = Int[Array | np.ndarray, "batch time"] | Sequence[Sequence[int]]
Chunk = tuple[Int[np.ndarray, "batch new"], Bool[np.ndarray, " batch"]]

SHORTEST_BUCKET = 16
BLOCK = 256


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float | None = None
    eos_ids: tuple[int, ...] = ()
    valid_vocab: int | None = None

    def __post_init__(self) -> None:
        require(math.isfinite(self.temperature), "temperature must be a finite number.")
        require((self.top_k or 0) >= 0, f"top_k is {self.top_k}; give 0 or None for no limit.")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")
        require(self.valid_vocab is None or self.valid_vocab > 0, "valid_vocab must be positive.")

    def restrict(self, logits: Float[Array, "batch vocab"]) -> Float[Array, "batch valid"]:
        """Log-probabilities but for a constant. The order of the steps is mini-llm's."""
        logits = logits[:, : self.valid_vocab] / max(self.temperature, 1e-5)
        logits -= logits.max(-1, keepdims=True)  # So that exp cannot overflow.
        if self.top_k and self.top_k < logits.shape[-1]:
            lowest = jax.lax.top_k(logits, self.top_k)[0].min(-1, keepdims=True)
            logits = jnp.where(logits < lowest, -jnp.inf, logits)
        if self.top_p is not None and self.top_p < 1:
            ranked = jnp.sort(logits, descending=True)
            shares = jax.nn.softmax(ranked)
            needed = jnp.cumsum(shares, -1) - shares < self.top_p
            lowest = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits < lowest, -jnp.inf, logits)
        return logits


class _Progress(NamedTuple):
    made: Int[Array, ""]
    last: Int[Array, " batch"]
    finished: Bool[Array, " batch"]
    finite: Bool[Array, ""]
    key: PRNGKeyArray


def generate(
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int | None = 50,
    eos_id: int | Sequence[int] | None = None,
    valid_vocab: int | None = None,
    seed: int = 0,
    *,
    top_p: float | None = None,
    precision: Precision | None = None,
) -> Chunk:
    """Continue each prompt. Returns the new tokens, and which rows met an `eos_id`.

    Prompts may differ in length. A finished row repeats its EOS, and all stop when all have
    finished. Ids from `valid_vocab` up are never drawn. `top_k=1` is greedy.
    """
    eos_ids = () if eos_id is None else tuple(np.ravel(eos_id).tolist())
    sampler = Sampler(temperature, top_k, top_p, eos_ids, valid_vocab)
    chunks = list(stream(model, prompts, max_new_tokens, sampler, seed, precision, max_new_tokens))
    none = np.zeros((len(prompts), 0), np.int32), np.zeros(len(prompts), bool)
    return np.concatenate([new for new, _ in [none, *chunks]], axis=1), [none, *chunks][-1][1]


def stream(
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int,
    sampler: Sampler,
    seed: int = 0,
    precision: Precision | None = None,
    chunk_size: int = 1,
) -> Iterator[Chunk]:
    """Yield the new tokens, at most `chunk_size` a row at a time, and the rows finished so far."""
    config, run = model.config, model._run(precision)
    rows = _checked_rows(prompts, config.vocab_size)
    require(max_new_tokens >= 0, f"max_new_tokens is {max_new_tokens}; it cannot be negative.")
    require(0 <= seed < 2**32, f"seed is {seed}; choose one from 0 to 2**32 - 1.")
    check_ids(np.array(sampler.eos_ids), config.vocab_size, "EOS id")
    batch, longest = len(rows), max(map(len, rows))
    state = _Progress(
        jnp.int32(0),
        jnp.zeros(batch, jnp.int32),
        jnp.zeros(batch, bool),
        jnp.bool(True),
        jax.random.key(seed),
    )
    made, cache, cached_until = 0, None, 0
    while made < max_new_tokens:
        if cache is None or made >= cached_until:
            # Past the context, mini-llm reads the last tokens again from position 0 for each new
            # one. A rolling cache would give other logits.
            windows = [row[-config.context_len :] for row in rows]
            cached_until = min(max_new_tokens, max(made + 1, config.context_len - longest + 1))
            tokens, padding = _left_padded(windows, config.context_len)
            room = cached_until - made - 1
            capacity = tokens.shape[1] + (room and _bucket(room))
            state, cache = _prefill(model, tokens, padding, state, sampler, run, capacity)
            new = np.asarray(state.last)[:, None]
        else:
            stop = min(made + chunk_size, cached_until)
            state, cache, buffer = _decode(model, cache, state, stop, sampler, run)
            new = np.asarray(buffer)[:, : int(state.made) - made]
        require(state.finite, "The model's logits are not finite; check its weights for NaN.")
        made, finished = made + new.shape[1], np.array(state.finished)
        rows = [np.concatenate([row, more]) for row, more in zip(rows, new, strict=True)]
        yield new, finished
        if finished.all():
            return


def _checked_rows(prompts: Prompts, vocab_size: int) -> list[np.ndarray]:
    rows = [np.asarray(row) for row in prompts]
    require(
        rows and all(row.ndim == 1 and row.size and row.dtype.kind in "iu" for row in rows),
        "Prompts must be rows of at least one token id each; for one prompt, pass [ids].",
    )
    for row in rows:
        check_ids(row, vocab_size)
    return [row.astype(np.int32) for row in rows]


def _bucket(length: int) -> int:
    """Few distinct shapes, so that few programs are compiled: 16, 32, ... 256, 384, 512, 768..."""
    power = max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())
    return 3 * power // 4 if 256 < length <= 3 * power // 4 else power


def _left_padded(
    rows: list[np.ndarray], most: int
) -> tuple[Int[np.ndarray, "batch time"], Int[np.ndarray, " batch"]]:
    width = min(_bucket(max(map(len, rows))), most)
    padding = np.array([width - len(row) for row in rows], np.int32)
    return np.stack([np.pad(row, (width - len(row), 0)) for row in rows]), padding


def _categorical(key: PRNGKeyArray, logits: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """A block of tokens, and then one of them: a few hundred random numbers, not one a token."""
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % BLOCK)), constant_values=-jnp.inf)
    blocks, keys = padded.reshape(len(logits), -1, BLOCK), jax.random.split(key)
    block = jax.random.categorical(keys[0], jnp.log(jnp.exp(blocks).sum(-1)))
    return block * BLOCK + jax.random.categorical(keys[1], blocks[jnp.arange(len(logits)), block])


def _draw(
    model: Decoder,
    hidden: Float[Array, "batch 1 d_model"],
    state: _Progress,
    sampler: Sampler,
    run: Execution,
) -> _Progress:
    logits = unembed(model, hidden, run)[:, 0]
    drawn = _categorical(jax.random.fold_in(state.key, state.made), sampler.restrict(logits))
    token = jnp.where(state.finished, state.last, drawn)
    finished = jnp.isin(token, jnp.array(sampler.eos_ids, jnp.int32))
    finite = state.finite & jnp.isfinite(logits).all()
    return _Progress(state.made + 1, token, finished, finite, state.key)


@jax.jit(static_argnames=("sampler", "run", "capacity"))
def _prefill(
    model: Decoder,
    tokens: Int[Array, "batch time"],
    padding: Int[Array, " batch"],
    state: _Progress,
    sampler: Sampler,
    run: Execution,
    capacity: int,
) -> tuple[_Progress, KVCache]:
    cache = KVCache.empty(model.config, len(tokens), capacity, run.matmul_dtype)
    hidden, cache = cached_hidden_states(
        model, tokens, cache._replace(padding=padding), run, is_empty=True
    )
    return _draw(model, hidden[:, -1:], state, sampler, run), cache


@jax.jit(static_argnames=("sampler", "run"), donate_argnames="cache")
def _decode(
    model: Decoder, cache: KVCache, state: _Progress, stop: int, sampler: Sampler, run: Execution
) -> tuple[_Progress, KVCache, Int[Array, "batch capacity"]]:
    Carry = tuple[_Progress, KVCache, Array]

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        return (carry[0].made < stop) & ~carry[0].finished.all()

    def one_token(carry: Carry) -> Carry:
        before, cache, new = carry
        hidden, cache = cached_hidden_states(model, before.last[:, None], cache, run)
        after = _draw(model, hidden, before, sampler, run)
        return after, cache, new.at[:, before.made - state.made].set(after.last)

    new = jnp.zeros((len(state.last), cache.capacity), jnp.int32)
    return jax.lax.while_loop(unfinished, one_token, (state, cache, new))
