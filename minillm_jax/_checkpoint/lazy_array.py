"""An array whose shape and dtype are known, and whose values are read when they are wanted."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import DTypeLike

from minillm_jax._base.errors import require
from minillm_jax._base.types import Shape
from minillm_jax._ops.sharding import spans_hosts


@dataclass(frozen=True)
class LazyArray:
    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def of(cls, array: np.ndarray | jax.Array) -> "LazyArray":
        require(
            not spans_hosts(array),
            "This model is split over several hosts, so none of them can read it whole. Call "
            "bridge.save on every host, or take it from its run folder with bridge.load(RUN).",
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
