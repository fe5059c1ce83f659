"""One model's parameters in one layout, and the way of their rows in both directions."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bridge._layouts.layout import Layout
from minillm_jax._errors import require, some_of
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.initial import Shape
from minillm_jax._model.rope import paired_rows
from minillm_jax._model.weights import weight_shapes
from minillm_jax._storage.lazy_array import Lazy, LazyArray

ROTATED = re.compile(r"layers\.\d+\.attention\.[qk](_bias|_norm)?")


@dataclass(frozen=True)
class Table:
    layout: Layout
    config: ModelConfig
    part: frozenset[str] | None = None
    """Of our weights, if it is not for all."""

    def only(self, ours: Iterable[str]) -> "Table":
        return Table(self.layout, self.config, frozenset(ours))

    @functools.cached_property
    def names(self) -> dict[str, tuple[str, ...]]:
        """Each of their parameters in order, and ours whose rows it stacks. A tied head is none."""
        layout = self.layout
        names: dict[str, tuple[str, ...]] = (
            {layout.head: ("head",)} if layout._head_is_first else {}
        )
        names |= {layout.embed: ("embed",)} | {
            f"{layout.layers}.{index}.{theirs}": tuple(f"layers.{index}.{name}" for name in ours)
            for index in range(self.config.n_layers)
            for theirs, ours in layout._rows.items()
        }
        names |= {layout.norm: ("norm",), layout.head: ("head",)}
        present = self.part or set(weight_shapes(self.config))
        return {theirs: ours for theirs, ours in names.items() if present >= set(ours)}

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = weight_shapes(self.config)
        return {
            theirs: (sum(shapes[name][0] for name in ours), *shapes[ours[0]][1:])
            for theirs, ours in self.names.items()
        }

    def to_theirs(self, arrays: Lazy) -> Lazy:
        """For weights, and for anything else of their shapes: gradients, AdamW's moments."""
        placed, converted = {name for ours in self.names.values() for name in ours}, {}
        unplaced = some_of([name for name in arrays if name not in placed])
        require(not unplaced, f"The {self.layout.name} layout has no place for {unplaced}.")
        for theirs, ours in self.names.items():
            parts = [self._paired(name, arrays[name], to_halves=False) for name in ours]
            whole = _stacked(parts, self.shapes[theirs]) if parts[1:] else parts[0]
            converted[theirs] = self._grouped(ours, whole, apart=False)
        return converted

    def to_ours(self, arrays: Lazy) -> Lazy:
        shapes, converted = weight_shapes(self.config), {}
        for theirs, ours in self.names.items():
            whole, start = self._grouped(ours, arrays[theirs], apart=True), 0
            for name in ours:
                rows = slice(start, start := start + shapes[name][0])
                part = whole.map(functools.partial(_rows, rows), shapes[name])
                converted[name] = self._paired(name, part, to_halves=True)
        return {name: converted[name] for name in shapes if name in converted}

    def _paired(self, name: str, array: LazyArray, to_halves: bool) -> LazyArray:
        if not (self.layout.interleaved and ROTATED.fullmatch(name)):
            return array
        return paired(array, self.config, to_halves)

    def _grouped(self, ours: tuple[str, ...], array: LazyArray, apart: bool) -> LazyArray:
        if not (self.layout.qkv_by_group and ours[1:] and ".attention." in ours[0]):
            return array
        ends = np.cumsum([weight_shapes(self.config)[name][0] for name in ours])
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        order = np.hstack([part.reshape(self.config.n_kv_heads, -1) for part in parts]).ravel()
        return array.map(functools.partial(_rows, np.argsort(order) if apart else order))


def paired(array: LazyArray, config: ModelConfig, to_halves: bool) -> LazyArray:
    return array.map(functools.partial(_rows, paired_rows(array.shape[0], config, to_halves)))


def _rows(rows: slice | np.ndarray, array: np.ndarray) -> np.ndarray:
    return array[rows]


def _stacked(parts: list[LazyArray], shape: Shape) -> LazyArray:
    dtypes = {part.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    return LazyArray(shape, dtype, lambda: np.concatenate([p.astype(dtype).read() for p in parts]))
