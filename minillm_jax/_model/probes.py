"""The trial of whether a changed decoder can be given packed examples.

A layer that mixes positions by itself, such as a convolution, knows nothing of packing or of the
cache. Nothing in its structure shows that, so the model is tried.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from minillm_jax._model.calls import for_inference
from minillm_jax._model.context import Context
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._ops.execution import Execution

ROUNDING = 1e-4  # Relative L2, between two orders of the same float32 arithmetic.
EXAMPLE_LENGTH = 512
FLOAT32 = Execution("float32", custom_vjp=True)


def keeps_examples_apart(model: Any) -> bool:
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
        context = Context(FLOAT32, segments=segments)
        logits = for_inference(skeleton.fill(weights | variables), context)(tokens)
        return agree(logits[0], jnp.roll(logits[1], length, axis=0))

    with FLOAT32.as_default():
        return length == 0 or bool(trial(variables))


def agree(
    found: Float[Array, "rows vocab"],
    expected: Float[Array, "rows vocab"],
    rounding: float = ROUNDING,
) -> Bool[Array, ""]:
    """Whether every row agrees. A token ruled out, with -inf or a huge number, must be in both."""
    ruled_out = expected < -1e4
    error = jnp.where(ruled_out, found >= -1e4, found - expected)
    size = jnp.linalg.norm(jnp.where(ruled_out, 0, expected), axis=-1)
    return (jnp.linalg.norm(error, axis=-1) <= rounding * size).all()
