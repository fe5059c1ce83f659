"""Trials of whether a changed decoder can take the shortcuts that the stock one can.

A layer that mixes positions by itself, such as a convolution, knows nothing of packing or of the
cache. Nothing in its structure shows that, so the model is tried.
"""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from minillm_jax._errors import InputError
from minillm_jax._model.binding import Binding, bind
from minillm_jax._model.cache import OpenCache
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.pure import Portable, for_inference, portable
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._model.stock import what_differs
from minillm_jax._ops.execution import Execution
from minillm_jax._user_code import described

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


class NoCache(InputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; call it on the whole sequence.")
        self.cause = cause


def require_cache_works(model: Decoder, length: int) -> bool | Bool[Array, ""]:
    """`length` tokens, read with padding and then one by one, must give the usual logits.

    Inside a JAX transformation nothing can be raised, and the result says whether they do.
    """
    if what_differs(model) is None:
        return True
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, max(length, 2)))
    leaves, structure = jax.tree.flatten(weights := portable(model))
    if _PASSED and _PASSED[0].is_of(structure, leaves, length):
        return True
    try:
        with FLOAT32.as_default():
            works = _cached_trial(weights, tokens)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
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
