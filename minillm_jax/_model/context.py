"""What the blocks of one forward pass share, behind the few methods that a layer needs."""

import copy

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from minillm_jax import _ops as ops
from minillm_jax._errors import require
from minillm_jax._model.binding import Binding
from minillm_jax._model.rope import Rope, rotate, rotation_at
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.plain import Keys, Queries, attention_weights
from minillm_jax._ops.visibility import Visibility


@jax.tree_util.register_static
class Context:
    """The decoder makes one for each forward pass, and hands it to every block."""

    positions: Int[Array, "#batch time"]
    """Of each token in its own example, from 0."""

    def __init__(self, binding: Binding, time: int, usual_rope: Rope) -> None:
        self._binding, self._dropout = binding, Dropout(key=binding.dropout_key)
        self.positions, self._segments = _layout(binding, time)
        # Once for all the layers, and outside any loop over them.
        self._rotations = {usual_rope: rotation_at(usual_rope, self.positions)}

    def at(self, place: int | Int[Array, ""]) -> "Context":
        """The same context, with random numbers of its own for one numbered place."""
        other = copy.copy(self)
        other._dropout = self._dropout.at(place)
        return other

    def dropout(self, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
        """Only while training. Two calls on one context drop the same elements; see `at`."""
        return self._dropout._replace(rate=rate)(x)

    def rotate(self, x: Queries, rope: Rope) -> Queries:
        """Queries or keys, turned by their positions."""
        if rope.still == rope.head_dim:
            return x
        return rotate(x, self._rotations.get(rope) or rotation_at(rope, self.positions))

    def attend(
        self,
        q: Queries,
        k: Keys,
        v: Keys,
        *,
        causal: bool = True,
        window: int | None = None,
        dropout: float = 0.0,
        scale: float | None = None,
        cap: float | None = None,
    ) -> Queries:
        """softmax(q k / sqrt(dim)) v. It sees to packing, padding, the cache and the kernel.

        `scale` replaces 1 / sqrt(dim). With a `cap`, the scores become cap * tanh(score / cap).
        """
        require(cap is None or cap > 0, f"cap is {cap}; give more than 0, or None.")
        if scale is not None and scale != (usual := q.shape[-1] ** -0.5):
            q = (q.astype(jnp.float32) * (scale / usual)).astype(q.dtype)
        require(window is None or window > 0, f"window is {window}; give 1 or more, or None.")
        run, cache, recorded = self._binding.run, self._binding.cache, self._binding.recorded
        visible = Visibility(causal, window, self._segments, cap)
        dropping = self._dropout._replace(rate=dropout)
        if recorded is not None:
            weights = attention_weights(q, k.swapaxes(1, 2), visible.mask(q.shape[1]), run, cap)
            recorded["attention_weights"].append(weights)
        return (cache.attend if cache else ops.attention)(q, k, v, visible, dropping, run)


def _layout(
    binding: Binding, time: int
) -> tuple[Int[Array, "#batch time"], Int[Array, "batch time"] | None]:
    """Each token's position, and the segment that it attends within."""
    if (cache := binding.cache) is not None:
        return cache.positions, (cache.positions >= 0).astype(jnp.int32)
    is_token, segments = binding.attention_mask, binding.segments
    positions = jnp.arange(time)[None]
    if is_token is not None:
        is_token = (is_token != 0).astype(jnp.int32)
        positions = jnp.cumsum(is_token, axis=1) - is_token
    if segments is not None:  # Each packed example starts again from position 0.
        segments = jnp.asarray(segments)
        starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), positions, 0)
        positions = positions - jax.lax.cummax(starts, axis=1)
    if is_token is not None:  # Padding makes segments of its own.
        segments = is_token + (0 if segments is None else 2 * segments)
    return positions if binding.positions is None else binding.positions, segments
