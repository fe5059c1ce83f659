"""The arrays of any module at rest. The code is not among them, so the caller brings it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flax import nnx

from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import InputError, log, require, some_of
from minillm_jax._model.config import FREE_TO_CHANGE, ModelConfig, function_differences
from minillm_jax._model.decoder import BLANK, Decoder
from minillm_jax._model.pure import Split
from minillm_jax._model.skeleton import Skeleton, named_arrays, shape_faults, shapes_of
from minillm_jax._model.stock import what_differs
from minillm_jax._model.structure import changes_since
from minillm_jax._model.traits import decoder_config
from minillm_jax._storage.companions import companions_of, with_companions
from minillm_jax._storage.lazy_array import Lazy, LazyArray
from minillm_jax._storage.snapshot import Snapshot, on_one_device


@dataclass(frozen=True)
class Saved:
    config: ModelConfig | None
    differs: str | None
    """In words, how the module differs from the stock decoder."""
    weights: Lazy
    variables: Lazy = field(default_factory=dict)
    companions: Companions = field(default_factory=dict)
    step: int | None = None
    seq_len: int | None = None
    """The length that it trained on, if it is a run."""
    structure: dict[str, str] | None = None

    @classmethod
    def of(cls, module: nnx.Module) -> "Saved":
        skeleton, arrays = Skeleton.of(module), named_arrays(module)
        weights, variables = (
            {name: LazyArray.of(arrays[name]) for name in group}
            for group in (skeleton.weights, skeleton.variables)
        )
        config = decoder_config(module)
        return cls(config, what_differs(module), weights, variables, companions_of(module) or {})

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot) -> "Saved":
        return cls(snapshot.config, None, snapshot.weights, {}, snapshot.companions, snapshot.step)

    @property
    def arrays(self) -> Lazy:
        return self.weights | self.variables

    @property
    def rows(self) -> int:
        """Of the embedding. 0 where that is not known."""
        return self.config.vocab_size if self.config else 0

    def replace(self, **changes: Any) -> "Saved":
        return dataclasses.replace(self, **changes)

    def home(self, module: nnx.Module | None, where: object) -> Any:
        """A module that these arrays fit: a copy of the one given, or else the stock decoder."""
        home = matching_module(module, self.config, self.differs, where)
        if self.structure is not None and (changes := changes_since(self.structure, home)):
            log.warning("The module is not the one that %s trained: %s.", where, some_of(changes))
        faults = shape_faults(shapes_of(self.arrays), shapes_of(Skeleton.of(home).slots))
        require(not faults, f"The arrays in {where} do not fit {type(home).__name__} ({faults}).")
        return home

    def fill(self, home: nnx.Module) -> Any:
        filled = Skeleton.of(home).fill(on_one_device(self.arrays))
        return with_companions(filled, self.companions)


def matching_module(
    module: nnx.Module | None, config: ModelConfig | None, differs: str | None, where: object
) -> Any:
    """Checks a module against what is recorded of one. Its arrays are for the caller to check."""
    if module is None:
        if differs or config is None:
            raise needs_its_module(where, differs)
        return Decoder(config, weights=BLANK)
    now = what_differs(module)
    require(now or not differs, f"{where} holds {differs}, but the module is the stock decoder.")
    if config is None or (own := decoder_config(module)) is None:
        return module
    faults = "; ".join(function_differences(own, config))
    require(not faults, f"{where} is of another model: in the module's config, {faults}.")
    if not isinstance(module, Decoder):
        return module
    return reconfigured(module, {name: getattr(config, name) for name in FREE_TO_CHANGE})


def reconfigured(model: Decoder, changes: dict[str, Any]) -> Decoder:
    copy = Split.of(model).module()
    copy.config = dataclasses.replace(model.config, **changes)
    return copy


def needs_its_module(where: object, differs: str | None) -> InputError:
    return InputError(
        f"{where} holds the arrays of {differs}, and no code is ever stored. Bring the module: "
        "bridge.load(run, into=module) or train(model=module) in Python, or --module FILE.py:NAME "
        "for train, eval and generate."
    )
