"""Continuing prompts, with a KV cache and a compiled loop wherever the model allows them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._base.errors import log, require
from minillm_jax._base.limits import require_on_devices, require_on_host, require_within
from minillm_jax._base.types import Precision
from minillm_jax._inference.sampler import Progress, Sampler
from minillm_jax._inference.uncached import Rereader
from minillm_jax._model import traits
from minillm_jax._model.cache import KVCache, OpenCache, cache_bytes
from minillm_jax._model.calls import for_inference
from minillm_jax._model.context import Context
from minillm_jax._model.decoder import Decoder, differences
from minillm_jax._model.decoding import NoCache, require_cache_works
from minillm_jax._model.logits import LAST_STEPS, overrides
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import on_host
from minillm_jax._ops.token_ids import check_ids, check_length

Prompts = Int[Array | np.ndarray, "batch time"] | Sequence[Sequence[int]]
Chunk = tuple[Int[np.ndarray, "batch new"], Bool[np.ndarray, " batch"]]

SHORTEST_BUCKET = 16
MANY_ROWS = 32
TURNS = {"gpu": 8}
"""Tokens between two looks at whether to go on. For each look, a GPU waits for the host."""


def generate(
    model: nnx.Module,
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
    context_len: int | None = None,
    repetition_penalty: float | None = None,
    min_p: float | None = None,
) -> Chunk:
    """Continue each prompt. Returns the new tokens, and which rows met an `eos_id`.

    Prompts may differ in length. A finished row repeats its EOS, and all stop when all have
    finished. Ids from `valid_vocab` up are never drawn. `top_k=1` is greedy.
    `repetition_penalty` and `min_p` are transformers'. No generation config is read.

    `model` is any NNX module from ids to logits. It reads at most the last `context_len` tokens:
    by default its config's, and all of them if it has none.
    """
    eos_ids = () if eos_id is None else tuple(np.ravel(eos_id).tolist())
    sampler = Sampler(temperature, top_k, top_p, eos_ids, valid_vocab, repetition_penalty, min_p)
    options = (seed, precision, max_new_tokens, context_len)
    chunks = list(stream(model, prompts, max_new_tokens, sampler, *options))
    none = np.zeros((len(prompts), 0), np.int32), np.zeros(len(prompts), bool)
    return np.concatenate([new for new, _ in [none, *chunks]], axis=1), [none, *chunks][-1][1]


def stream(
    model: nnx.Module,
    prompts: Prompts,
    max_new_tokens: int,
    sampler: Sampler,
    seed: int = 0,
    precision: Precision | None = None,
    chunk_size: int | None = None,
    context_len: int | None = None,
) -> Iterator[Chunk]:
    """Yield the new tokens, at most `chunk_size` a row at a time, and the rows finished so far.

    By default they come as soon as the device lets them.
    """
    execution, rows = traits.execution_for(model, precision), _checked_rows(prompts)
    require(max_new_tokens >= 0, f"max_new_tokens is {max_new_tokens}; it cannot be negative.")
    require(0 <= seed < 2**32, f"seed is {seed}; choose one from 0 to 2**32 - 1.")
    require(
        context_len is None or context_len > 0, f"context_len is {context_len}; give 1 or more."
    )
    check_length(context_len or 0, traits.context_len(model))
    longest = max(map(len, rows))
    context = context_len or traits.context_len(model) or bucket(longest + max_new_tokens)
    _require_memory(
        model, len(rows), min(longest + max_new_tokens, context), max_new_tokens, execution
    )
    vocab_size = traits.vocab_size(model, min(longest, context))
    traits.require_autocast(model, min(longest, context), execution)
    check_ids(np.concatenate(rows), vocab_size)
    check_ids(np.array(sampler.eos_ids), vocab_size, "EOS id")
    rows = [row.astype(np.int32) for row in rows]

    parts, state = nnx.flatten(model), sampler.start(rows, vocab_size, seed, max_new_tokens)
    cached = can_use_a_cache(model, min(bucket(longest + max_new_tokens), context))
    point = turning_point(model.config.rope_scaling) if isinstance(model, Decoder) else None
    made, cache, cached_until, reread = 0, None, 0, Rereader(parts, execution)
    while made < max_new_tokens:
        if cache is not None and made < cached_until:
            turn = TURNS.get(execution.platform, 1)
            stop = min(made + (chunk_size or turn), cached_until)
            # A turn that goes past the stop spoils the cache, so it must be the cache's last.
            turn = turn if stop == cached_until or (stop - made) % turn == 0 else 1
            state, cache, buffer = decode(parts, cache, state, stop, sampler, execution, turn)
            new = on_host(buffer)[:, : int(state.made) - made]
        else:
            # Past the context, mini-llm reads the last tokens again from position 0 for each new
            # one. A rolling cache would give other logits.
            windows = [row[-context:] for row in rows]
            width = min(bucket(max(map(len, windows)), len(rows)), context)
            if cached:
                # Where longrope changes its rates, the rows are read again too.
                reach = min(context, point) if point and longest + made <= point else context
                cached_until = min(max_new_tokens, max(made + 1, reach - longest + 1))
                room = cached_until - made - 1
                capacity, padded = width + (room and bucket(room)), _left_padded(windows, width)
                state, cache = _prefill(parts, *padded, state, sampler, capacity, execution)
            else:
                state = sampler.draw(reread(windows, width), state)
            new = on_host(state.last)[:, None]
        require(state.finite, "The model's logits are not finite; check its weights for NaN.")
        made, finished = made + new.shape[1], on_host(state.finished).copy()
        rows = [np.concatenate([row, more]) for row, more in zip(rows, new, strict=True)]
        yield new, finished
        if finished.all():
            return


def _require_memory(
    model: nnx.Module, rows: int, length: int, new: int, execution: Execution
) -> None:
    what, remedy = f"Sampling {rows:,} x {new:,} tokens", "ask for fewer with --max-new-tokens"
    require_on_host(8 * rows * new, what, remedy)  # The rows, and the copy that is returned.
    require_within("max_new_tokens", new)
    if isinstance(model, Decoder):
        needed = (
            cache_bytes(model.config, rows * length, execution) + 4 * rows * model.config.vocab_size
        )
        require_on_devices(needed, what, f"{remedy}, or give fewer prompts")


def can_use_a_cache(model: nnx.Module, length: int) -> bool:
    if not isinstance(model, Decoder):
        return False
    try:
        return not differences(model) or bool(require_cache_works(model, length))
    except NoCache as error:
        log.warning("%s, so it is sampled slowly, without.", error.cause)
        return False


def _checked_rows(prompts: Prompts) -> list[np.ndarray]:
    rows = [np.asarray(row) for row in prompts]
    require(
        rows and all(row.ndim == 1 and row.size and row.dtype.kind in "iu" for row in rows),
        "Prompts must be rows of at least one token id each; for one prompt, pass [ids].",
    )
    return rows


def bucket(length: int, rows: int = 1) -> int:
    """Few distinct shapes, so that few programs are compiled: 16, 32, ... 256, 384, 512, 768..."""
    power = max(SHORTEST_BUCKET, 1 << (length - 1).bit_length())
    if rows >= MANY_ROWS:  # Their padding takes longer than compiling for more widths.
        return length + -length % max(SHORTEST_BUCKET, power // 8)
    return 3 * power // 4 if 256 < length <= 3 * power // 4 else power


def _left_padded(
    rows: list[np.ndarray], width: int
) -> tuple[Int[np.ndarray, "batch time"], Int[np.ndarray, " batch"]]:
    padding = np.array([width - len(row) for row in rows], np.int32)
    return np.stack([np.pad(row, (width - len(row), 0)) for row in rows]), padding


def next_logits(
    parts: Any,
    tokens: Int[Array, "batch time"],
    cache: OpenCache,
    execution: Execution,
    at: Any = -1,
) -> Float[Array, "batch vocab"]:
    decoder = for_inference(nnx.unflatten(*parts), Context(execution, cache=cache))
    with execution.as_default():
        if any(overrides(decoder, Decoder, method) for method in LAST_STEPS):
            return decoder(tokens)[:, at].astype(jnp.float32)
        # Of a long prompt, only that position goes through the head.
        return decoder.unembed(decoder.hidden_states(tokens)[:, at][:, None])[:, 0]


@jax.jit(static_argnames=("sampler", "capacity", "execution"))
def _prefill(
    parts: Any,
    tokens: Int[Array, "batch time"],
    padding: Int[Array, " batch"],
    state: Progress,
    sampler: Sampler,
    capacity: int,
    execution: Execution,
) -> tuple[Progress, KVCache]:
    cache = OpenCache.empty(padding, capacity, tokens.shape[1])
    return sampler.draw(next_logits(parts, tokens, cache, execution), state), cache.close()


@jax.jit(static_argnames=("sampler", "execution", "turn"), donate_argnames="cache")
def decode(
    parts: Any,
    cache: KVCache,
    state: Progress,
    stop: int,
    sampler: Sampler,
    execution: Execution,
    turn: int,
) -> tuple[Progress, KVCache, Int[Array, "batch capacity"]]:
    Carry = tuple[Progress, KVCache, Array]

    def unfinished(carry: Carry) -> Bool[Array, ""]:
        return (carry[0].made < stop) & ~carry[0].finished.all()

    def one_token(carry: Carry) -> Carry:
        before, cache, new = carry
        opened = OpenCache(cache, cache.capacity, 1)
        after = sampler.draw(next_logits(parts, before.last[:, None], opened, execution), before)
        new = new.at[:, before.made - state.made].set(after.last)
        if turn > 1:
            after = jax.tree.map(
                functools.partial(jax.lax.select, unfinished(carry)), after, before
            )
        return after, opened.close(), new

    def one_turn(carry: Carry) -> Carry:
        return jax.lax.fori_loop(0, turn, lambda _, carry: one_token(carry), carry)

    new = jnp.zeros((len(state.last), cache.capacity), jnp.int32)
    return jax.lax.while_loop(unfinished, one_turn if turn > 1 else one_token, (state, cache, new))
