"""The sizes of the inputs for which the graph holds, found by replaying it at many."""

import collections
import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bridge._translate.graph import HELD, Graph, Node, Refusal, ancestors, is_op, leaves
from bridge._translate.names import NamedInt
from bridge._translate.shapes.replay import Replay, Shapes

LARGEST = 2**21
"""A number beyond this is not taken to be a length."""
CUTS = ("getitem", "setitem", "split", "tensor_split")
"""These take less than all of a tensor once it is longer than one of their numbers."""
Branch = tuple[str, str]
"""A guard's source line and condition, which are the same in every layer."""


@dataclass
class Axis:
    """One size that the inputs have, perhaps in several places."""

    places: list[tuple[int, int]]
    traced: int
    low: int = 1
    high: int | None = None
    step: int = 1
    """Only its multiples work."""

    def set_in(self, shapes: Shapes, size: int) -> Shapes:
        return tuple(
            tuple(size if (n, axis) in self.places else old for axis, old in enumerate(shape))
            for n, shape in enumerate(shapes)
        )

    def size_in(self, shapes: Shapes) -> int:
        return shapes[self.places[0][0]][self.places[0][1]]

    def admits(self, shapes: Shapes) -> bool:
        size = self.size_in(shapes)
        fits = self.low <= size <= (self.high or size) and size % self.step == 0
        return fits and shapes == self.set_in(shapes, size)


class Domain:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._cache, self._replays = graph, dict[str, Any](), dict[Shapes, Replay]()
        self.traced: Shapes = tuple(x.shape for x in graph.inputs)
        if failed := self.at(self.traced).failed:
            raise Refusal(
                f"{failed.op}, whose shape cannot be told from those of its arguments", failed
            )
        self.axes = [*self._axes()]
        for axis in self.axes:
            self._explore(axis)
        self.probes = [x for x in self._replays.values() if not x.failed and self.admits(x.shapes)]
        for node in (*graph.inputs, *graph.held, *graph.nodes):
            node.shapes = tuple(probe.size_of(node) for probe in self.probes)
        self.crossings = collections.defaultdict[Branch, list[Shapes]](list)
        """Where the module's Python would take another branch, which may compute the same."""
        self.pinned: list[Node] = []
        for probe in self.probes:
            for guard in probe.broken:
                if not is_branch(guard):
                    self.pinned.append(guard)
                elif probe.shapes not in self.crossings[branch_of(guard)]:
                    self.crossings[branch_of(guard)].append(probe.shapes)

    @property
    def restrictions(self) -> int:
        """How many places use a size in a way that holds for the traced one alone."""
        broken = (x for replay in self._replays.values() for x in replay.broken)
        fixed = (x for x in broken if x in self.pinned or is_op(x.args[0], "count"))
        return len({x.place for x in fixed})

    def at(self, shapes: Shapes) -> Replay:
        if shapes not in self._replays:
            self._replays[shapes] = Replay(self._graph, shapes, self._cache)
        return self._replays[shapes]

    def admits(self, shapes: Shapes) -> bool:
        return all(axis.admits(shapes) for axis in self.axes)

    def holds_at(self, shapes: Shapes, kept: Container[Branch]) -> bool:
        if not self.admits(shapes) or (replay := self.at(shapes)).failed:
            return False
        return not any(not is_branch(x) or branch_of(x) in kept for x in replay.broken)

    def settle(self, kept: Container[Branch]) -> None:
        """Leaves in the graph only the checks that the file must make."""

        def is_needed(node: Node) -> bool:
            if node.op == "assume" or branch_of(node) in self.crossings:
                return branch_of(node) in kept
            sides = [x.shapes if type(x) is Node else (x,) for x in node.args[:2]]
            fewer, more = sorted(len({*x}) for x in sides)
            # A size between the probed ones may be the very one that it singles out.
            may_meet = fewer == 1 < more and max(map(min, sides)) <= min(map(max, sides))
            return node in self.pinned or (node.args[2] == "ne" and may_meet)

        graph, self._graph = self._graph, self._graph.copy()  # The passes will change it.
        graph.nodes = [x for x in graph.nodes if not is_op(x, "guard", "assume") or is_needed(x)]
        graph.prune()
        graph.conditions += [*self._conditions()]

    def _conditions(self) -> Iterator[tuple[str, str]]:
        for number, x in enumerate(self._graph.inputs):
            yield f"{x}.ndim != {x.ndim}", f"{x.path} must have {x.ndim} axes."
            if number and x.dtype == torch.bool:  # A mask of floats is added, and is not the same.
                yield f"{x}.dtype != bool", f"{x.path} must hold booleans."
            elif number and x.dtype.is_floating_point:
                yield f"not jnp.issubdtype({x}.dtype, jnp.floating)", f"{x.path} must hold floats."
        for axis in self.axes:
            number, place = axis.places[0]
            given, low, high = self._graph.inputs[number], axis.low, axis.high
            size, words = f"{given}.shape[{place}]", f"Axis {place} of {given.path} must be"
            if low == high:
                yield f"{size} != {low}", f"{words} {low}."
                continue
            if axis.step > 1:
                yield f"{size} % {axis.step}", f"{words} a multiple of {axis.step}."
            yield from [(f"{size} < {low}", f"{words} at least {low}.")] * (low > axis.step)
            yield from [(f"{size} > {high}", f"{words} at most {high}.")] * bool(high)

    def _axes(self) -> Iterator[Axis]:
        """Each varies alone if it can, and else with the others of its size."""
        sizes = {(n, at): x for n, shape in enumerate(self.traced) for at, x in enumerate(shape)}
        while sizes:
            place, size = next(iter(sizes.items()))
            equal = [one for one, x in sizes.items() if x == size]
            alike = [one for one in equal if one[1] == place[1]]
            options = (Axis(places, size) for places in ([place], alike, equal))
            axis = next(filter(self._varies, options), Axis([place], size, size, size))
            sizes = {one: x for one, x in sizes.items() if one not in axis.places}
            yield axis

    def _varies(self, axis: Axis) -> bool:
        others = (2 * axis.traced, axis.traced + 1, axis.traced - 1, axis.traced // 2)
        return any(size > 1 and self._works(axis, size) for size in others)

    def _works(self, axis: Axis, size: int) -> bool:
        return not self.at(axis.set_in(self.traced, size)).failed

    def _explore(self, axis: Axis) -> None:
        if axis.high:
            return
        size, is_batch = axis.traced, axis.places[0][1] == 0 and len(self.traced[0]) > 1
        marks = sorted(x for x in self._marks(is_batch) if x <= LARGEST)
        far = size * max(64, 2 * max(marks, default=0) // size + 1)
        if not (self._works(axis, size + 1) or (size > 1 and self._works(axis, size - 1))):
            divisors = (x for x in range(2, size + 1) if size % x == 0)
            axis.step = next((x for x in divisors if self._works(axis, size + x)), 1)
        near = {1, 2, 3, size - axis.step, size + 1, 2 * size}
        wanted = {*near, *(x + more for x in marks for more in (0, 1, 2)), far} - {0}
        sizes = sorted({x + -x % axis.step for x in wanted})
        above = [x for x in sizes if x > size]
        below = [x for x in reversed(sizes) if x < size]
        axis.high = self._edge(axis, above)
        axis.low = self._edge(axis, below) or 1

    def _edge(self, axis: Axis, sizes: list[int]) -> int | None:
        """The last size that works, on the way through these. None if there is no end."""
        good = axis.traced
        for place, bad in enumerate(sizes):
            failed = self.at(axis.set_in(self.traced, bad)).failed
            if not failed:
                good = bad
            # A size that merely does not divide evenly fails in JAX too.
            elif failed.op == "assume" or not any(self._works(axis, x) for x in sizes[place:]):
                while abs(bad - good) > axis.step:
                    middle = (good + bad) // (2 * axis.step) * axis.step
                    good, bad = (middle, bad) if self._works(axis, middle) else (good, middle)
                return good
        return None

    def _marks(self, only_guards: bool) -> set[int]:
        """The numbers at which something may change."""
        nodes, traced = self._graph.nodes, self.at(self.traced)
        guards = [node for node in nodes if node.op == "guard" and is_branch(node)]
        doubled = [
            self.at(x.set_in(self.traced, 2 * x.traced))
            for x in self.axes
            if (x.places[0][1] == 0) == only_guards
        ]

        def varies(x: Any) -> bool:
            return type(x) is Node and any(one.size_of(x) != traced.size_of(x) for one in doubled)

        moving = [node for node in guards if any(map(varies, node.args))]
        found = {x.value for node in moving for x in node.operands if not varies(x)}
        found |= integers(ancestors(moving, lambda x: x.op == "size"))
        for node in (x for x in nodes if not only_guards and any(map(varies, (x, *x.operands)))):
            if node.op not in ("guard", "size") and (not node.is_data or node.op in CUTS):
                found |= integers([node])
            is_by_place = not any(x.is_data and x.op not in HELD for x in node.operands)
            if node.op in ("getitem", "embedding", "index_select") and is_by_place:
                tables = (x.shape for x in node.operands if x.op in HELD and x.shape)
                found |= {size for shape in tables for size in (shape[0], max(shape))}
        return {int(x) for x in found if x > 3}


def is_branch(guard: Node) -> bool:
    """Otherwise Python took the size as a plain number, which no other size can stand in for."""
    return guard.args[3]


def branch_of(guard: Node) -> Branch:
    return guard.place, guard.template


def integers(nodes: Any) -> set[int]:
    found = itertools.chain.from_iterable(leaves((x.args, x.kwargs)) for x in nodes)
    return {abs(int(x)) for x in found if type(x) in (int, NamedInt)}
