"""The clamps, masks and branches of a recorded pass, and whether each went both ways."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bridge._compare.trace.values import CLAMPS, ELEMENTWISE_CLAMPS, Value, Values, ancestors

COMPARISONS = ("gt", "ge", "lt", "le")
KINKS = {"relu": (0,), "hardswish": (-3, 3), "hardsigmoid": (-3, 3), "abs": (0,)}
GUARD = 6e4
"""A bound beyond this only keeps a number within its type's range."""
STRAIGHT = 0.1
"""Below this, a tanh that caps a value can hardly be told from no cap."""


class Gate(NamedTuple):
    """A line that is run for several layers is one gate."""

    kind: str
    """clamp, cap, branch, mask or id."""
    bound: float | None
    source: str | None
    operation: str = ""

    def __str__(self) -> str:
        what = {"id": "case of the id", "cap": "soft cap"}.get(self.kind, self.kind)
        at = "" if self.kind == "id" else " at"
        bound = "" if self.bound is None or self.kind == "cap" else f"{at} {self.bound:g}"
        return f"the {what}{bound}" + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True)
class Passage:
    """One value on its way through a gate."""

    gate: Gate
    reached: bool
    operand: int | None = None
    factor: float = math.inf
    """What the operand would have to be multiplied by, to lie on both sides of the bound."""


def passages(values: Values, ends: Collection[int]) -> Iterator[Passage]:
    read = [index for index, value in values.items() if value.operation == "local_scalar_dense"]
    wanted = ancestors(values, [*ends, *read])
    for value in (value for index, value in values.items() if index in wanted):
        operands = [i for i in value.parents if values[i].varies]
        if len(operands) == 1 and values[operands[0]].is_float:
            for gate in thresholds(value, values):
                yield through(gate, operands[0], values[operands[0]])
        else:
            yield from _masks(value, [values[i] for i in value.parents])


def thresholds(value: Value, values: Values) -> list[Gate]:
    """The gates of an operation on one float that is computed from the inputs."""
    name, source = value.operation, value.source
    if name in ("tanh", "local_scalar_dense"):
        return [Gate("cap", STRAIGHT, source) if name == "tanh" else Gate("branch", None, source)]
    bounds = KINKS.get(name, value.constants if name in CLAMPS + COMPARISONS else ())
    kind = "branch" if name in COMPARISONS else "clamp"
    if name == "threshold":
        bounds = value.constants[:1]
    elif name == "softplus" and value.constants[1:] and value.constants[1] < 16:
        bounds = (value.constants[1] / value.constants[0],)  # Beyond 16, it changes nothing.
    elif name in ELEMENTWISE_CLAMPS and not bounds:  # Each element has a bound of its own.
        spans = (values[index].span for index in value.parents if not values[index].varies)
        bounds = tuple(max(span, key=abs) for span in spans if span)
        if value.weights:
            return [Gate(kind, None, source)]
    return [Gate(kind, float(f"{bound:.6g}"), source) for bound in bounds if abs(bound) < GUARD]


def through(gate: Gate, index: int, operand: Value) -> Passage:
    if gate.bound is None or operand.span is None:
        return Passage(gate, False, index)
    low, high = operand.span
    if gate.kind == "cap":
        largest = max(-low, high)
        return Passage(gate, largest > STRAIGHT, index, 1 / largest if largest else math.inf)
    nearest = high if high <= gate.bound else low
    if not math.prod(operand.shape) > 1 or not nearest * gate.bound > 0:
        nearest = max(low, high, key=abs)
    factor = gate.bound / nearest if nearest and gate.bound else -1
    return Passage(gate, low < gate.bound < high, index, factor * (2 if abs(factor) >= 1 else 0.5))


def _masks(value: Value, operands: list[Value]) -> Iterator[Passage]:
    name, is_mixed = value.operation, bool(value.span and value.span[0] != value.span[1])
    if name in COMPARISONS and not value.varies and sum(size > 1 for size in value.shape) > 1:
        yield Passage(Gate("mask", None, value.source, name), is_mixed)
    elif name in COMPARISONS and not value.varies and not value.shape and value.constants[1:]:
        if (length := max(value.constants)) >= 16:  # Such as where a dynamic RoPE begins to scale.
            yield Passage(Gate("branch", length, value.source), False)
    elif name in ("triu", "tril") and value.constants and min(value.shape[-2:]) > 1:
        [diagonal] = value.constants
        cuts = diagonal > 1 - value.shape[-2] if name == "triu" else diagonal < value.shape[-1] - 1
        yield Passage(Gate("mask", diagonal, value.source), cuts)
    elif name in ("eq", "ne") and value.constants and operands and operands[0].operation == "input":
        is_a_mask = operands[0].span is not None and {*operands[0].span} <= {0, 1}
        yield Passage(Gate("id", value.constants[0], value.source), is_mixed or is_a_mask)


def weights_before(values: Values, index: int) -> list[str]:
    """The nearest weights that scale this value, and the biases that are added after those."""
    found: list[str] = []
    while varying := [parent for parent in values[index].parents if values[parent].varies]:
        found += values[index].weights
        if values[index].weights and values[index].operation not in ("add", "sub"):
            break
        index = max(varying)
    return found
