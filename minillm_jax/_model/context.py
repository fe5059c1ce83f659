"""What the blocks of one forward pass share, behind the few methods that a layer needs."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax import _ops as ops
from minillm_jax._base.errors import require
from minillm_jax._model.cache import OpenCache
from minillm_jax._model.rope import Rope, Rotation, rotate, rotation_at
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import Keys, Queries, attention_weights
from minillm_jax._ops.token_ids import Tokens
from minillm_jax._ops.visibility import Visibility

UNSET: Any = None
"""Until `for_tokens` fills it in, which is before any block sees it."""


@jax.tree_util.register_static  # Or Flax would take its arrays for those of a module that holds it.
@dataclass(frozen=True, eq=False)
class Context:
    """What a forward pass needs besides the weights. The decoder hands it to every block."""

    execution: Execution
    tokens: Int[Array, "batch time"] = UNSET
    """The ids of this call, [batch, time]. With a KV cache, they are only the new ones."""
    positions: Int[Array, "#batch time"] = UNSET
    """Each token's position in its own example, from 0, as [batch, time] or [1, time]."""
    dropout_key: PRNGKeyArray | None = None
    attention_mask: Tokens | None = None
    segments: Tokens | None = None
    cache: OpenCache | None = None
    recorded: dict[str, list[Array]] | None = None
    _place: tuple[int, ...] = ()
    _rotations: dict[Rope, Rotation] = field(default_factory=dict)

    def at(self, place: int | Int[Array, ""]) -> "Context":
        """The same context, with random numbers of its own for one numbered place."""
        dropout = self._dropout(0.0).at(place)
        return dataclasses.replace(self, dropout_key=dropout.key, _place=dropout.place)

    def dropout(self, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
        """Dropout, while training. Two calls on one context drop the same elements; see `at`."""
        return self._dropout(rate)(x)

    def rotate(self, x: Queries, rope: Rope) -> Queries:
        """Applies RoPE to queries or keys."""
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
        segments = None if self.segments is None else jnp.asarray(self.segments)
        visible, execution = Visibility(causal, window, segments, cap), self.execution
        if self.recorded is not None:
            mask = visible.mask(q.shape[1])
            weights = attention_weights(q, k.swapaxes(1, 2), mask, execution, cap)
            self._record("attention_weights", weights)
        return self._attention(q, k, v, visible, self._dropout(dropout))

    def _attention(
        self, q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout
    ) -> Queries:
        attention = self.cache.attend if self.cache else ops.attention
        return attention(q, k, v, visible, dropout, self.execution)

    def _record(self, name: str, x: Array) -> None:
        if self.recorded is not None:  # For `activations`.
            self.recorded[name].append(x)

    def _dropout(self, rate: float) -> Dropout:
        return Dropout(rate, self.dropout_key, self._place)


def for_tokens(given: Context, tokens: Tokens, rope: Rope) -> Context:
    """Completes what the caller has given into the context of one forward pass."""
    for name in ("positions", "attention_mask", "segments"):
        shape = getattr(getattr(given, name), "shape", tokens.shape)
        require(
            shape == tokens.shape or (name == "positions" and shape == (1, tokens.shape[1])),
            f"The tokens have the shape {tokens.shape}, but {name} has {shape}; "
            f"pass {name}= for these tokens.",
        )
    positions, segments = _positions_and_segments(given, tokens.shape[1])
    return dataclasses.replace(
        given,
        tokens=jnp.asarray(tokens),
        positions=positions,
        segments=segments,
        _rotations={rope: rotation_at(rope, positions)},  # Once, outside any loop over the layers.
    )


def _positions_and_segments(
    given: Context, time: int
) -> tuple[Int[Array, "#batch time"], Tokens | None]:
    """Each token's position, and the segment that it attends within."""
    if (cache := given.cache) is not None:
        return cache.positions, (cache.positions >= 0).astype(jnp.int32)
    is_token, segments = given.attention_mask, given.segments
    positions = jnp.arange(time)[None]
    if is_token is not None:
        is_token = jnp.asarray(is_token != 0, jnp.int32)
        positions = jnp.cumsum(is_token, axis=1) - is_token
    if segments is not None:  # Each packed example starts again from position 0.
        segments = jnp.asarray(segments)
        starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), positions, 0)
        positions = positions - jax.lax.cummax(starts, axis=1)
    if is_token is not None:  # Padding makes segments of its own.
        segments = is_token + (0 if segments is None else 2 * segments)
    return positions if given.positions is None else given.positions, segments
