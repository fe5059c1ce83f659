"""What every layout is: a table from its tensors to ours, and its way of spelling a config."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge._layouts.stated import Stated
from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.initial import Shape
from minillm_jax._model.skeleton import first_few
from minillm_jax._model.weights import weight_shapes
from minillm_jax._storage.snapshot import Lazy, LazyArray, Snapshot

Names = Mapping[str, tuple[str, ...]]
"""A tensor of theirs, and the weights of ours whose rows it stacks."""

ROTATED = re.compile(r"layers\.\d+\.attention\.[qk](_bias|_norm)?")


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    embed: str
    layers: str
    layer: Names
    """In the order of `parameters()`, by which PyTorch numbers its optimizer's state."""
    norm: str
    head: str
    interleaved: bool
    """Whether RoPE pairs (even, odd) rows. We pair the two halves of a head."""
    heads_key: tuple[str, ...]
    """How its config names the number of heads, by which that config is recognised."""
    tied_key: str | None = None
    """How its config says that the head is the embedding, if it can be."""
    read_config: Callable[[Stated], ModelConfig]
    write_config: Callable[[ModelConfig, Companions], dict[str, Any]]
    fit: Callable[[Snapshot], Snapshot]
    """The same function in a shape that the layout can hold, or an error that says why not."""

    @functools.cached_property
    def layer_pattern(self) -> re.Pattern[str]:
        names = "|".join(map(re.escape, self.layer))
        return re.compile(
            rf"(?P<prefix>(.*\.)?){re.escape(self.layers)}\.(?P<index>\d+)\.({names})"
        )


@dataclass(frozen=True)
class Table:
    """One model's parameters in one layout."""

    layout: Layout
    config: ModelConfig

    @functools.cached_property
    def names(self) -> Names:
        """Every parameter, in order. A tied head is not one."""
        layout = self.layout
        names = {layout.embed: ("embed",)} | {
            f"{layout.layers}.{index}.{theirs}": tuple(f"layers.{index}.{name}" for name in ours)
            for index in range(self.config.n_layers)
            for theirs, ours in layout.layer.items()
        }
        names |= {layout.norm: ("norm",), layout.head: ("head",)}
        present = weight_shapes(self.config)
        return {theirs: ours for theirs, ours in names.items() if ours[0] in present}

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
        unplaced = first_few([name for name in arrays if name not in placed])
        require(not unplaced, f"The {self.layout.name} layout has no place for {unplaced}.")
        for theirs, ours in self.names.items():
            parts = [self._paired(name, arrays[name], to_halves=False) for name in ours]
            converted[theirs] = _stacked(parts, self.shapes[theirs]) if parts[1:] else parts[0]
        return converted

    def to_ours(self, arrays: Lazy) -> Lazy:
        shapes, converted = weight_shapes(self.config), {}
        for theirs, ours in self.names.items():
            start = 0
            for name in ours:
                rows = slice(start, start := start + shapes[name][0])
                part = arrays[theirs].map(functools.partial(_rows, rows), shapes[name])
                converted[name] = self._paired(name, part, to_halves=True)
        return {name: converted[name] for name in shapes}

    def _paired(self, name: str, array: LazyArray, to_halves: bool) -> LazyArray:
        if not (self.layout.interleaved and ROTATED.fullmatch(name)):
            return array
        order = pairing_order(array.shape[0], self.config.head_dim, to_halves)
        return array.map(functools.partial(_rows, order))


def pairing_order(rows: int, head_dim: int, to_halves: bool) -> np.ndarray:
    """Within each head: the evens and then the odds, or the reverse of that."""
    pairs = (head_dim // 2, 2) if to_halves else (2, head_dim // 2)
    return np.arange(rows).reshape(-1, *pairs).swapaxes(1, 2).ravel()


def _rows(rows: slice | np.ndarray, array: np.ndarray) -> np.ndarray:
    return array[rows]


def _stacked(parts: list[LazyArray], shape: Shape) -> LazyArray:
    dtypes = {part.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    return LazyArray(shape, dtype, lambda: np.concatenate([p.astype(dtype).read() for p in parts]))
