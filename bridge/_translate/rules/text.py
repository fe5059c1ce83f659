"""What the rules share."""

from collections.abc import Callable
from typing import Any

from bridge._translate.graph import Node

Rule = Callable[..., str | None]


class Text(str):
    """A string from the model. It can be compared, but prints only in quotes."""

    def __format__(self, _: str) -> str:
        return repr(self)


def dtype_name(dtype: Any) -> str:
    """JAX keeps 32 bits of PyTorch's 64."""
    name = str(dtype).removeprefix("torch.")
    name = {"int64": "int32", "float64": "float32", "complex128": "complex64"}.get(name, name)
    return name if name == "bool" else f"jnp.{name}"


def each(value: Any, count: int) -> tuple[Any, ...]:
    """One for each of an image's axes."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * count if len(values) == 1 else values


def from_the_start(index: int, size: int) -> int:
    return index + size if index < 0 else index


def sizes_in(given: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    given = given or (keyword,)
    return tuple(given[0]) if isinstance(given[0], tuple | list) else given


def listed(values: Any) -> str:
    return ", ".join(map(repr, values)) or "()"


def typed(result: Node, usual: str = "jnp.float32") -> str:
    return "" if (name := dtype_name(result.dtype)) == usual else f", dtype={name}"


def is_tensor(x: Any) -> bool:
    return type(x) is Node and x.is_tensor


def over(dim: Any, keepdim: bool) -> list[str]:
    dim = tuple(dim) if isinstance(dim, list) else dim
    return [f"axis={dim}"] * (dim is not None and dim != ()) + ["keepdims=True"] * bool(keepdim)


def affine(text: str, weight: Any, bias: Any, trailing: int = 0) -> str:
    index = f"[:{', None' * trailing}]" if trailing else ""
    return text + (f" * {weight}{index}" if weight else "") + (f" + {bias}{index}" if bias else "")


def unary(template: str) -> Callable[..., str]:
    return lambda x: template.format(x)


def binary(template: str) -> Callable[..., str]:
    return lambda x, other: template.format(x, other)
