"""How far a device's float32 functions are from exact. Matmul precision does not govern them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32_EPS = 2.0**-23

# JAX's function, the exact one, and the arguments that it meets in a model.
FUNCTIONS: list[tuple[Callable[..., Any], Callable[..., Any], tuple[float, float]]] = [
    (jnp.exp, np.exp, (-8, 0)),
    (jnp.log, np.log, (1, 100)),
    (jax.nn.sigmoid, lambda x: 1 / (1 + np.exp(-x)), (-4, 4)),
    (jnp.tanh, np.tanh, (-2, 2)),
    (jax.lax.rsqrt, lambda x: x**-0.5, (0.01, 10)),
    (jnp.sin, np.sin, (0, 1000)),
    (jnp.cos, np.cos, (0, 1000)),
]


@functools.cache
def function_error() -> float:
    """The worst one's relative L2 error on the default device. 0 if it is mere rounding."""
    errors = []
    for ours, exact, span in FUNCTIONS:
        x = np.linspace(*span, 4096, dtype=np.float32)
        expected = exact(x.astype(np.float64))
        errors.append(np.linalg.norm(np.asarray(ours(x)) - expected) / np.linalg.norm(expected))
    return float(worst) if (worst := max(errors)) > FLOAT32_EPS else 0.0
