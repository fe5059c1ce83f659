"""One model's parameters in one layout, and the way of their rows in both directions."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bridge._layouts.layout import Layout
from bridge._layouts.rule import Rule
from minillm_jax._base.errors import require, some_of
from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.rope import paired_rows
from minillm_jax._model.sizes import weight_shapes

ROTATED = re.compile(r"layers\.\d+\.attention\.[qk](_bias|_norm)?")


@dataclass(frozen=True)
class Table:
    layout: Layout
    config: ModelConfig
    part: frozenset[str] | None = None
    """The names of our weights, if it is not for all of them."""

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

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        """How each of our weights is cut from their tensor, in the form that a mapping has too."""
        layout, config, shapes, rules = self.layout, self.config, weight_shapes(self.config), {}
        sizes = ("head_dim", config.head_dim), ("rotary_dim", config.rope_dim or config.head_dim)
        for theirs, ours in self.names.items():
            is_fused = len(ours) > 1
            by_group = is_fused and layout.qkv_by_group and ".attention." in ours[0]
            for part, name in enumerate(ours):
                is_rotated = layout.interleaved and ROTATED.fullmatch(name)
                rules[name] = Rule(
                    torch=(theirs,),
                    cut=tuple(shapes[one][0] for one in ours) if is_fused else 1,
                    cut_by="head" if by_group else "block",
                    parts=(part,) if is_fused else (),
                    rope="to_halves" if is_rotated else None,
                    rotated=(0,) if is_rotated else (),
                    sizes=sizes,
                )
        return rules

    def to_ours(self, arrays: Lazy) -> Lazy:
        """For weights, and for anything else of their shapes: gradients, AdamW's moments."""

        def cut(rule: Rule, shape: Shape) -> LazyArray:
            [theirs] = rule.torch
            if not rule.moves_rows:
                return arrays[theirs]
            return arrays[theirs].map(lambda whole: rule.to_jax({theirs: whole}, shape), shape)

        shapes = weight_shapes(self.config).items()
        return {name: cut(self.rules[name], shape) for name, shape in shapes if name in self.rules}

    def to_theirs(self, arrays: Lazy) -> Lazy:
        unplaced = some_of([name for name in arrays if name not in self.rules])
        require(not unplaced, f"The {self.layout.name} layout has no place for {unplaced}.")
        return {
            theirs: _joined(
                [(self.rules[name], arrays[name]) for name in ours], self.shapes[theirs]
            )
            for theirs, ours in self.names.items()
        }


def paired(array: LazyArray, config: ModelConfig, to_halves: bool) -> LazyArray:
    """The rows of queries or keys in RoPE's other pairing."""
    order = paired_rows(array.shape[0], config, to_halves)
    return array.map(lambda rows: rows[order])


def _joined(parts: list[tuple[Rule, LazyArray]], shape: Shape) -> LazyArray:
    """Their tensor, from each of our weights that it holds."""
    if not parts[0][0].moves_rows:
        return parts[0][1]
    dtypes = {array.dtype for _, array in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def read() -> np.ndarray:
        whole = np.empty(shape, dtype)
        for rule, array in parts:
            [(rows, piece)] = rule.pieces(array.read(), [shape])
            rule.by_rows(whole)[:, rows] = piece
        return whole

    return LazyArray(shape, dtype, read)
