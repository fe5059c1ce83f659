"""A conversation's KV cache, kept between turns so that only what is new has to be read."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm_jax._base.errors import require
from minillm_jax._base.types import Precision
from minillm_jax._inference.generate import Chunk, can_use_a_cache, decode, next_logits
from minillm_jax._inference.sampler import Sampler
from minillm_jax._model import traits
from minillm_jax._model.cache import KVCache, OpenCache
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.decoding import empty_cache
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import on_host

READ_AT_ONCE = 32
FIRST_CAPACITY = 1024


class KeptCache:
    def __init__(self, model: Decoder, precision: Precision | None) -> None:
        self._config, self._parts = model.config, nnx.flatten(model)
        self._execution = traits.execution_for(model, precision)
        self._piece = min(READ_AT_ONCE, model.config.context_len)
        self._cache = empty_cache(self._parts, 1, FIRST_CAPACITY, self._execution)
        self._held: list[int] = []

    @classmethod
    def of(cls, model: nnx.Module, precision: Precision | None) -> "KeptCache | None":
        """None for a model that must read the whole conversation again."""
        if not isinstance(model, Decoder) or turning_point(model.config.rope_scaling):
            return None
        works = can_use_a_cache(model, min(model.config.context_len, FIRST_CAPACITY))
        return cls(model, precision) if works else None

    def stream(
        self, rows: Sequence[Sequence[int]], most: int, sampler: Sampler, seed: int
    ) -> Iterator[Chunk]:
        """As `generate.stream`, for one row. It stops where the context ends."""
        [row] = map(list, rows)
        most = min(most, self._config.context_len + 1 - len(row))
        state = sampler.start([np.array(row)], self._config.vocab_size, seed, most)
        for made in range(most):
            if made:
                self._make_room(len(self._held) + 1)
                self._held.append(int(state.last[0]))
                state, self._cache, _ = decode(
                    self._parts, self._cache, state, made + 1, sampler, self._execution, 1
                )
            else:
                state = sampler.draw(self._read(row), state)
            require(state.finite, "The model's logits are not finite; check its weights for NaN.")
            yield on_host(state.last)[:, None], (finished := on_host(state.finished))
            if finished.all():
                return

    def _read(self, row: list[int]) -> Float[Array, "1 vocab"]:
        """From the first token that differs, since a template may rewrite the earlier turns."""
        kept = len(commonprefix([self._held, row[:-1]]))
        self._make_room(len(row) + self._piece)
        for start in range(kept, len(row), self._piece):
            piece = row[start : start + self._piece]
            ids = np.pad([piece], ((0, 0), (0, self._piece - len(piece)))).astype(np.int32)
            logits, self._cache = _read(
                self._parts, self._cache, ids, start, len(piece), self._execution
            )
        self._held = row
        return logits

    def _make_room(self, slots: int) -> None:
        while (capacity := self._cache.capacity) < slots:
            after = ((0, 0), (0, 0), (0, capacity), (0, 0))
            layers = jax.tree.map(lambda x, after=after: jnp.pad(x, after), self._cache.layers)
            self._cache = self._cache._replace(layers=layers)


@jax.jit(static_argnames="execution", donate_argnames="cache")
def _read(
    parts: Any,
    cache: KVCache,
    ids: Int[Array, "1 piece"],
    start: int,
    count: int,
    execution: Execution,
) -> tuple[Float[Array, "1 vocab"], KVCache]:
    """The padding after `count` ids fills slots that are written again before any is seen."""
    opened = OpenCache(cache._replace(length=jnp.int32(start)), cache.capacity, ids.shape[1])
    logits = next_logits(parts, ids, opened, execution, count - 1)
    return logits, opened.close()._replace(length=jnp.int32(start + count))
