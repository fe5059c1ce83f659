"""Reads a compiled program's text: the bytes that a step moves, and its collectives."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)\n]*)\)(.*)$", re.MULTILINE
)
ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?"
)
MATMULS = ("dot", "convolution")
KERNEL = re.compile(r'custom_call_target="(__cublas|__cudnn|tpu_custom_call)')
MOVERS = ("fusion", "copy", "copy-start")
SCOPES = (
    "kernel",
    "rope",
    "norm",
    "attention",
    "ffn",
    "embedding",
    "loss",
    "optimizer",
)
"""The innermost first. An operation belongs to the first of these that it was traced in."""


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: str
    attributes: str

    def named(self, attribute: str) -> list[str]:
        return re.findall(rf"\b{attribute}=%?([\w.-]+)", self.attributes)

    @property
    def reads(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.operands)

    @property
    def scope(self) -> str:
        traced_in = re.search(r'op_name="([^"]*)"', self.attributes)
        words = re.split(r"[/()]", traced_in[1]) if traced_in else []
        return next((scope for scope in SCOPES if scope in words), "other")


Parts = dict[str, Instruction]


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Parts] = {}
        for is_entry, name, body in COMPUTATION.findall(text):
            parts = {own: Instruction(*rest) for own, *rest in INSTRUCTION.findall(body)}
            self._computations["ENTRY" if is_entry else name] = parts

    def collectives(self) -> dict[str, int]:
        """How many of each kind stand in the program. One in a loop counts once."""
        everything = (x for parts in self._computations.values() for x in parts.values())
        found = (COLLECTIVE.fullmatch(one.operation) for one in everything)
        return dict(collections.Counter(match[1] for match in found if match))

    def bytes_sent(self) -> dict[str, int]:
        """What each device hands to the collectives of each kind, in a whole step."""
        sent: collections.Counter[str] = collections.Counter()
        for parts, one, times in self._executed("ENTRY", 1):
            if kind := COLLECTIVE.fullmatch(one.operation):
                sent[kind[1]] += times * sum(_bytes_of(parts[name].shape) for name in one.reads)
        return dict(sent)

    def bytes_by_scope(self, whole: bool = False, matmuls: bool = False) -> dict[str, int]:
        """On each device, the largest first. With `whole`, a slice counts as all of its array.

        They are those of the fusions and copies with no matmul in them, or else of the `matmuls`.
        """
        moved: collections.Counter[str] = collections.Counter()
        for parts, one, times in self._executed("ENTRY", 1):
            if self._multiplies(one) != matmuls or not (matmuls or one.operation in MOVERS):
                continue
            count = sum(_bytes_of(x.shape) for x in [one, *(parts[name] for name in one.reads)])
            spared = (
                0 if whole else sum(_untouched(self._computations[x]) for x in one.named("calls"))
            )
            moved[one.scope] += times * (count - spared)
        return dict(moved.most_common())

    def _executed(self, name: str, times: int) -> Iterator[tuple[Parts, Instruction, int]]:
        """Each instruction outside the fusions, and how often a step runs it."""
        for one in (parts := self._computations.get(name, {})).values():
            if one.operation == "while":
                yield from self._executed(one.named("body")[0], times * self._trips(one))
            elif one.operation in ("call", "async-start", "conditional"):
                for inner in self._called(one):
                    yield from self._executed(inner, times)
            else:
                yield parts, one, times

    def _called(self, one: Instruction) -> list[str]:
        names = re.findall(r"%([\w.-]+)", one.attributes.partition("metadata=")[0])
        return [name for name in names if name in self._computations]

    def _multiplies(self, one: Instruction) -> bool:
        inside = (x for name in one.named("calls") for x in self._computations[name].values())
        is_matmul = one.operation in MATMULS or bool(KERNEL.search(one.attributes))
        return is_matmul or any(map(self._multiplies, inside))

    def _trips(self, loop: Instruction) -> int:
        """As the compiler states them, or else the bound in the condition. Unknown counts as 1."""
        if stated := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(stated[1])
        condition = self._computations[loop.named("condition")[0]].values()
        bounds = [x.operands for x in condition if x.operation == "constant"]
        return int(bounds[0]) if len(bounds) == 1 and bounds[0].isdecimal() else 1


def _untouched(fusion: Parts) -> int:
    """What it does not move of an array that it only takes slices of, or updates in place."""

    def users(name: str) -> Iterator[tuple[Instruction, int]]:
        for own, one in fusion.items():
            if name in one.reads:
                is_view = one.operation == "bitcast"
                yield from users(own) if is_view else [(one, one.reads.index(name))]

    total = 0
    for name, one in fusion.items():
        uses = list(users(name)) if one.operation == "parameter" else []
        if not uses or any(place for _, place in uses):
            continue
        size, kinds = _bytes_of(one.shape), {user.operation for user, _ in uses}
        if kinds <= {"slice", "dynamic-slice", "gather"}:
            total += max(size - sum(_bytes_of(user.shape) for user, _ in uses), 0)
        elif kinds == {"dynamic-update-slice"}:
            total += 2 * size - _bytes_of(fusion[uses[0][0].reads[1]].shape)
    return total


def _bytes_of(shape: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in ARRAY.findall(shape)
    )
