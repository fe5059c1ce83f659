"""PyTorch's tensors from a port's weights."""

import numpy as np

from bridge._compare.sides.tree import is_abstract
from bridge._match.conversion import Conversion, about
from bridge._match.formula import Formula
from bridge._match.names import indexed, layer_in
from bridge._match.source import Source
from minillm_jax._base.errors import require, some_of


def tensors_of(conversion: Conversion) -> dict[str, np.ndarray]:
    """Those that the port holds, each under its first name."""
    layers = []
    for weight in conversion.weights.values():
        require(not is_abstract(weight.own), f"{weight.name} has a shape but no values.")
        rules = enumerate(weight.rules.items())
        layers += [(weight, index, slot, rule) for index, (slot, rule) in rules if rule]
    made = _Tensors(conversion.source)
    # Of two copies of a tied tensor, the one that was not rounded is written last, and stays.
    for weight, index, slot, rule in sorted(layers, key=lambda layer: not layer[3].rounds):
        with about(slot):
            made.add(rule, layer_in(np.asarray(weight.own), weight.axis, index))
    partial = [name for name, written in made.written.items() if not written.all()]
    require(not partial, f"The port holds only a part of {some_of(partial)}.")
    return made.arrays


class _Tensors:
    """Filled in a few rows at a time."""

    def __init__(self, source: Source) -> None:
        self._source, self._rounded = source, set[str]()
        self.arrays: dict[str, np.ndarray] = {}
        self.written: dict[str, np.ndarray] = {}

    def add(self, rule: Formula, weight: np.ndarray) -> None:
        shapes = [self._source[name].shape for name in rule.torch]
        for alias, (rows, piece) in zip(rule.torch, rule.pieces(weight, shapes), strict=True):
            whole, index = indexed(alias)
            name, shape = self._source.canonical[whole], self._source[whole].shape
            if name not in self.arrays:
                self.arrays[name] = np.zeros(shape, piece.dtype)
                self.written[name] = np.zeros(shape, bool)
            self._rounded.update([name] * rule.rounds)
            place = (...,) if index is None else (index, ...)
            array, written = (rule.by_rows(x[name][place]) for x in (self.arrays, self.written))
            require(array.dtype == piece.dtype, f"The parts of {name} differ in dtype.")
            if (twice := written[:, rows]).any():
                require(
                    _are_the_same(array[:, rows][twice], piece[twice], name in self._rounded),
                    f"PyTorch has one {name}, but the port's copies of it differ.",
                )
            array[:, rows], written[:, rows] = piece, True


def _are_the_same(one: np.ndarray, other: np.ndarray, up_to_rounding: bool) -> bool:
    if not up_to_rounding:
        return one.tobytes() == other.tobytes()
    eps = 2.0**-22 if one.itemsize > 2 else 2.0**-6
    return np.allclose(one.astype(np.float32), other.astype(np.float32), eps, 1e-30)
