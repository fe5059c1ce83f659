"""A mapping between a port's weights and a module's tensors, which converts in both directions."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor, nn

from bridge._compare.report.report import Report
from bridge._compare.sides.jax_side import Tree, is_abstract
from bridge._compare.sides.torch_side import Original
from bridge._files.tensors import as_tensor, on_host
from bridge._layouts.rule import Rule, Sizes
from bridge._match import file
from bridge._match.names import layer_of, rule_for, slot_name, stacked_axis
from bridge._match.sizes import what_changed
from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._io.destination import Destination
from minillm_jax._io.paths import PathLike, locate
from minillm_jax._io.staging import staged


class Layers(NamedTuple):
    """The rule for a weight, or for each layer of one that is a stack."""

    axis: int | None
    rules: dict[str, Rule]


@dataclass(frozen=True, repr=False)
class WeightMapping:
    """What `match` and `load_mapping` return. It converts weights in both directions."""

    _contents: file.Contents
    _tree: Tree | None = None
    """The port that it was proved on."""
    _original: Original | None = None
    report: Report | None = None
    """The parity check that proved it. None for one that was read from a file."""

    def to_jax(self, module: nn.Module, into: Any = None, *, sizes: Sizes | None = None) -> Any:
        """A new NNX module, or new params, with the module's weights in the module's dtype.

        `into` is a port or its params to take the structure from, such as a larger one; its arrays
        may be abstract. `sizes` are that model's, such as `{"head_dim": 64}`.
        """
        tree = self._tree if into is None else Tree.of(into)
        if tree is None:
            raise InputError("A mapping from a file has no port; give the port or params as into=.")
        weights = self._weights(original := Original(module), tree, sizes)
        self._tell_what_is_left_out(
            original, [name for name in tree.weights if name not in weights]
        )
        return tree.filled(weights)

    def to_torch(
        self, loaded: Any, into: nn.Module | None = None, *, sizes: Sizes | None = None
    ) -> dict[str, Tensor]:
        """A copy of the weights, for the module's `load_state_dict(strict=True)`.

        Shapes, and tensors that the port lacks, come from `into`, or else from the matched module.
        """
        original, tree = self._original if into is None else Original(into), Tree.of(loaded)
        if original is None:
            raise InputError("A mapping from a file has no module; give the module as into=.")
        layers = self._layers(original, tree, sizes)
        made = _Tensors(original)
        for name, (axis, rules) in layers.items():
            require(not is_abstract(tree.weights[name]), f"{name} has a shape but no values.")
            weight = np.asarray(tree.weights[name])
            parts = [weight] if axis is None else np.moveaxis(weight, axis, 0)
            for (slot, rule), part in zip(rules.items(), parts, strict=True):
                with _about(slot):
                    made.add(rule, np.asarray(part))
        self._tell_what_is_left_out(original, [name for name in tree.weights if name not in layers])
        return made.state_dict()

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """As TOML, which `bridge.load_mapping` reads. `force` replaces another mapping."""
        with staged(Destination(locate(path), file.MAPPING, force)) as target:
            target.write_text(file.to_toml(self._contents), encoding="utf-8")

    def __repr__(self) -> str:
        contents = self._contents
        rows = [("JAX", "PyTorch", "how")]
        for slot, rule in contents.weights.items():
            names = [*dict.fromkeys(rule.torch)]
            rows += [(slot, names[0], str(rule)), *(("", f"+ {name}", "") for name in names[1:])]
        rows += [(name, "", "keeps its own values") for name in contents.kept]
        rows += [("", name, "is not used") for name in contents.unused]
        left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{a:<{left}}  {b:<{middle}}  {c}".rstrip() for a, b, c in rows]
        if sizes := ", ".join(f"{name} = {size}" for name, size in contents.sizes.items()):
            lines.append(f"Sizes: {sizes}")
        return "\n".join(lines)

    def _weights(
        self, original: Original, tree: Tree, sizes: Sizes | None = None
    ) -> dict[str, jax.Array]:
        weights = {}
        for name, (axis, rules) in self._layers(original, tree, sizes).items():
            shape = tuple(n for index, n in enumerate(tree.weights[name].shape) if index != axis)
            parts = []
            for slot, rule in rules.items():
                with _about(slot):
                    tensors = {key: on_host(original.state[key]) for key in rule.torch}
                    parts.append(rule.to_jax(tensors, shape))
            dtypes = {part.dtype for part in parts}
            require(len(dtypes) == 1, f"The layers of {name} differ in dtype in PyTorch.")
            whole = parts[0].copy() if axis is None else np.stack(parts, axis)
            weights[name] = jnp.asarray(whole)
            require(
                weights[name].dtype == whole.dtype,
                f"{name} is {whole.dtype} in PyTorch, which JAX would round; use module.float().",
            )
        return weights

    def _layers(self, original: Original, tree: Tree, sizes: Sizes | None) -> dict[str, Layers]:
        """For each weight that has rules. What is left over on either side is refused."""
        contents, found, lacking = self._contents, {}, []
        for name, weight in tree.weights.items():
            axis = self._stacked_along(name, weight.ndim)
            count = 1 if axis is None else weight.shape[axis]
            slots = [slot_name(name, axis, index) for index in range(count)]
            rules = {slot: hit[1] for slot in slots if (hit := rule_for(slot, contents.weights))}
            if len(rules) == count:
                found[name] = Layers(axis, rules)
            elif rules or not _is_listed(name, contents.kept) or is_abstract(weight):
                lacking += [slot for slot in slots if slot not in rules]
        every = [rule for layers in found.values() for rule in layers.rules.values()]
        named = dict.fromkeys(name for rule in every for name in rule.torch)
        used = {original.canonical.get(name) for name in named}
        faults = {
            "no rule for JAX's": lacking,
            "the module has no": [name for name in named if name not in original.state],
            "no rule uses PyTorch's": [
                name
                for name in original.parameters
                if name not in used and not _is_listed(name, contents.unused)
            ],
        }
        said = "; ".join(f"{what} {some_of(names)}" for what, names in faults.items() if names)
        require(not said, f"The mapping does not fit these models ({said}).")
        known = self._sizes(original, every, sizes)
        return {
            name: Layers(axis, {slot: _sized(rule, known) for slot, rule in rules.items()})
            for name, (axis, rules) in found.items()
        }

    def _stacked_along(self, name: str, rank: int) -> int | None:
        for pattern, axis in map(stacked_axis, self._contents.weights):
            if axis is not None and axis < rank and layer_of(pattern, name) is not None:
                return axis
        return None

    def _sizes(self, original: Original, rules: list[Rule], given: Sizes | None) -> Sizes:
        """A wrong head size scrambles rows and fits every shape, so it is never carried over."""
        own = self._contents.sizes
        if given is not None:
            require(
                given.keys() == own.keys()
                and all(type(n) is int and n > 0 for n in given.values()),
                f"sizes needs a positive integer for each of the mapping's: {own or 'none'}.",
            )
            return given
        changed = what_changed(self._contents, rules, original)
        require(
            not changed,
            f"The mapping's sizes ({own}) were found on {changed}. Give this model's as sizes=, or "
            "have them found and proved by bridge.match(..., mapping=mapping).",
        )
        return own

    def _tell_what_is_left_out(self, original: Original, kept: list[str]) -> None:
        for notice in left_out(self._contents, original, kept):
            log.warning(notice)


def load_mapping(path: PathLike) -> WeightMapping:
    """The mapping that `WeightMapping.save` wrote, with any corrections. Nothing is proved."""
    return WeightMapping(file.read(path))


def left_out(contents: file.Contents, original: Original, kept: list[str]) -> list[str]:
    unused = [name for name in original.parameters if _is_listed(name, contents.unused)]
    lists = {
        "No PyTorch tensor is converted into the port's {}.": kept,
        "No weight of the port takes PyTorch's {}.": unused,
    }
    return [sentence.format(some_of(names, 3)) for sentence, names in lists.items() if names]


class _Tensors:
    """PyTorch's tensors, filled in a few rows at a time."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._arrays: dict[str, np.ndarray] = {}
        self._written: dict[str, np.ndarray] = {}

    def add(self, rule: Rule, weight: np.ndarray) -> None:
        shapes = [tuple(self._original.state[name].shape) for name in rule.torch]
        pieces = zip(rule.torch, shapes, rule.pieces(weight, shapes), strict=True)
        for alias, shape, (rows, piece) in pieces:
            name = self._original.canonical[alias]
            if name not in self._arrays:
                self._arrays[name], self._written[name] = (
                    np.zeros(shape, piece.dtype),
                    np.zeros(shape, bool),
                )
            array, written = rule.by_rows(self._arrays[name]), rule.by_rows(self._written[name])
            require(array.dtype == piece.dtype, f"The parts of {name} differ in dtype.")
            if (twice := written[:, rows]).any():
                require(
                    array[:, rows][twice].tobytes() == piece[twice].tobytes(),
                    f"PyTorch has one {name}, but the port's copies of it differ.",
                )
            array[:, rows], written[:, rows] = piece, True

    def state_dict(self) -> dict[str, Tensor]:
        partial = [name for name, written in self._written.items() if not written.all()]
        require(not partial, f"The port holds only a part of {some_of(partial)}.")
        original, tensors = self._original, {}
        for name in dict.fromkeys(original.canonical.values()):
            array = self._arrays.pop(name, None)
            tensors[name] = (
                original.state[name].detach().clone() if array is None else as_tensor(array)
            )
        others = original.module.state_dict()
        return {
            key: tensors.get(original.canonical.get(key, ""), own) for key, own in others.items()
        }


@contextlib.contextmanager
def _about(slot: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{slot}: {error}") from None


def _sized(rule: Rule, sizes: Mapping[str, int]) -> Rule:
    return dataclasses.replace(rule, sizes=tuple({**sizes, **dict(rule.sizes)}.items()))


def _is_listed(name: str, patterns: tuple[str, ...]) -> bool:
    return any(layer_of(pattern, name) is not None for pattern in patterns)
