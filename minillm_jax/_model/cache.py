"""The keys and values of the tokens read so far, in buffers whose shape never changes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from minillm_jax import _ops as ops
from minillm_jax._base.errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Keys, LayerCache, Queries
from minillm_jax._ops.visibility import Visibility

OTHER_MODELS = "The cache has another number of layers; make it with this model's new_cache."


class KVCache(NamedTuple):
    layers: tuple[LayerCache, ...]
    length: Int[Array, ""]
    """Slots filled, padding included."""
    padding: Int[Array, " batch"]
    """Slots before each row's first token. Rows of unequal length are padded on the left."""

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]


class OpenCache:
    """A cache during one forward pass. Each attention that runs takes the next layer of it."""

    def __init__(self, before: KVCache, capacity: int, time: int) -> None:
        """A cache with no layers yet gets them, in whichever shapes the model's attention has."""
        self.before, self.capacity, self.time = before, capacity, time
        self.written: list[LayerCache] = []

    @classmethod
    def empty(cls, padding: Int[Array, " batch"], capacity: int, time: int) -> "OpenCache":
        return cls(KVCache((), jnp.int32(0), padding), capacity, time)

    @property
    def was_empty(self) -> bool:
        return not self.before.layers

    @property
    def positions(self) -> Int[Array, "batch time"]:
        """Negative for padding."""
        return self.before.length + jnp.arange(self.time)[None] - self.before.padding[:, None]

    @property
    def fits(self) -> Bool[Array, ""]:
        return self.before.length + self.time <= self.capacity

    def mask(self, visible: Visibility) -> Bool[Array, "batch time capacity"]:
        reader = self.positions[:, :, None]
        slot = (jnp.arange(self.capacity)[None] - self.before.padding[:, None])[:, None]
        # Padding sees itself, so that its softmax has something to normalise.
        return visible.in_reach(reader, slot) & ((slot >= 0) | (slot == reader))

    def attend(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        visible: Visibility,
        dropout: Dropout,
        execution: Execution,
    ) -> Queries:
        """Adds the keys and values to the next layer, and attends to all that it then holds."""
        require(visible.causal, "Attention that looks ahead cannot use a cache.")
        if self.was_empty:  # A first, long prompt takes attention in linear memory.
            shapes = [(len(x), x.shape[2], self.capacity, x.shape[3]) for x in (k, v)]
            layer = LayerCache(*(jnp.zeros(shape, execution.matmul_dtype) for shape in shapes))
            self.written.append(layer.write(k, v, self.before.length))
            return ops.attention(q, k, v, visible, dropout, execution)
        require(len(self.written) < len(self.before.layers), OTHER_MODELS)
        layer, slot = self.before.layers[len(self.written)], self.before.length
        out, layer = ops.cached_attention(
            q, k, v, layer, slot, self.mask(visible), dropout, execution, visible.cap
        )
        self.written.append(layer)
        return out

    def close(self) -> KVCache:
        require(self.written, "The model's attention does not use context.attend, so has no cache.")
        require(len(self.before.layers) in (0, len(self.written)), OTHER_MODELS)
        return KVCache(tuple(self.written), self.before.length + self.time, self.before.padding)


def is_stale_after(cache: KVCache, time: int, turning_point: int | None) -> bool | Bool[Array, ""]:
    """Whether `time` more tokens would change how those that it holds are rotated."""
    if turning_point is None:
        return False
    held = cache.length - cache.padding.min()
    return (held > 0) & (held <= turning_point) & (held + time > turning_point)


def cache_bytes(config: ModelConfig, tokens: int, execution: Execution) -> int:
    values = 2 * config.n_layers * config.n_kv_heads * config.head_dim * tokens
    return values * jnp.dtype(execution.matmul_dtype).itemsize
