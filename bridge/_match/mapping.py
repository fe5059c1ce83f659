"""A mapping between a port's weights and a module's tensors, which converts in both directions."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bridge._compare.report.report import Report
from bridge._compare.sides.tree import Tree, is_abstract
from bridge._layouts.rule import Sizes
from bridge._match import file
from bridge._match.conversion import Conversion, Weight
from bridge._match.source import Source
from bridge._match.way_back import tensors_of
from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._io.destination import Destination
from minillm_jax._io.paths import PathLike, locate
from minillm_jax._io.staging import staged

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, repr=False)
class WeightMapping:
    """What `match` and `load_mapping` return. It converts weights in both directions."""

    _contents: file.Contents
    _tree: Tree | None = None
    """The port that it was proved on."""
    _module: "nn.Module | None" = None
    report: Report | None = None
    """The parity check of these weights. None for a mapping that was read from a file."""
    _unfinished: tuple[str, ...] = ()

    def to_jax(
        self,
        module: Any,
        into: Any = None,
        *,
        sizes: Sizes | None = None,
        ignore_keys: Collection[str] = (),
    ) -> Any:
        """A new NNX module, or new params, with PyTorch's weights in their own dtype.

        `module` is a PyTorch module, a state dict, or a safetensors file, folder or Hub id, which
        is read a tensor at a time. `into` is a port or its params to take the structure and the
        shardings from; its arrays may be abstract. `sizes` are that model's, such as
        `{"head_dim": 64}`. `ignore_keys` are tensors in the files that are no weights.
        """
        tree = self._tree if into is None else Tree.of(into)
        if tree is None:
            raise InputError("A mapping from a file has no port; give the port or params as into=.")
        weights = self._conversion(module, tree, sizes, ignore_keys).arrays()
        empty = [name for name, own in (tree.weights | weights).items() if is_abstract(own)]
        require(
            not empty,
            f"The mapping keeps the port's own {some_of(empty)}, which has a shape but no values.",
        )
        return tree.filled(weights)

    def to_torch(
        self, loaded: Any, into: "nn.Module | None" = None, *, sizes: Sizes | None = None
    ) -> "dict[str, Tensor]":
        """A copy of the weights, for the module's `load_state_dict(strict=True)`.

        Shapes, and tensors that the port lacks, come from `into`, or else from the matched module.
        """
        from bridge._compare.sides.torch_side import unwrapped
        from bridge._files.tensors import as_tensor

        if (module := self._module if into is None else unwrapped(into)) is None:
            raise InputError("A mapping from a file has no module; give the module as into=.")
        conversion = self._conversion(module, Tree.of(loaded), sizes)
        arrays, state, made = tensors_of(conversion), module.state_dict(), dict[str, Any]()
        for key, own in state.items():
            if (name := conversion.source.canonical.get(key, key)) != key:
                made[key] = made[name]
            elif name in arrays:
                made[key] = as_tensor(arrays.pop(name))
            else:
                made[key] = own.clone() if hasattr(own, "clone") else own
        return made

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """As TOML, which `bridge.load_mapping` reads. `force` replaces another mapping."""
        with staged(Destination(locate(path), file.MAPPING, force)) as target:
            target.write_text(file.to_toml(self._contents, self._unfinished), encoding="utf-8")

    def __repr__(self) -> str:
        contents = self._contents
        rows = [("JAX", "PyTorch", "how")]
        for slot, rule in contents.weights.items():
            names, how = [*dict.fromkeys(rule.torch)], f"{rule}{' (inexact)' * bool(rule.way_back)}"
            rows += [(slot, names[0], how), *(("", f"+ {name}", "") for name in names[1:])]
        rows += [(name, "", "keeps its own values") for name in contents.kept]
        rows += [(name, "", "keeps its own values; has no effect") for name in contents.inert]
        rows += [("", name, "is not used") for name in contents.unused]
        left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{a:<{left}}  {b:<{middle}}  {c}".rstrip() for a, b, c in rows]
        if sizes := ", ".join(f"{name} = {size}" for name, size in contents.sizes.items()):
            lines.append(f"Sizes: {sizes}")
        return "\n".join([*lines, *self._inexact()])

    def _inexact(self) -> list[str]:
        slots: dict[str, list[str]] = {}
        for slot, rule in self._contents.weights.items():
            slots.setdefault(rule.way_back or "", []).append(slot)
        scaled = [slot for slot, rule in self._contents.weights.items() if rule.scale != 1]
        folded = (
            f"A factor is folded into {some_of(scaled, 3)}. Unless you meant that, it is a bug."
        )
        return [folded] * bool(scaled) + [
            f"The rule for {some_of(names, 3)} cannot be undone exactly: {how}."
            for how, names in slots.items()
            if how
        ]

    def _was_proved_on(self, weight: Weight, tensor: str, source: Source) -> bool:
        if self._tree is None or weight.name not in self._tree.weights:
            return False
        own, shape = Source.of(self._module), self._tree.weights[weight.name].shape
        return tensor in own and (own[tensor].shape, shape) == (
            source[tensor].shape,
            weight.own.shape,
        )

    def _conversion(
        self, source: Any, tree: Tree, sizes: Sizes | None, ignore_keys: Collection[str] = ()
    ) -> Conversion:
        ignored = [ignore_keys] if isinstance(ignore_keys, str) else ignore_keys
        conversion = Conversion(self._contents, Source.of(source), tree, sizes, ignored)
        for weight, tensor in conversion.dropping_rows():
            require(
                self._was_proved_on(weight, tensor, conversion.source),
                f"{weight.name} has fewer rows than {tensor}, so the last ones would be lost. If "
                "they are only padding, prove that with bridge.match(..., mapping=mapping), or "
                "write cut = [kept, dropped], parts = [0] in place of resized.",
            )
        for notice in [sentence for _, sentence in conversion.notices()] + self._inexact():
            log.warning(notice)
        return conversion


def load_mapping(path: PathLike) -> WeightMapping:
    """The mapping that `WeightMapping.save` wrote, with any corrections. Nothing is proved."""
    return WeightMapping(file.read(path))
