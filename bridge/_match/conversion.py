"""A mapping fitted to one port and one set of tensors: each weight with the rules that make it."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bridge._compare.sides.tree import Tree, is_abstract, sharding_of, zeros_for
from bridge._layouts.rule import Sizes
from bridge._match.file import Contents
from bridge._match.formula import Formula
from bridge._match.names import (
    indexed,
    is_listed,
    layer_in,
    layer_of,
    rule_for,
    slot_name,
    stacked_axis,
    without_a_star,
)
from bridge._match.sizes import what_changed
from bridge._match.source import Source
from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray

ALIGNMENT = 64
"""JAX takes over a host's buffer without a copy only if it starts at a multiple of this."""


@dataclass(frozen=True)
class Weight:
    name: str
    own: Any
    """The port's array, which may be abstract."""
    axis: int | None
    """Along which it is a stack of layers."""
    rules: dict[str, Formula | None]
    """For each layer. None is for one that is inert."""


class Conversion:
    """What is left over on either side is refused."""

    def __init__(
        self,
        contents: Contents,
        source: Source,
        tree: Tree,
        sizes: Sizes | None = None,
        ignored: Collection[str] = (),
    ) -> None:
        self._contents, self._tree = contents, tree
        unfitted = [self._weight(name, own) for name, own in tree.weights.items()]
        stated = [rule for one in unfitted for rule in one.rules.values() if rule]
        wanted = {indexed(name.replace("*", "0"))[0] for rule in stated for name in rule.torch}
        self.source = source = source.under(
            wanted | {*contents.tied}, contents.tied, contents.stored_as
        )
        self.rules = [without_a_star(rule, source.tensors) for rule in stated]
        self.weights = {one.name: one for one in unfitted if any(one.rules.values())}
        self.kept = [name for name in tree.weights if name not in self.weights]
        self.inert = [
            slot for one in unfitted for slot in one.rules if is_listed(slot, contents.inert)
        ]
        self._refuse_leftovers(unfitted, ignored)
        known = self._sizes(sizes)
        for weight in self.weights.values():
            for slot, rule in weight.rules.items():
                weight.rules[slot] = rule and _sized(without_a_star(rule, source.tensors), known)

    def arrays(self) -> dict[str, jax.Array]:
        """The largest first, so that their passing copies come while the least is held."""
        order = sorted(self.weights.values(), key=lambda one: -math.prod(one.own.shape))
        return {weight.name: self._on_devices(weight) for weight in order} | {
            name: zeros_for(own)
            for name in self.kept
            if is_abstract(own := self._tree.weights[name]) and name in self.inert
        }

    def lazy(self) -> Lazy:
        def whole(weight: Weight) -> LazyArray:
            everything = (slice(None),) * weight.own.ndim
            shape, dtype = weight.own.shape, self._dtype(weight)
            return LazyArray(shape, dtype, lambda: self._parts(weight, [everything])[0])

        return {name: whole(weight) for name, weight in self.weights.items()}

    def dropping_rows(self) -> Iterator[tuple[Weight, str]]:
        """Each weight that has fewer rows than its tensor, with that tensor's name."""
        for weight in self.weights.values():
            size = math.prod(weight.own.shape) // len(weight.rules)
            for rule in weight.rules.values():
                if rule and rule.resized and size < math.prod(self.source[rule.torch[0]].shape):
                    yield weight, rule.torch[0]

    def notices(self) -> list[tuple[str, str]]:
        """What is not converted, or not exactly: each as a subject and a sentence."""
        unused = [x for x in self.source.tensors if is_listed(x, self._contents.unused)]
        lists = {
            "No PyTorch tensor is converted into the port's {}, which is left as it is.": [
                *dict.fromkeys([*self.kept, *self.inert])
            ],
            "No weight of the port takes PyTorch's {}.": unused,
        }
        return [
            (f"{some_of(names, 2)} (not converted)", sentence.format(some_of(names, 3)))
            for sentence, names in lists.items()
            if names
        ]

    def _weight(self, name: str, own: Any) -> Weight:
        rules, stacks = self._contents.weights, map(stacked_axis, self._contents.weights)
        axes = (axis for pattern, axis in stacks if layer_of(pattern, name) is not None)
        axis = next((axis for axis in axes if axis is not None and axis < own.ndim), None)
        slots = [slot_name(name, axis, n) for n in range(1 if axis is None else own.shape[axis])]
        found = {
            slot: None if slot in self._contents.inert else rule_for(slot, rules) for slot in slots
        }
        return Weight(name, own, axis, {slot: hit and hit[1] for slot, hit in found.items()})

    def _refuse_leftovers(self, weights: list[Weight], ignored: Collection[str]) -> None:
        contents, source = self._contents, self.source
        named = dict.fromkeys(name for rule in self.rules for name in rule.torch)
        present = {indexed(name)[0] for name in named if name in source}
        used = {source.canonical[name] for name in present}
        passed_over = (*contents.unused, *contents.buffers, *ignored)
        stacks = {whole for whole, index in map(indexed, named) if index is not None} & present
        each = (f"{x}[{n}]" for x in sorted(stacks) for n in range(source.tensors[x].shape[0]))
        faults = {
            "no rule for JAX's": [
                slot
                for weight in weights
                for slot, rule in weight.rules.items()
                if not (rule or is_listed(slot, contents.kept + contents.inert))
            ],
            "the module has no": [name for name in named if name not in source],
            "no rule uses PyTorch's": [
                name
                for name in (source.tensors if source.parameters is None else source.parameters)
                if source.canonical[name] not in used
                and not is_listed(name, passed_over)
                and not (source.parameters is None and source.is_a_copy(name, present))
            ]
            + [name for name in each if name not in named and not is_listed(name, passed_over)],
        }
        said = "; ".join(f"{what} {some_of(names)}" for what, names in faults.items() if names)
        advice = " If those are no weights, list them as ignore_keys (--ignore-keys)."
        advice *= source.parameters is None and said.startswith("no rule uses")
        require(not said, f"The mapping does not fit these models ({said}).{advice}")

    def _sizes(self, given: Sizes | None) -> Sizes:
        """A wrong head size scrambles rows and fits every shape, so it is never carried over."""
        own, changed = self._contents.sizes, what_changed(self._contents, self.rules, self.source)
        refit = "have them found and proved by bridge.match(..., mapping=mapping)."
        require(
            not (changed and any(rule.scale != 1 for rule in self.rules)),
            f"The mapping's scales were found on {changed}, and may depend on that; {refit}",
        )
        if given is None:
            require(
                not changed,
                f"The mapping's sizes ({own}) were found on {changed}. Give this model's as "
                f"sizes=, or {refit}",
            )
            return own
        require(
            given.keys() == own.keys() and all(type(n) is int and n > 0 for n in given.values()),
            f"sizes needs a positive integer for each of the mapping's: {own or 'none'}.",
        )
        return given

    def _dtype(self, weight: Weight) -> np.dtype:
        rules = filter(None, weight.rules.values())
        dtypes = {self.source[name].dtype for rule in rules for name in rule.torch}
        require(len(dtypes) == 1, f"The tensors of {weight.name} differ in dtype in PyTorch.")
        require(
            jax.dtypes.canonicalize_dtype(dtype := dtypes.pop()) == dtype,
            f"{weight.name} is {dtype} in PyTorch, which JAX would round; use module.float().",
        )
        return dtype

    def _on_devices(self, weight: Weight) -> jax.Array:
        shape, sharding = weight.own.shape, sharding_of(weight.own)
        if sharding is None:
            return jax.device_put(self._parts(weight, [(slice(None),) * len(shape)])[0])
        places: Any = sharding.addressable_devices_indices_map(shape)
        distinct = {str(index): index for index in places.values()}
        parts = dict(zip(distinct, self._parts(weight, [*distinct.values()]), strict=True))
        shards = [jax.device_put(parts[str(index)], device) for device, index in places.items()]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _parts(self, weight: Weight, indices: list[tuple[slice, ...]]) -> list[np.ndarray]:
        """Those parts of the weight, filled from one layer's tensors at a time."""
        axis, whole = (
            weight.axis,
            np.broadcast_to(np.zeros((), self._dtype(weight)), weight.own.shape),
        )
        parts = [_aligned_like(np.asarray(whole[index])) for index in indices]
        shape = tuple(size for dim, size in enumerate(whole.shape) if dim != axis)
        for layer, (slot, rule) in enumerate(weight.rules.items()):
            with about(slot):
                if rule:
                    tensors = {name: self.source[name].read() for name in dict.fromkeys(rule.torch)}
                    value = rule.to_jax(tensors, shape)
                else:
                    own = whole if is_abstract(weight.own) else np.asarray(weight.own)
                    value = layer_in(own, axis, layer)
            for index, part in zip(indices, parts, strict=True):
                if axis is None:
                    part[...] = value[index]
                elif layer in (layers := range(whole.shape[axis])[index[axis]]):
                    rest = index[:axis] + index[axis + 1 :]
                    layer_in(part, axis, layers.index(layer))[...] = value[rest]
        return parts


@contextlib.contextmanager
def about(slot: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{slot}: {error}") from None


def _sized(rule: Formula, sizes: Sizes) -> Formula:
    return dataclasses.replace(rule, sizes=tuple({**sizes, **dict(rule.sizes)}.items()))


def _aligned_like(array: np.ndarray) -> np.ndarray:
    buffer = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
