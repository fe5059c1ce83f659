"""A decoder's weights by their stored names, and the seed that they were drawn with."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from minillm_jax._base.limits import require_on_devices
from minillm_jax._model.layers import Block, Linear, RMSNorm
from minillm_jax._model.skeleton import Arrays, check_shapes, named_leaves, shapes_of, stored_name


@dataclass(frozen=True)
class Seed:
    """The key that drew a decoder, by which `train` tells that it has learnt no vocabulary yet.

    All seeds compare equal, so that two models are one kind of pytree and share compiled programs.
    A key that a compiled function has swapped does no harm, as it is checked against the weights.
    """

    key: PRNGKeyArray | None = field(default=None, compare=False)


def numbered_keys(rngs: nnx.Rngs, abstract: nnx.Module) -> tuple[Any, Seed]:
    """What a decoder's layers draw from: for each matrix, a key from its place among the weights.

    That numbering is what a seed has meant in every release.
    """
    key, shapes = rngs.params(), shapes_of(stock_weights(abstract)).values()
    if not (is_traced := isinstance(key, jax.core.Tracer)):
        count = sum(map(math.prod, shapes))
        require_on_devices(4 * count, f"A model of {count:,} parameters", "choose a smaller one")
    places = [place for place, shape in enumerate(shapes) if len(shape) > 1]
    numbers = itertools.chain(places, itertools.count(len(shapes)))
    keys = SimpleNamespace(params=lambda: jax.random.fold_in(key, next(numbers)))
    return keys, Seed(None if is_traced else key)


def stock_weights(decoder: nnx.Module) -> dict[str, nnx.Param]:
    """The parameters that `Decoder.__init__` has just made, in the order of their keys."""

    def walk(module: nnx.Module, path: tuple[str, ...]) -> Iterator[tuple[str, nnx.Param]]:
        for name, part in vars(module).items():
            if isinstance(part, nnx.Param):
                yield stored_name((*path, name), isinstance(module, Linear | RMSNorm)), part
            elif isinstance(part, Block):
                yield from sorted(walk(part, (*path, name)), key=lambda w: w[0].endswith(last))
            elif isinstance(part, nnx.Module):
                yield from walk(part, (*path, name))

    last, own = ("_bias", ".q_norm", ".k_norm"), ("embed", "layers", "norm", "head")
    return {name: weight for name, weight in walk(decoder, ()) if name.split(".")[0] in own}


def get_weights(model: nnx.Module, abstract: nnx.Module) -> Arrays:
    """The stock decoder's weights in their usual order, and then any others."""
    found = {name: x for name, held, x in named_leaves(model) if isinstance(held, nnx.Param)}
    return {name: found[name] for name in stock_weights(abstract) if name in found} | found


def set_weights(decoder: nnx.Module, weights: Mapping[str, Any]) -> None:
    parameters = stock_weights(decoder)
    check_shapes(shapes_of(weights), shapes_of(parameters), "weights")
    for name, parameter in parameters.items():
        value = weights[name]
        # On a CPU, JAX would otherwise share the caller's buffer and change when it does.
        parameter.set_value(jnp.asarray(value.copy()) if isinstance(value, np.ndarray) else value)
