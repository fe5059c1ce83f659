"""Trials of whether a changed decoder can take the shortcuts that the stock one can.

A layer that mixes positions by itself, such as a convolution, knows nothing of packing or of the
cache. Nothing in its structure shows that, so the model is tried.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from minillm_jax._model.binding import Binding, bind
from minillm_jax._model.cache import OpenCache
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.pure import Portable, for_inference, portable
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._model.stock import what_differs
from minillm_jax._ops.execution import Execution

ROUNDING = 1e-4  # Relative L2, between two orders of the same float32 arithmetic.
EXAMPLE_LENGTH = 512
FLOAT32 = Execution("float32", shortcuts=True)


def keeps_examples_apart(model: Decoder) -> bool:
    """Whether two packed examples give the same logits in either order.

    The weights are random, since a gate that starts at 0 would hide a leak until it has learnt.
    """
    skeleton, length = Skeleton.of(model), min(EXAMPLE_LENGTH, model.config.context_len // 2)
    first, second = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, length))
    tokens = np.array([[*first, *second], [*second, *first]], np.int32)
    segments = jnp.repeat(jnp.array([[1, 2], [1, 2]]), length, axis=1)
    variables = {
        name: jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x
        for name, x in named_arrays(model).items()
        if name in skeleton.variables
    }

    @jax.jit
    def trial(variables: dict[str, Array]) -> Bool[Array, ""]:
        weights = {}
        for index, (name, slot) in enumerate(skeleton.weights.items()):
            noise = jax.random.uniform(jax.random.key(index), slot.shape, minval=-1)
            weights[name] = noise * slot.shape[-1] ** -0.5 if slot.shape[1:] else 1 + noise / 2
        copy = for_inference(skeleton.fill(weights | variables))
        logits = bind(copy, Binding(FLOAT32, segments=segments))(tokens)
        return agree(logits[0], jnp.roll(logits[1], length, axis=0))

    with FLOAT32.as_default():
        return length == 0 or bool(trial(variables))


def decodes_with_a_cache(model: Decoder, length: int) -> bool | Bool[Array, ""]:
    """Whether `length` tokens, read with padding and then one by one, give the usual logits."""
    if what_differs(model) is None:
        return True
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, max(length, 2)))
    try:
        with FLOAT32.as_default():
            return _cached_trial(portable(model), tokens)
    except Exception:  # Whatever the caller's layers raise. Without a cache it would show again.
        return False


@jax.jit
def _cached_trial(model: Portable, tokens: Array) -> Bool[Array, ""]:
    def logits(ids: Array, cache: OpenCache | None = None) -> Array:
        return bind(for_inference(model), Binding(FLOAT32, cache=cache))(ids)[0]

    time = tokens.shape[1]
    prompt = OpenCache.empty(jnp.ones(1, jnp.int32), time + 1, time)
    read = logits(jnp.pad(tokens[:, :-1], ((0, 0), (1, 0))), prompt)[1:]
    stepped, whole = logits(tokens[:, -1:], OpenCache(prompt.close(), time + 1, 1)), logits(tokens)
    return agree(read, whole[:-1]) & agree(stepped, whole[-1:])


def agree(
    found: Float[Array, "rows vocab"],
    expected: Float[Array, "rows vocab"],
    rounding: float = ROUNDING,
) -> Bool[Array, ""]:
    """In every row. A token that is ruled out, with -inf or a huge number, must be so in both."""
    ruled_out = expected < -1e4
    error = jnp.where(ruled_out, found >= -1e4, found - expected)
    size = jnp.linalg.norm(jnp.where(ruled_out, 0, expected), axis=-1)
    return (jnp.linalg.norm(error, axis=-1) <= rounding * size).all()
