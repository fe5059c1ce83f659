"""A port and a module, set up so that any rule can be tried for any slot."""

import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np

from bridge._compare.sides.outputs import real
from bridge._compare.sides.torch_side import Original
from bridge._compare.sides.tree import Tree, is_abstract
from bridge._compare.trace.program import Program, run
from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import sketch_of
from bridge._files.tensors import on_host
from bridge._match.candidates import Candidates, Chosen
from bridge._match.clues import clues
from bridge._match.forms import Forms
from bridge._match.formula import Formula
from bridge._match.names import indexed
from bridge._match.stages import Arrays, Slot, stages

LASTING = 5
"""Slots for which a folded scale may show in the values."""


class Bench:
    """Runs the port one slot's stage at a time, with any rule for that slot."""

    def __init__(self, program: Program, tree: Tree, original: Original, trace: Trace) -> None:
        self.program, self._tree, self._twins = program, tree, trace.twins
        self.start, self.slots = stages(program)
        found, names = clues(trace), dict.fromkeys([*trace.first_uses, *original.weights])
        whole = {name: on_host(original.weights[name]) for name in names}
        filters = {name for name in names if found[name].operation == "convolution"}
        self.tensors = _by_expert(whole, filters, {math.prod(slot.shape) for slot in self.slots})
        shapes = {name: tensor.shape for name, tensor in self.tensors.items() if tensor.size}
        about = {name: found[indexed(name)[0]] for name in shapes}
        self.candidates = Candidates(shapes, about, Forms(shapes, about, program))

    def value(self, slot: Slot, rule: Formula | None) -> np.ndarray:
        """With no rule, the port's own table, or else noise: it then has to have no effect."""
        if rule:
            return rule.to_jax(self.tensors, slot.shape)
        return (
            np.asarray(self._tree.weights[slot.weight], np.float32)
            if self.is_a_table(slot)
            else noise(slot, 0)
        )

    def is_a_table(self, slot: Slot) -> bool:
        """Such as RoPE's. A bias of zeros would agree too, but is a weight that PyTorch lacks."""
        own = self._tree.weights[slot.weight]
        if is_abstract(own) or slot.axis is not None:
            return False
        return own.size == 1 or bool(own.min() < own.max())

    def stage(
        self, slot: Slot, value: np.ndarray, before: Arrays, chosen: Chosen, loose: float
    ) -> tuple[Arrays, set[int]]:
        """The arrays that later stages need, and the twins of this one's values."""
        arrays = before | {n: jax.device_put(x) for n, x in slot.arrays(value).items()}
        # A weight with a folded scale gives multiples of PyTorch's values, until that is applied.
        recent = filter(None, itertools.islice(reversed([*chosen.values()]), LASTING))
        scales, twins = sorted({rule.scale for rule in recent} - {1}), set()
        for step in slot.steps:
            for number, array in run(step, arrays):
                if self.program.is_telling(step, number):
                    twins.update(self._twins_of(real(np.asarray(array)), scales, loose))
        return {number: arrays[number] for number in slot.live}, twins

    def _twins_of(self, array: np.ndarray, scales: list[float], loose: float) -> list[int]:
        """Only the first, or a value that PyTorch copies would count for more than others.

        One that is much nearer than it need be counts twice, the second time as its complement.
        """
        if (sketch := sketch_of(array)) is None:
            return []
        for scaled in (*map(sketch.over, scales), sketch):
            if found := self._twins.of(scaled, loose):
                nearer = self._twins.of(scaled, loose / 10) if loose else []
                return found[:1] + [~index for index in nearer[:1]]
        return self._twins.among_rows(array, loose)


def noise(slot: Slot, seed: int) -> np.ndarray:
    return np.asarray(0.2 * np.random.default_rng(seed).standard_normal(slot.shape), np.float32)


def _by_expert(
    tensors: Mapping[str, np.ndarray], filters: set[str], sizes: set[int]
) -> dict[str, np.ndarray]:
    """A stack of experts as its matrices, if the port has weights of their size and none of its."""

    def is_apart(name: str) -> bool:
        tensor = tensors[name]
        if tensor.ndim != 3 or min(tensor.shape) < 2 or name in filters:
            return False
        whole, one = ({size, size / 2, size * 2} & sizes for size in (tensor.size, tensor[0].size))
        return bool(one) and not (whole - one)

    found: dict[str, np.ndarray] = {}
    for apart, group in itertools.groupby(tensors, is_apart):
        names = [*group]
        for n in range(max(len(tensors[name]) for name in names)) if apart else ():
            found |= {f"{x}[{n}]": tensors[x][n] for x in names if n < len(tensors[x])}
        found |= {} if apart else {name: tensors[name] for name in names}
    return found
