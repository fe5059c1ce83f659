"""Whether a module is the stock decoder, which its config and its weights describe in full."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from minillm_jax._model.skeleton import PASSING

Written = Mapping[type, Mapping[str, Any]]
"""The members of each of our classes, as we wrote them."""

HARMLESS = ("__init__", "__setattr__", "loss", "num_params", "weights")
"""Methods that have no say in the logits."""


def differences(module: nnx.Module, stock: nnx.Module, written: Written) -> list[str]:
    """Each way in which a module differs from the abstract `stock` one, in words."""
    return list(_differences(module, stock, "", written, set()))


def _differences(
    found: Any, stock: Any, path: str, written: Written, seen: set[int]
) -> Iterator[str]:
    kind: Any = type(stock)
    if not isinstance(stock, nnx.Module | nnx.Param):
        if isinstance(found, nnx.Module | nnx.Variable):
            yield f"{path} is added"
        elif found != stock:
            yield f"{path} is {getattr(found, '__name__', found)}"
    elif not isinstance(found, kind):
        yield f"{path} is {'gone' if found is None else 'a ' + type(found).__name__}"
    elif id(found) in seen:
        yield f"{path} is shared"
    elif isinstance(stock, nnx.Module):
        yield from _inside(found, stock, path and f"{path}.", written, seen)
    elif not _reads_as_stored(found):
        yield f"{path} changes its value when it is read"
    elif (shape := getattr(found.get_value(), "shape", None)) != stock.shape:
        yield f"{path} has the shape {shape}"
    seen.add(id(found))


def _inside(
    found: nnx.Module, stock: nnx.Module, prefix: str, written: Written, seen: set[int]
) -> Iterator[str]:
    kind, own = type(stock), vars(found)
    for name, method in methods_of(written.get(kind, {})).items():
        if name in own or getattr(type(found), name) is not method:
            yield f"{prefix}{name} is overridden"
    for name, part in vars(stock).items():
        if name != "config" and not name.startswith("_"):
            yield from _differences(getattr(found, name, None), part, prefix + name, written, seen)
    for name in sorted(own.keys() - vars(stock).keys()):
        if isinstance(stock, nnx.List) or _holds_arrays(own[name]):
            yield f"{prefix}{name} is added"


def methods_of(members: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: one
        for name, one in members.items()
        if inspect.isfunction(one) and name not in HARMLESS
    }


def _reads_as_stored(parameter: nnx.Param) -> bool:
    hooked = parameter.get_metadata().get("on_get_value")
    kind, reads = type(parameter), ("get_value", "get_raw_value", "__getitem__")
    return not hooked and all(getattr(kind, name) is getattr(nnx.Param, name) for name in reads)


def _holds_arrays(value: Any) -> bool:
    """Anything else that is added can act only through a method, and those have been compared."""
    nodes = (node for _, node in nnx.iter_graph([value]))
    variables = (node for node in nodes if isinstance(node, nnx.Variable) or hasattr(node, "shape"))
    return any(not isinstance(variable, PASSING) for variable in variables)
