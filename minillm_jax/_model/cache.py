"""The keys and values of the tokens read so far, in buffers whose shape never changes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._model.config import ModelConfig


class LayerCache(NamedTuple):
    keys: Float[Array, "batch kv_heads capacity dim"]
    values: Float[Array, "batch kv_heads capacity dim"]

    def write(
        self,
        keys: Float[Array, "batch time kv_heads dim"],
        values: Float[Array, "batch time kv_heads dim"],
        slot: int | Int[Array, ""],
    ) -> "LayerCache":
        def put(buffer: Array, new: Array) -> Array:
            new = new.swapaxes(1, 2).astype(buffer.dtype)
            if new.shape[0] == new.shape[2] == 1:
                # For one token of one row, XLA's CPU backend would copy the buffer to update a
                # slice of it. It scatters in place.
                heads = jnp.arange(new.shape[1])
                return buffer.at[0, heads, slot].set(new[0, :, 0], unique_indices=True)
            return jax.lax.dynamic_update_slice_in_dim(buffer, new, slot, axis=2)

        return LayerCache(put(self.keys, keys), put(self.values, values))


class KVCache(NamedTuple):
    layers: tuple[LayerCache, ...]
    length: Int[Array, ""]
    """Slots filled, padding included."""
    padding: Int[Array, " batch"]
    """Slots before each row's first token. Rows of unequal length are padded on the left."""

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int, dtype: DTypeLike) -> "KVCache":
        shape = (batch, config.n_kv_heads, capacity, config.head_dim)
        layers = tuple(
            LayerCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
            for _ in range(config.n_layers)
        )
        return cls(layers, jnp.int32(0), jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        return self.layers[0].keys.shape[2]

    def next_positions(self, time: int) -> Int[Array, "batch time"]:
        """Negative for padding."""
        return self.length + jnp.arange(time)[None] - self.padding[:, None]

    def visible_to_next(self, time: int) -> Bool[Array, "batch time capacity"]:
        reader = self.next_positions(time)[:, :, None]
        slot = (jnp.arange(self.capacity)[None] - self.padding[:, None])[:, None]
        # Padding sees itself, so that its softmax has something to normalise.
        return (slot <= reader) & ((slot >= 0) | (slot == reader))
