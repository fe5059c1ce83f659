"""Any module as named arrays, and the structure that takes them back."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._base.types import Shape
from minillm_jax._model.layers import Linear, RMSNorm
from minillm_jax._ops.sharding import AXES, Axes, check_axes

Arrays = dict[str, Array]

PASSING = (nnx.Intermediate, nnx.Perturbation)
"""Variables that a call leaves behind for its caller. They are no part of the model."""


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: np.dtype
    is_weight: bool
    axes: Axes | None = None
    key_kind: Any = None
    """For a random key, which is held as its integers, the generator that it belongs to."""


@dataclass(frozen=True, eq=False)
class Skeleton:
    slots: dict[str, ArraySpec]
    _structure: Any

    @classmethod
    def of(cls, module: nnx.Module) -> "Skeleton":
        require_module(module)
        copy = nnx.clone(module)
        nnx.pop(copy, PASSING)
        layers = (at for at, part in nnx.iter_modules(copy) if isinstance(part, Linear | RMSNorm))
        ours = {stored_name((*at, name), True) for at in layers for name in ("weight", "bias")}
        slots = {name: _spec(name, held, x, name in ours) for name, held, x in named_leaves(copy)}
        return cls(slots, jax.tree.structure(nnx.flatten(copy)))

    @property
    def weights(self) -> dict[str, ArraySpec]:
        return {name: slot for name, slot in self.slots.items() if slot.is_weight}

    @property
    def variables(self) -> dict[str, ArraySpec]:
        return {name: slot for name, slot in self.slots.items() if not slot.is_weight}

    @property
    def parameters(self) -> int:
        return sum(math.prod(slot.shape) for slot in self.weights.values())

    def fill(self, arrays: Mapping[str, Any]) -> Any:
        """A new module that holds these arrays."""
        leaves = [from_stored(arrays[name], slot.key_kind) for name, slot in self.slots.items()]
        return nnx.unflatten(*jax.tree.unflatten(self._structure, leaves))


def require_module(module: object) -> None:
    hint = "; make an instance of it" if isinstance(module, type) else ""
    require(
        isinstance(module, nnx.Module),
        f"The model must be a Flax NNX module, not {type(module).__name__}{hint}.",
    )


def named_arrays(module: nnx.Module) -> Arrays:
    """Weights and other variables alike, as they are stored."""
    return {name: to_stored(leaf) for name, _, leaf in named_leaves(module)}


def named_leaves(module: nnx.Module) -> Iterator[tuple[str, Any, Any]]:
    """Each array's stored name, the variable that holds it, and the array, in JAX's order."""
    ours = {path for path, part in nnx.iter_modules(module) if isinstance(part, Linear | RMSNorm)}
    taken: collections.Counter[str] = collections.Counter()
    for path, held in nnx.flatten(module)[1]:
        if isinstance(held, PASSING):
            continue
        value = held.get_raw_value() if isinstance(held, nnx.Variable) else held
        for inner, leaf in jax.tree.leaves_with_path(value):
            name = ".".join(filter(None, [stored_name(path, path[:-1] in ours), path_name(inner)]))
            taken[name] += 1
            require(taken[name] == 1, f"Two of the module's arrays go by {name}; rename one.")
            yield name, held, leaf


def stored_name(path: tuple[Any, ...], in_our_layer: bool) -> str:
    """The path with dots. Our layers' `q.weight` and `q.bias` go by `q` and `q_bias`."""
    owner = ".".join(map(str, path[:-1]))
    if in_our_layer and owner and path[-1] in ("weight", "bias"):
        return owner if path[-1] == "weight" else f"{owner}_bias"
    return ".".join(map(str, path))


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def key_kind(leaf: Any) -> Any:
    """The generator of a random key, and None for any other array."""
    if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)):
        return None
    kinds: list[Any] = []
    jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), leaf)  # It may be abstract.
    return kinds[0]


def to_stored(leaf: Any) -> Any:
    if key_kind(leaf) is None:
        return np.asarray(leaf, jnp.result_type(leaf)) if np.isscalar(leaf) else leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.eval_shape(jax.random.key_data, leaf)
    return jax.random.key_data(leaf)


def from_stored(array: Array, kind: Any) -> Array:
    if kind is None:
        return array
    wrap = functools.partial(jax.random.wrap_key_data, impl=kind)
    return jax.eval_shape(wrap, array) if isinstance(array, jax.ShapeDtypeStruct) else wrap(array)


def check_shapes(found: Mapping[str, Shape], expected: Mapping[str, Shape], where: object) -> None:
    if faults := shape_faults(found, expected):
        raise InputError(
            f"The tensors in {where} disagree with the config ({faults}). "
            "Check that the config and the weights belong to the same model."
        )


def shape_faults(found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> str:
    """Names the arrays that are missing, extra or misshapen. Empty if none is."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(found[name])}, not {shape}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != shape
        ],
    }
    return "; ".join(f"{kind}: {some_of(names)}" for kind, names in faults.items() if names)


def shapes_of(arrays: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def _spec(name: str, held: Any, leaf: Any, is_ours: bool) -> ArraySpec:
    require(
        not isinstance(leaf, str) and (hasattr(leaf, "shape") or np.isscalar(leaf)),
        f"{name} holds a {type(leaf).__name__}, but a module's variables must be arrays.",
    )
    stored = to_stored(leaf)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(stored.dtype))
    is_weight = isinstance(held, nnx.Param) and jnp.issubdtype(dtype, jnp.floating)
    metadata = held.get_metadata() if isinstance(held, nnx.Variable) else {}
    axes, flaxs = metadata.get("axes"), metadata.get("out_sharding")
    if axes is None and isinstance(flaxs, tuple) and {*flaxs} <= {*AXES, None}:
        axes = flaxs  # As `nnx.with_partitioning` states them.
    if axes is not None:
        if is_ours:  # `nnx.vmap` may have stacked our layers, along new axes in front.
            axes = (None,) * (len(stored.shape) - len(axes)) + tuple(axes)
        check_axes(axes, stored.shape, name)
    return ArraySpec(tuple(stored.shape), dtype, is_weight, axes, key_kind(leaf))
