"""Names from the source model, which reach the file only as plain identifiers."""

import keyword
import operator
import re
from collections.abc import Callable, Container
from typing import Any

# The file's own words, what an NNX module has already, and the letters that linters refuse.
RESERVED = {
    *("self", "rngs", "jax", "jnp", "nnx", "math", "Path", "build", "named", "repeated", "super"),
    *("int", "float", "bool", "range", "len", "min", "max", "abs", "tuple", "dict", "list", "str"),
    *(
        "eval",
        "train",
        "sow",
        "perturb",
        "deterministic",
        "inf",
        "nan",
        "ValueError",
        "l",
        "O",
        "I",
    ),
}
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
}


def identifier(name: str, taken: Container[str] = ()) -> str:
    """Letters, digits and underscores, and none of those `taken`."""
    plain = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60] or "x"
    plain = f"x{plain}" if plain[0].isdigit() else plain
    plain += "_" * (keyword.iskeyword(plain) or plain in RESERVED)
    numbered = (f"{plain.rstrip('_')}_{n}" for n in range(2, 10**6))
    return next(x for x in numbered if x not in taken) if plain in taken else plain


def comment(text: str) -> str:
    """For a message or a docstring."""
    return re.sub(r"[^A-Za-z0-9 _.,:;()\[\]<>=!+*/%-]", "?", text)


class Named:
    """A number that knows which settings it was computed from. Its `repr` says that."""

    code: str

    def __repr__(self) -> str:
        return self.code

    def __neg__(self) -> Any:
        return coded(-plain(self), f"(-{self!r})")

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec) if spec else self.code


class NamedInt(Named, int): ...


class NamedFloat(Named, float): ...


def is_number(x: object) -> bool:
    return type(x) in (int, float, NamedInt, NamedFloat)


def plain(x: Any) -> Any:
    return {NamedInt: int, NamedFloat: float}.get(type(x), lambda same: same)(x)


def coded(value: Any, code: str) -> Any:
    if type(value) not in (int, float):
        return value
    number = NamedInt(value) if type(value) is int else NamedFloat(value)
    number.code = code
    return number


def named(name: str, value: Any) -> Any:
    """The writer turns each `named(...)` into a constant, or an argument of a constructor."""
    return coded(plain(value), f"named({identifier(name)!r}, {value!r})")


def _arithmetic(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if other is True and name == "mul":  # As in `rate * self.training`.
            return self
        if not is_number(other):
            return getattr(plain(self), f"__{'r' * reflected}{name}__")(other)
        left, right = (other, self) if reflected else (self, other)
        value = getattr(operator, name)(plain(left), plain(right))
        return coded(value, f"(({left!r}) {OPERATORS[name]} ({right!r}))")

    return method


for _name in OPERATORS:
    setattr(Named, f"__{_name}__", _arithmetic(_name, False))
    setattr(Named, f"__r{_name}__", _arithmetic(_name, True))
