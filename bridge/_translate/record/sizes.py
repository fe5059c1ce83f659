"""Numbers that come from a tensor's shape. They record all that Python does with them."""

import builtins
import math
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from bridge._translate.graph import Node
from bridge._translate.names import OPERATORS, Named, coded, is_number, plain

OPPOSITES = {"lt": "ge", "le": "gt", "eq": "ne", "ge": "lt", "gt": "le", "ne": "eq"}
SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">", "ne": "!="}


class Recorder(Protocol):
    def compute(self, op: str, template: str, func: Any, *args: Any) -> Any: ...


class Size:
    """PyTorch takes it for a symbolic number, and `isinstance` for a plain one."""

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self.recorder, self.traced = recorder, node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.traced.value)

    def __repr__(self) -> str:
        return repr(self.traced.value)

    def __format__(self, spec: str) -> str:
        return format(self.traced.value, spec)

    __str__ = __repr__

    def known(self) -> Any:
        """Its value, for a use that cannot be followed. The file then holds for that alone."""
        guard(self, "eq", self.traced.value, is_branch=False)
        return self.traced.value

    def __index__(self) -> int:
        return operator.index(self.known())

    def __int__(self) -> int:
        return int(self.known())

    def __float__(self) -> float:
        return float(self.known())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.known(), digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.known(), dtype)

    def __hash__(self) -> int:
        return hash(self.known())

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self.recorder.compute("number", "-{0}", operator.neg, self)

    def __abs__(self) -> Any:
        return self.recorder.compute("number", "abs({0})", abs, self)

    def __ceil__(self) -> Any:
        return self.recorder.compute("number", "math.ceil({0})", math.ceil, self)

    def __floor__(self) -> Any:
        return self.recorder.compute("number", "math.floor({0})", math.floor, self)

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other


class IntSize(Size, torch.SymInt): ...


class FloatSize(Size, torch.SymFloat): ...


def is_size(x: object) -> bool:
    return type(x) in (IntSize, FloatSize)


def value_of(x: Any) -> Any:
    return x.traced.value if is_size(x) else plain(x)


def guard(size: Size, relation: str, other: Any, is_branch: bool = True) -> None:
    """Notes that the module took its way because the relation holds."""
    broken = f"{{0}} {SIGNS[OPPOSITES[relation]]} {{1}}"
    size.recorder.compute("guard", broken, _holds, size, other, relation, is_branch)


def _holds(left: Any, right: Any, relation: str, _: bool) -> bool:
    return getattr(operator, relation)(left, right)


def _arithmetic(name: str, reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not (is_size(other) or is_number(other) or type(other) is bool):
            return NotImplemented
        sides = (other, self) if reflected else (self, other)
        template = f"({{0}}) {OPERATORS[name]} ({{1}})"
        return self.recorder.compute("number", template, getattr(operator, name), *sides)

    return method


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not (is_size(other) or is_number(other)):
            return NotImplemented
        result = getattr(operator, name)(self.traced.value, value_of(other))
        guard(self, name if result else OPPOSITES[name], other)
        return result

    return method


for _name in OPERATORS:
    setattr(Size, f"__{_name}__", _arithmetic(_name, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, True))
for _name in SIGNS:
    setattr(Size, f"__{_name}__", _comparison(_name))


class Range(Sequence[Any]):
    """A `range` of sizes. It marks each turn of a loop, so that the loop can be written as one."""

    def __init__(self, recorder: Recorder, bounds: tuple[Any, ...]) -> None:
        self._recorder, self._bounds = recorder, bounds

    def __iter__(self) -> Iterator[Any]:
        compute = self._recorder.compute
        count = compute("count", "len(range({all}))", lambda *x: len(range(*x)), *self._bounds)
        for index in range(*map(value_of, self._bounds)):
            yield compute("turn", "{1}", lambda _, same: same, count, index)
        compute("done", "", lambda same: same, count)

    def __len__(self) -> int:
        return len(range(*self._bounds))

    def __getitem__(self, index: Any) -> Any:
        return range(*self._bounds)[index]


def _following(name: str, func: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not all(is_size(x) or is_number(x) for x in args):
            return func(*args, **kwargs)
        if size := [x for x in args if is_size(x)]:
            return size[0].recorder.compute("number", f"{name}({{all}})", func, *args)
        result, has_name = func(*map(plain, args)), any(isinstance(x, Named) for x in args)
        return coded(result, f"{name}({', '.join(map(repr, args))})") if has_name else result

    return call


def _range(*bounds: Any) -> Any:
    sizes = [x for x in bounds if is_size(x)]
    return Range(sizes[0].recorder, bounds) if sizes else range(*bounds)


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, torch.Tensor) else builtins.len(x)


_MATH = {x: _following(f"math.{x}", getattr(math, x)) for x in ("sqrt", "log", "log2", "pow")}
STAND_INS = {
    id(range): _range,
    id(len): _len,
    id(min): _following("min", min),
    id(max): _following("max", max),
    id(math): types.SimpleNamespace(**vars(math) | _MATH),
    **{id(getattr(math, name)): ours for name, ours in _MATH.items()},
}
"""Python's own would ask a size for its value. The module's files get these while it is traced."""
