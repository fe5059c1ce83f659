"""A model in no framework and no layout, whose arrays are read only when they are wanted."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import InputError, require
from minillm_jax._limits import require_on_devices
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.initial import Shape
from minillm_jax._model.stock import what_differs
from minillm_jax._storage.companions import companions_of, with_companions


@dataclass(frozen=True)
class LazyArray:
    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray | jax.Array) -> "LazyArray":
        require(
            not isinstance(array, jax.Array)
            or array.is_fully_addressable
            or array.is_fully_replicated,
            "This model is split over several hosts, so none of them can read it whole. Take it "
            "from its run folder: `minillm convert RUN OUT`, or bridge.load(RUN).",
        )
        return cls(array.shape, np.dtype(array.dtype), lambda: np.asarray(array))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self, change: Callable[[np.ndarray], np.ndarray], shape: Shape = ()) -> "LazyArray":
        return LazyArray(shape or self.shape, self.dtype, lambda: change(self.read()))

    def astype(self, dtype: DTypeLike) -> "LazyArray":
        return LazyArray(self.shape, np.dtype(dtype), lambda: self.read().astype(dtype, copy=False))

    def to_devices(self, sharding: jax.sharding.Sharding | None = None) -> jax.Array:
        """Each device gets its own part only, in memory that it shares with nothing."""
        whole = self.read()
        if sharding is None:
            return jax.device_put(whole.copy())
        return jax.make_array_from_callback(
            self.shape, sharding, lambda part: np.array(whole[part])
        )


Lazy = dict[str, LazyArray]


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


@dataclass(frozen=True)
class Snapshot:
    config: ModelConfig
    weights: Lazy
    companions: Companions = field(default_factory=dict)
    step: int | None = None
    optimizer: Optimizer | None = None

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
