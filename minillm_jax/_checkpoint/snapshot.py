"""A stored model in no framework and no layout, whose arrays are read only when they are wanted."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, cast

import jax
from etils import epath
from flax import nnx
from jax.typing import DTypeLike
from typing_extensions import TypeVar

from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._base.limits import require_on_devices
from minillm_jax._checkpoint.adapter import Adapter
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.sidecars import sidecars_of, with_sidecars
from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._model.config import FREE_TO_CHANGE, ModelConfig
from minillm_jax._model.config_diff import function_differences
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import Skeleton, named_arrays, shape_faults, shapes_of
from minillm_jax._model.structure import changes_since
from minillm_jax._model.traits import decoder_config, what_differs

Config = TypeVar("Config", bound=ModelConfig | None, default=ModelConfig, covariant=True)


@dataclass(frozen=True)
class OptimizerState:
    """AdamW's moments under the weights' names, and those training settings that are known."""

    mu: Lazy
    nu: Lazy
    settings: Mapping[str, Any]
    momentum: Lazy = field(default_factory=dict)
    """Muon's, for the matrices that have no moments."""


@dataclass(frozen=True)
class Snapshot(Generic[Config]):
    """The arrays of any module. Its code is not among them, so the caller brings that."""

    config: Config
    """None only for a module that is not ours. `AnySnapshot` is the type that allows it."""
    weights: Lazy
    sidecars: Sidecars = field(default_factory=dict)
    step: int | None = None
    optimizer: OptimizerState | None = None
    adapter: Adapter | None = None
    """What a LoRA run has learnt. It is merged into `weights` already."""
    run: epath.Path | None = None
    """The run that it is a checkpoint of."""
    seq_len: int | None = None
    """The length that the run trained on."""
    variables: Lazy = field(default_factory=dict)
    differs: str | None = None
    """In words, how the module differs from the stock decoder."""
    structure: dict[str, str] | None = None
    """The classes and settings of such a module's parts."""
    factory_config: ModelConfig | None = None
    """The config that the module's factory was given, if it made another of it."""

    @staticmethod
    def of(module: Any) -> "AnySnapshot":
        differs, sidecars = what_differs(module), dict(sidecars_of(module) or {})
        weights, variables = module.weights() if not differs else {}, {}
        if differs:
            skeleton, arrays = Skeleton.of(module), named_arrays(module)
            weights = {name: arrays[name] for name in skeleton.weights}
            variables = {name: LazyArray.of(arrays[name]) for name in skeleton.variables}
        lazy = {name: LazyArray.of(weight) for name, weight in weights.items()}
        return Snapshot(
            decoder_config(module), lazy, sidecars, variables=variables, differs=differs
        )

    @staticmethod
    def of_stock(model: Any) -> "Snapshot":
        """A config and weights describe only the stock decoder, so any other is refused."""
        require(
            not (differs := what_differs(model)),
            f"The model is {differs}, and this needs the stock decoder, whose function is the only "
            'one that PyTorch\'s layouts describe. bridge.save with layout="jax" stores any '
            "module.",
        )
        return cast(Snapshot, Snapshot.of(model))

    def as_stock(self) -> "Snapshot":
        """Refuses a run of another module."""
        if self.differs:
            raise needs_its_module(self.run, self.differs)
        return cast(Snapshot, self)

    @property
    def arrays(self) -> Lazy:
        return self.weights | self.variables

    @property
    def vocab_size(self) -> int:
        """0 where it is not known."""
        return getattr(self.config, "vocab_size", 0)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def astype(self, dtype: DTypeLike) -> Self:
        return self.replace(weights={name: w.astype(dtype) for name, w in self.weights.items()})

    def module_for(self, module: nnx.Module | None, where: object) -> Any:
        """A module that these arrays fit: the one given, or else the abstract stock decoder."""
        found = matching_module(module, self.config, self.differs, where)
        if self.structure is not None and (changes := changes_since(self.structure, found)):
            log.warning("The module is not the one that %s trained: %s.", where, some_of(changes))
        faults = shape_faults(shapes_of(self.arrays), shapes_of(Skeleton.of(found).slots))
        require(not faults, f"The arrays in {where} do not fit {type(found).__name__} ({faults}).")
        return found

    def to_model(self, module: nnx.Module | None = None, where: object = "The source") -> Any:
        """A copy of `module`, or else the stock decoder, that holds these arrays."""
        skeleton = Skeleton.of(self.module_for(module, where))
        return with_sidecars(skeleton.fill(on_one_device(self.arrays)), self.sidecars)


AnySnapshot = Snapshot[ModelConfig | None]


def on_one_device(arrays: Lazy) -> dict[str, jax.Array]:
    needed = sum(array.nbytes for array in arrays.values())
    require_on_devices(needed, "The model", "load it in bfloat16, or on a larger machine")
    return {name: array.to_devices() for name, array in arrays.items()}


def matching_module(
    module: nnx.Module | None, config: ModelConfig | None, differs: str | None, where: object
) -> Any:
    """Checks a module against what is recorded of one. Its arrays are for the caller to check."""
    if module is None:
        if differs or config is None:
            raise needs_its_module(where, differs)
        return Decoder(config, abstract=True)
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
    copy = nnx.clone(model)
    copy.config = dataclasses.replace(model.config, **changes)
    return copy


def needs_its_module(where: object, differs: str | None) -> InputError:
    return InputError(
        f"{where} holds the arrays of {differs}, and no code is ever stored. Bring the module: "
        "bridge.load(run, into=module) or train(model=module) in Python, or --module FILE.py:NAME "
        "for train, eval and generate."
    )
