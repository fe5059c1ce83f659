"""Muon, as `torch.optim.Muon` computes it, for the hidden matrices."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from minillm_jax._base.types import Shape
from minillm_jax._model.skeleton import Arrays
from minillm_jax._train.settings.recipe import Recipe

COEFFICIENTS, ITERATIONS, SMALLEST_NORM = (3.4445, -4.775, 2.0315), 5, 1e-7

Stack = Float[Array, "count rows columns"]


def muon(
    recipe: Recipe,
    matrices: Mapping[str, Shape],
    for_the_rest: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`matrices` has the shape in which each weight is a matrix, or a stack of them."""

    def parted(arrays: Arrays) -> list[Arrays]:
        return [{n: x for n, x in arrays.items() if (n in matrices) == s} for s in (True, False)]

    def init(weights: Arrays) -> dict[str, Arrays]:
        own, rest = parted(weights)
        return {"momentum": optax.tree.zeros_like(own), **for_the_rest.init(rest)}

    def update(
        gradients: Arrays, state: Any, weights: Any = None, *, steps_done: Any, lr: Any
    ) -> tuple[Arrays, dict[str, Arrays]]:
        (own, rest), others = parted(gradients), dict(state)
        beta, rate, before = recipe.muon_momentum, lr * recipe.muon_lr_scale, others.pop("momentum")
        momentum = {name: before[name] + (1 - beta) * (own[name] - before[name]) for name in own}
        ahead = {name: m - (1 - beta) * (m - own[name]) for name, m in momentum.items()}
        steps = _each_orthogonal({name: x.reshape(matrices[name]) for name, x in ahead.items()})
        steps = {n: _size(recipe, x.shape[-2:]) * x.reshape(own[n].shape) for n, x in steps.items()}
        updates = {n: -rate * (recipe.muon_weight_decay * weights[n] + x) for n, x in steps.items()}
        more, others = for_the_rest.update(
            rest, others, parted(weights)[1], steps_done=steps_done, lr=lr
        )
        return updates | more, {"momentum": momentum, **others}

    return optax.GradientTransformationExtraArgs(init, update)


def _size(recipe: Recipe, shape: Shape) -> float:
    if recipe.muon_scaling == "match_rms_adamw":
        return 0.2 * math.sqrt(max(shape))
    return math.sqrt(max(1, shape[0] / shape[1]))


def _each_orthogonal(matrices: Arrays) -> Arrays:
    """Matrices of one shape go through together, which keeps the program small."""
    alike, done = defaultdict(list), Arrays()
    for name, matrix in matrices.items():
        alike[matrix.shape].append(name)
    for shape, names in alike.items():
        rows, columns = shape[-2:]
        stack = jnp.stack([matrices[name].astype(jnp.bfloat16) for name in names])
        stack = stack.reshape(-1, rows, columns)
        stack = _orthogonal(stack.mT).mT if rows > columns else _orthogonal(stack)
        done |= dict(zip(names, stack.reshape(-1, *shape).astype(jnp.float32), strict=True))
    return done


def _orthogonal(x: Stack) -> Stack:
    """Newton-Schulz steps bring every singular value near 1. Each result rounds to bfloat16."""
    a, b, c = COEFFICIENTS

    def times(left: Stack, right: Stack) -> Stack:
        return jnp.matmul(left, right, precision="default", preferred_element_type=jnp.float32)

    def wide(values: Stack) -> Stack:
        return values.astype(jnp.float32)

    def rounded(values: Stack) -> Stack:  # XLA may skip a mere cast.
        return jax.lax.reduce_precision(values, 8, 7).astype(jnp.bfloat16)

    norm = rounded(jnp.linalg.norm(wide(x), axis=(1, 2), keepdims=True))
    x = rounded(wide(x) / jnp.maximum(wide(norm), SMALLEST_NORM))
    for _ in range(ITERATIONS):
        gram = rounded(times(x, x.mT))
        polynomial = rounded(b * wide(gram) + c * times(gram, gram))
        x = rounded(a * wide(x) + times(polynomial, x))
    return x
