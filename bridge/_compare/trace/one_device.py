"""JAX's equations without their devices, so that each can run by itself on plain arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

CALLS = (
    "jit",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
PLACING = ("pvary", "pcast", "reshard", "mesh_cast", "sharding_constraint", "device_put")
"""These return their operands, on other devices."""


def body_of(equation: Any) -> Any:
    return equation.params.get("call_jaxpr") or equation.params["jaxpr"]


def bind(primitive: Any, params: Mapping[str, Any], *arrays: Any) -> Sequence[Any]:
    unplaced = {key: None if key.endswith("sharding") else x for key, x in params.items()}
    result = primitive.bind(*arrays, **primitive.get_bind_params(unplaced))
    return result if primitive.multiple_results else [result]


def as_a_vmap(equation: Any) -> Any:
    """A `shard_map` as a jaxpr in which each value holds what all the devices have of it."""
    shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    with jax.set_mesh(None), _at_the_line_of(equation):
        return jax.make_jaxpr(_over_devices(equation))(*shapes)


def _over_devices(equation: Any) -> Callable[..., list[Any]]:
    params = equation.params
    manual = params.get("newly_manual_axes") or params["manual_axes"]
    sizes = {axis: size for axis, size in params["mesh"].shape.items() if axis in manual}
    in_axes = [_axes(spec, sizes) for spec in params["in_specs"]]

    def whole(*arrays: Any) -> list[Any]:
        function: Callable[..., Any] = functools.partial(_evaluate, params["jaxpr"])
        for axis, size in reversed(sizes.items()):
            mapped = tuple(0 if any(axis in one for one in axes) else None for axes in in_axes)
            function = jax.vmap(function, mapped, axis_name=axis, axis_size=size)
        results = function(*(_split(*two, sizes) for two in zip(arrays, in_axes, strict=True)))
        ends = zip(results, params["out_specs"], strict=True)
        return [_joined(result, _axes(spec, sizes), sizes) for result, spec in ends]

    return whole


def _evaluate(body: Any, *arrays: Any) -> list[Any]:
    jaxpr = getattr(body, "jaxpr", body)
    given = (*getattr(body, "consts", ()), *arrays)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        with _at_the_line_of(equation):
            results = _results(equation, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _results(equation: Any, operands: list[Any]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in PLACING:
        return operands
    if name in CALLS:
        return _evaluate(body_of(equation), *operands)
    if name == "shard_map":
        return _over_devices(equation)(*operands)
    if name == "psum_invariant":
        return jax.lax.psum(operands, params["axes"])
    if name == "cond":
        branches = [functools.partial(_evaluate, one) for one in params["branches"]]
        return jax.lax.switch(operands[0], branches, *operands[1:])
    return bind(equation.primitive, params, *operands)


def _at_the_line_of(equation: Any) -> Any:
    return source_info_util.user_context(equation.source_info.traceback)


def _axes(spec: Any, sizes: Mapping[str, int]) -> list[list[str]]:
    """For each of an array's first dimensions, the mesh's axes that it is split over."""
    named = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
    return [[axis for axis in entry if axis in sizes] for entry in named]


def _order(axes: list[list[str]], rank: int, sizes: Mapping[str, int]) -> list[int]:
    """Of a shape with each split written out: the mesh's axes first, and then the rest."""
    labels = [x for dim in range(rank) for x in (*(axes[dim] if dim < len(axes) else ()), dim)]
    return [labels.index(label) for label in (*sizes, *range(rank)) if label in labels]


def _split(array: Any, axes: list[list[str]], sizes: Mapping[str, int]) -> Any:
    shape = []
    for dim, length in enumerate(array.shape):
        counts = [sizes[axis] for axis in axes[dim]] if dim < len(axes) else []
        shape += [*counts, length // math.prod(counts)]
    return array.reshape(shape).transpose(_order(axes, array.ndim, sizes))


def _joined(parts: Any, axes: list[list[str]], sizes: Mapping[str, int]) -> Any:
    """Along an axis that the spec does not name, JAX takes the first device's."""
    local = parts.shape[len(sizes) :]
    parts = parts[tuple(slice(None) if any(x in one for one in axes) else 0 for x in sizes)]
    counts = [math.prod(sizes[axis] for axis in one) for one in axes] + [1] * len(local)
    turned = jnp.transpose(parts, np.argsort(_order(axes, len(local), sizes)).tolist())
    return turned.reshape([count * length for count, length in zip(counts, local, strict=False)])
