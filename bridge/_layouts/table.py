"""One model's parameters in one layout, and the way of their rows in both directions."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bridge._layouts.layout import EACH_EXPERT, Layout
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
            for theirs, ours in self._layer()
        }
        names |= {layout.norm: ("norm",), layout.head: ("head",)}
        present = self.part or set(weight_shapes(self.config))
        return {theirs: ours for theirs, ours in names.items() if present >= set(ours)}

    def _layer(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """The layout's rows. Neighbours that each expert has are repeated, expert by expert."""
        runs = itertools.groupby(self.layout._rows.items(), lambda row: EACH_EXPERT in row[0])
        for is_of_each, rows in ((key, list(run)) for key, run in runs):
            for expert in range(max(self.config.n_experts, 1) if is_of_each else 1):
                yield from ((name.replace(EACH_EXPERT, str(expert)), ours) for name, ours in rows)

    @functools.cached_property
    def _holders(self) -> dict[tuple[str, ...], tuple[str, ...]]:
        """The reverse of `names`. Several tensors hold one stack, an expert each."""
        holders: dict[tuple[str, ...], tuple[str, ...]] = {}
        for theirs, ours in self.names.items():
            holders[ours] = (*holders.get(ours, ()), theirs)
        return holders

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes, found = weight_shapes(self.config), {}
        for theirs, ours in self.names.items():
            shape, axis = list(shapes[ours[0]]), _axis_of_rows(shapes[ours[0]])
            shape[axis] = sum(shapes[name][axis] for name in ours)
            found[theirs] = tuple(shape[axis:] if self._is_by_expert(ours) else shape)
        return found

    def _is_by_expert(self, ours: tuple[str, ...]) -> bool:
        of_each = (x for name, x in self.layout._rows.items() if EACH_EXPERT in name)
        return any(ours[0].endswith(f".{x[0]}") for x in of_each)

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        """How each of our weights is cut from their tensors, in the form that a mapping has too."""
        layout, config, shapes, rules = self.layout, self.config, weight_shapes(self.config), {}
        sizes = ("head_dim", config.head_dim), ("rotary_dim", config.rope_dim or config.head_dim)
        for ours, theirs in self._holders.items():
            is_fused, axis = len(ours) > 1, _axis_of_rows(shapes[ours[0]])
            by_group = is_fused and layout.qkv_by_group and ".attention." in ours[0]
            for part, name in enumerate(ours):
                is_rotated = layout.interleaved and ROTATED.fullmatch(name)
                rules[name] = Rule(
                    torch=theirs,
                    axis=0 if self._is_by_expert(ours) else axis,
                    cut=tuple(shapes[one][axis] for one in ours) if is_fused else 1,
                    cut_by="head" if by_group else "block",
                    parts=(part,) * len(theirs) if is_fused else (),
                    rope="to_halves" if is_rotated else None,
                    rotated=(0,) if is_rotated else (),
                    sizes=sizes,
                )
        return rules

    def to_ours(self, arrays: Lazy) -> Lazy:
        """For weights, and for anything else of their shapes: gradients, AdamW's moments."""

        def cut(rule: Rule, shape: Shape) -> LazyArray:
            if not rule.moves_rows and (whole := arrays[rule.torch[0]]).shape == shape:
                return whole
            dtype = _common_dtype(arrays[name] for name in rule.torch)

            def read() -> np.ndarray:
                return rule.to_jax({x: arrays[x].astype(dtype).read() for x in rule.torch}, shape)

            return LazyArray(shape, dtype, read)

        shapes = weight_shapes(self.config).items()
        return {name: cut(self.rules[name], shape) for name, shape in shapes if name in self.rules}

    def to_theirs(self, arrays: Lazy) -> Lazy:
        unplaced = some_of([name for name in arrays if name not in self.rules])
        require(not unplaced, f"The {self.layout.name} layout has no place for {unplaced}.")
        read_stack = functools.lru_cache(3)(lambda name: arrays[name].read())  # Those of one layer.

        def tensor(theirs: str, ours: tuple[str, ...]) -> LazyArray:
            shape, parts = self.shapes[theirs], [(self.rules[x], arrays[x]) for x in ours]
            if not self._is_by_expert(ours):
                return _joined(parts, shape)
            expert, dtype = parts[0][0].torch.index(theirs), _common_dtype(x for _, x in parts)
            return LazyArray(
                shape,
                dtype,
                lambda: np.concatenate([read_stack(x)[expert] for x in ours], dtype=dtype),
            )

        return {theirs: tensor(theirs, ours) for theirs, ours in self.names.items()}


def _axis_of_rows(shape: Shape) -> int:
    """A stack has the experts first."""
    return int(len(shape) == 3)


def _common_dtype(arrays: Iterable[LazyArray]) -> np.dtype:
    dtypes = {array.dtype for array in arrays}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def paired(array: LazyArray, config: ModelConfig, to_halves: bool) -> LazyArray:
    """The rows of queries or keys in RoPE's other pairing."""
    order = paired_rows(array.shape[0], config, to_halves)
    return array.map(lambda rows: rows[order])


def _joined(parts: list[tuple[Rule, LazyArray]], shape: Shape) -> LazyArray:
    """Their tensor, from each of our weights that it holds."""
    if not parts[0][0].moves_rows:
        return parts[0][1]
    dtype = _common_dtype(array for _, array in parts)

    def read() -> np.ndarray:
        whole = np.empty(shape, dtype)
        for rule, array in parts:
            [(rows, piece)] = rule.pieces(array.read(), [shape])
            rule.by_rows(whole)[:, rows] = piece
        return whole

    return LazyArray(shape, dtype, read)
