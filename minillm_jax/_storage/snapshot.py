"""A model in no framework and no layout, whose arrays are read only when they are wanted."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from etils import epath
from jax.typing import DTypeLike

from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import InputError
from minillm_jax._limits import require_on_devices
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.stock import what_differs
from minillm_jax._storage.adapter import Adapter
from minillm_jax._storage.companions import companions_of, with_companions
from minillm_jax._storage.lazy_array import Lazy, LazyArray


def on_one_device(arrays: Lazy) -> dict[str, jax.Array]:
    needed = sum(array.nbytes for array in arrays.values())
    require_on_devices(needed, "The model", "load it in bfloat16, or on a larger machine")
    return {name: array.to_devices() for name, array in arrays.items()}


@dataclass(frozen=True)
class Optimizer:
    """AdamW's moments under the weights' names, and those training settings that are known."""

    mu: Lazy
    nu: Lazy
    settings: Mapping[str, Any]
    momentum: Lazy = field(default_factory=dict)
    """Muon's, for the matrices that have no moments."""


@dataclass(frozen=True)
class Snapshot:
    config: ModelConfig
    weights: Lazy
    companions: Companions = field(default_factory=dict)
    step: int | None = None
    optimizer: Optimizer | None = None
    adapter: Adapter | None = None
    """What a LoRA run has learnt. It is merged into `weights` already."""
    run: epath.Path | None = None
    """The run that it is a checkpoint of."""

    @classmethod
    def of(cls, model: Any) -> "Snapshot":
        """A config and weights describe only the stock decoder, so any other is refused."""
        if differs := what_differs(model):
            raise InputError(
                f"The model is {differs}, and this needs the stock decoder, whose function is the "
                'only one that PyTorch\'s layouts describe. bridge.save with layout="jax" stores '
                "any module."
            )
        weights = {name: LazyArray.of(weight) for name, weight in model.weights().items()}
        return cls(model.config, weights, dict(companions_of(model) or {}))

    def replace(self, **changes: Any) -> "Snapshot":
        return dataclasses.replace(self, **changes)

    def astype(self, dtype: DTypeLike) -> "Snapshot":
        return self.replace(weights={name: w.astype(dtype) for name, w in self.weights.items()})

    def to_model(self) -> Decoder:
        model = Decoder(self.config, weights=on_one_device(self.weights))
        return with_companions(model, self.companions)
