"""The weights of any JAX port, by name. It needs no PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from minillm_jax._base.errors import require
from minillm_jax._model.skeleton import Skeleton, named_arrays, path_name


@dataclass(frozen=True)
class Tree:
    """An NNX module or a pytree, as its float arrays by name."""

    weights: dict[str, Any]
    filled: Callable[[Mapping[str, Any]], Any]
    """A new module or pytree, with these weights in place of its own."""
    variables: frozenset[str] = frozenset()
    """Those of an NNX module that are no parameters, such as running statistics."""

    @classmethod
    def of(cls, holder: Any) -> "Tree":
        variables: frozenset[str] = frozenset()
        if isinstance(holder, nnx.Module):
            leaves, skeleton = named_arrays(holder), Skeleton.of(holder)
            rebuild, variables = skeleton.fill, frozenset(skeleton.variables)
        else:
            with_paths, structure = jax.tree.flatten_with_path(holder)
            leaves = {path_name(path) or "params": leaf for path, leaf in with_paths}
            require(len(leaves) == len(with_paths), "Two of the params have one name; rename one.")

            def rebuild(arrays: Mapping[str, Any]) -> Any:
                return jax.tree.unflatten(structure, arrays.values())

        weights = {name: leaf for name, leaf in leaves.items() if is_float(leaf)}
        rest = {name: None if name in weights else leaf for name, leaf in leaves.items()}
        return cls(
            weights,
            lambda arrays: rebuild({**rest, **weights, **arrays}),
            variables.intersection(weights),
        )


def is_float(array: Any) -> bool:
    return hasattr(array, "shape") and bool(jnp.issubdtype(array.dtype, jnp.floating))


def is_abstract(weight: Any) -> bool:
    return not isinstance(weight, jax.Array | np.ndarray | np.generic)


def sharding_of(weight: Any) -> jax.sharding.Sharding | None:
    """None for one that is simply on the default device."""
    sharding = getattr(weight, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        if sharding.mesh.empty:
            return None
        mesh = jax.sharding.get_mesh()  # `eval_shape` keeps only a mesh's axes, not its devices.
        require(
            mesh.shape == sharding.mesh.shape,
            "The port's shardings name no devices; make this call inside its jax.set_mesh(mesh).",
        )
        return sharding.update(mesh=mesh)
    return sharding if is_abstract(weight) or getattr(weight, "committed", False) else None


def zeros_for(weight: Any) -> jax.Array:
    return jax.device_put(np.zeros(weight.shape, weight.dtype), sharding_of(weight))
