"""Calling a decoder with a KV cache, and the trial of whether a changed one allows that."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool

from minillm_jax import _ops as ops
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.limits import require_on_devices
from minillm_jax._base.types import Precision
from minillm_jax._base.user_code import described
from minillm_jax._model.cache import KVCache, OpenCache, cache_bytes, is_stale_after
from minillm_jax._model.calls import call_jitted, execution_of, for_inference, set_context
from minillm_jax._model.context import Context
from minillm_jax._model.logits import Logits
from minillm_jax._model.probes import FLOAT32, agree
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.token_ids import Tokens, check_length, checked_tokens

INSIDE_A_TRANSFORM = "it calls its blocks inside a JAX transformation, such as lax.scan"


def new_cache(
    model: Any, batch: int, capacity: int, precision: Precision | None, is_stock: bool
) -> KVCache:
    require(min(batch, capacity) > 0, "A cache needs a positive batch size and capacity.")
    check_length(capacity, model.config.context_len)
    execution = execution_of(model, precision).unrolled()
    needed = cache_bytes(model.config, batch * capacity, execution)
    require_on_devices(needed, f"A cache of {batch:,} x {capacity:,} tokens", "make it smaller")
    works = is_stock or require_cache_works(model, capacity)
    cache = empty_cache(nnx.flatten(model), batch, capacity, execution)
    return cache._replace(length=jnp.where(works, cache.length, capacity + 1))  # Gives NaN.


def extend(
    model: Any, tokens: Tokens, cache: KVCache, precision: Precision | None
) -> tuple[Logits, KVCache]:
    tokens = checked_tokens(tokens, model.config.vocab_size, model.config.context_len)
    batch, time = tokens.shape
    require(batch == len(cache.padding), f"The cache has {len(cache.padding)} rows, not {batch}.")
    needed = time + (0 if isinstance(cache.length, jax.core.Tracer) else int(cache.length))
    require(
        needed <= cache.capacity,
        f"{needed} tokens do not fit a cache of {cache.capacity}; make it with more capacity.",
    )
    stale = is_stale_after(cache, time, point := turning_point(model.config.rope_scaling))
    require(
        isinstance(stale, jax.core.Tracer) or not stale,
        f"LongRoPE changes its frequencies after {point} tokens; read them all again into a new "
        "cache.",
    )
    execution = ops.with_fast_forms(execution_of(model, precision).unrolled())
    return call_jitted(_extend, model, execution, {}, tokens, cache)


def _extend(model: Any, tokens: Tokens, cache: KVCache) -> tuple[Logits, KVCache]:
    opened = OpenCache(cache, cache.capacity, tokens.shape[1])
    logits = set_context(model, Context(execution_of(model), cache=opened))(tokens)
    # Under the caller's jit, a write past the end would land on earlier slots, and look plausible.
    stale = is_stale_after(cache, tokens.shape[1], turning_point(model.config.rope_scaling))
    return jnp.where(opened.fits & ~jnp.asarray(stale), logits, jnp.nan), opened.close()


@jax.jit(static_argnames=("batch", "capacity", "execution"))
def empty_cache(parts: Any, batch: int, capacity: int, execution: Execution) -> KVCache:
    def after_one_token() -> KVCache:
        cache = OpenCache.empty(jnp.zeros(batch, jnp.int32), capacity, 1)
        model = for_inference(nnx.unflatten(*parts), Context(execution, cache=cache))
        model(jnp.zeros((batch, 1), jnp.int32))
        return cache.close()

    return jax.tree.map(jnp.zeros_like, jax.eval_shape(after_one_token))


class NoCache(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; call it on the whole sequence.")
        self.cause = cause


def require_cache_works(model: Any, length: int) -> bool | Bool[Array, ""]:
    """Checks that `length` tokens, read with padding and then one by one, give the usual logits.

    Inside a JAX transformation nothing can be raised, and the result says whether they do.
    """
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, max(length, 2)))
    leaves, structure = jax.tree.flatten(parts := nnx.flatten(model))
    if _PASSED and _PASSED[0].is_of(structure, leaves, length):
        return True
    try:
        with FLOAT32.as_default():
            works = _cached_trial(parts, tokens)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except jax.errors.UnexpectedTracerError:
        raise NoCache(f"This model can have no KV cache, as {INSIDE_A_TRANSFORM}") from None
    except Exception as error:  # Whatever the caller's layers raise.
        raise NoCache(f"With a KV cache this model fails ({described(error)})") from error
    if isinstance(works, jax.core.Tracer):
        return works
    if not works:
        raise NoCache(
            "With a KV cache this model gives other logits, as when a layer mixes positions by "
            "itself"
        )
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        _PASSED[:] = [_Trial(structure, list(map(weakref.ref, leaves)), length)]
    return True


class _Trial(NamedTuple):
    structure: Any
    arrays: list[weakref.ref[Array]]
    length: int

    def is_of(self, structure: Any, arrays: list[Any], length: int) -> bool:
        is_alike = length <= self.length and structure == self.structure
        return is_alike and all(x() is y for x, y in zip(self.arrays, arrays, strict=True))


_PASSED: list[_Trial] = []
"""The last one, so that sampling from one model again and again tries it once."""


@jax.jit
def _cached_trial(parts: Any, tokens: Array) -> Bool[Array, ""]:
    def logits(ids: Array, cache: OpenCache | None = None) -> Array:
        return for_inference(nnx.unflatten(*parts), Context(FLOAT32, cache=cache))(ids)[0]

    time = tokens.shape[1]
    prompt = OpenCache.empty(jnp.ones(1, jnp.int32), time + 1, time)
    read = logits(jnp.pad(tokens[:, :-1], ((0, 0), (1, 0))), prompt)[1:]
    stepped, whole = logits(tokens[:, -1:], OpenCache(prompt.close(), time + 1, 1)), logits(tokens)
    return agree(read, whole[:-1]) & agree(stepped, whole[-1:])
