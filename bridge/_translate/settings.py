"""Finds the settings behind a module's numbers, by reading the arithmetic in its constructors.

No code is run, and a guess is used only where it gives the very number that the module has.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any, cast

from torch import nn

from bridge._translate.names import Named, is_number, named, plain

ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if abs(power) < 9 else None,
}
CONFIGS = ("config", "cfg", "args", "params", "hparams")
SMALL = 8
"""A smaller number equals too many settings by chance."""


def config_of(module: nn.Module) -> Any:
    found = (vars(module).get(name) for name in CONFIGS)
    return next((x for x in found if hasattr(x, "__dict__")), None)


class Settings:
    """Those that one module's constructor saw."""

    def __init__(self, module: nn.Module, parent: "Settings | None" = None, at: str = "") -> None:
        self.module, self._parent, self._at = module, parent, at
        self._config: Any = config_of(module) or (parent and parent._config)
        self._children: dict[str, Settings] = {}
        self._kind = cast(Any, type(module))
        self._statements = _statements(self._kind)

    def child(self, path: str) -> "Settings":
        if not path:
            return self
        first, _, rest = path.partition(".")
        if first not in self._children:
            self._children[first] = Settings(self.module.get_submodule(first), self, first)
        return self._children[first].child(rest)

    def attribute(self, name: str, value: Any) -> Any:
        """A plain copy of a setting goes by that setting's name."""
        found = self._equal(value, self._variables.get(f"self.{name}", []))
        if isinstance(found, Named) and found.code.startswith("named("):
            return found
        return named(name, value if found is None else found)

    def of(self, member: str, *values: Any) -> list[Any]:
        """The numbers with which a member was made, each under its name if it has one."""
        if not self._statements and self._parent:  # As in a list, or in one of PyTorch's layers.
            return self._parent.of(self._at, *values)
        parts = [x for made in self._making(member) for x in _arguments(made)]
        chosen, left = list[Any](), list(parts)
        for place, value in enumerate(map(plain, values)):
            found = ((x, self._equal(value, self._values(x))) for x in left)
            hits = [(part, number) for part, number in found if isinstance(number, Named)]
            if hits[1:]:
                left.remove(hits[0][0])
            part = parts[place] if place < len(parts) else None
            unknown = part.id if isinstance(part, ast.Name) and not self._values(part) else None
            chosen.append(hits[0][1] if hits else self._by_value(value, unknown))
        return chosen

    def _by_value(self, value: Any, variable: str | None) -> Any:
        """By the one setting that has it, or else by the variable that stood in its place."""
        settings = getattr(self._config, "__dict__", {})
        stated = [name for name, x in settings.items() if is_number(x) and x == value]
        if type(value) is int and value < SMALL:
            return value
        if len(stated) == 1:
            return named(stated[0], value)
        if variable in (None, *CONFIGS) or type(value) is not int:
            return value
        self._variables[str(variable)] = [number := named(str(variable), value)]
        return number

    def _equal(self, value: Any, options: list[Any]) -> Any:
        return next((x for x in options if x == value and type(plain(x)) is type(value)), None)

    def _making(self, member: str) -> Iterator[ast.expr]:
        for statement in self._statements:
            if isinstance(statement, ast.Assign):
                if f"self.{member}" in map(ast.unparse, statement.targets):
                    yield statement.value
            elif isinstance(statement, ast.For):
                if f"self.{member}.append" in ast.unparse(statement):
                    yield statement.iter
            elif ast.unparse(statement).startswith(f"self.{member}.append("):
                yield statement.value

    @functools.cached_property
    def _variables(self) -> dict[str, list[Any]]:
        """The values that each may have had."""
        self.__dict__["_variables"] = variables = dict(self._passed())
        for statement in self._statements:
            for target in statement.targets if isinstance(statement, ast.Assign) else ():
                name, values = ast.unparse(target), self._values(statement.value)
                if name.startswith("self.") and is_number(own := vars(self.module).get(name[5:])):
                    variables[name] = values
                    values = [self.attribute(name[5:], plain(own))]
                variables[name] = (values + variables.get(name, []))[:8]
        return variables

    def _passed(self) -> Iterator[tuple[str, list[Any]]]:
        caller, kind = self._parent, self._kind
        while caller and not caller._statements:
            caller = caller._parent
        if not (constructor := _constructor(kind)):
            return
        if caller is None:  # The outermost may well have been made with its defaults.
            pairs = zip(constructor.args.args[::-1], constructor.args.defaults[::-1], strict=False)
            for one, default in pairs:
                yield one.arg, [named(one.arg, x) for x in self._values(default)]
            return
        calls = (x for one in caller._statements for x in ast.walk(one) if isinstance(x, ast.Call))
        own = [x for x in calls if ast.unparse(x.func).rpartition(".")[2] == kind.__name__]
        preferred = {x for made in caller._making(self._at) for x in ast.walk(made)}
        names = [one.arg for one in constructor.args.args[1:]]
        for call in sorted(own, key=lambda one: one not in preferred)[:1]:
            keywords = ((x.arg or "", x.value) for x in call.keywords)
            for name, given in (*zip(names, call.args, strict=False), *keywords):
                yield name, caller._values(given)

    def _values(self, part: ast.expr) -> list[Any]:
        match part:
            case ast.Constant(value) if is_number(value):
                return [value]
            case ast.UnaryOp(ast.USub(), operand):
                return [-x for x in self._values(operand)]
            case ast.Name() | ast.Attribute(ast.Name("self")):
                return self._variables.get(ast.unparse(part), [])
            case ast.Attribute(_, name) | ast.Call(
                ast.Name("getattr"), [_, ast.Constant(str(name))]
            ):
                return self._setting(name)
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), default]):
                return self._setting(name) or self._values(default)
            case ast.IfExp(_, one, other):
                return self._values(one) + self._values(other)
            case ast.BoolOp(_, parts):
                return [x for one in parts for x in self._values(one)]
            case ast.BinOp(left, sign, right) if type(sign) in ARITHMETIC:
                with contextlib.suppress(ArithmeticError):
                    pairs = itertools.product(self._values(left), self._values(right))
                    found = (ARITHMETIC[type(sign)](*pair) for pair in pairs)
                    return [*filter(is_number, found)][:8]
        return []

    def _setting(self, name: str) -> list[Any]:
        name = getattr(self._config, "attribute_map", {}).get(name, name)
        value = getattr(self._config, "__dict__", {}).get(name)
        return [named(name, plain(value))] if is_number(value) else []


def _arguments(made: ast.expr) -> Iterator[ast.expr]:
    """Every argument of every call in it."""
    for part in ast.walk(made):
        if isinstance(part, ast.Call):
            yield from (*part.args, *(keyword.value for keyword in part.keywords))
        elif isinstance(part, ast.Tuple | ast.List):
            yield from part.elts


@functools.cache
def _constructor(kind: type) -> ast.FunctionDef | None:
    """From the class's source, since a decorator may have wrapped it. None of PyTorch's own."""
    owner = next(x for x in kind.__mro__ if "__init__" in vars(x))
    classes = () if owner.__module__.startswith("torch.") else _classes(owner.__module__)
    parts = (part for one in classes if one.name == owner.__name__ for part in one.body)
    return next((x for x in parts if isinstance(x, ast.FunctionDef) and x.name == "__init__"), None)


@functools.cache
def _classes(module: str) -> list[ast.ClassDef]:
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError, SyntaxError):  # It was typed at a prompt.
        return []
    return [x for x in ast.walk(tree) if isinstance(x, ast.ClassDef)]


@functools.cache
def _statements(kind: type) -> list[Any]:
    """Those of its constructor that may make something, in order."""
    parts = ast.walk(own) if (own := _constructor(kind)) else ()
    found = (x for x in parts if isinstance(x, ast.Assign | ast.Expr | ast.For))
    return [x for one in sorted(found, key=lambda x: x.lineno) for x in _one_by_one(one)]


def _one_by_one(statement: ast.stmt) -> list[Any]:
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [ast.Assign([x], y, lineno=0) for x, y in zip(targets, values, strict=False)]
    return [statement]
