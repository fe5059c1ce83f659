"""The inputs of a check, in the form that each framework takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from bridge._compare.sides.tree import is_float
from bridge._files.tensors import on_host
from minillm_jax._base.errors import InputError, require


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, given: Any) -> "Inputs":
        """A mapping is keywords, and a tuple or list of arrays is several arguments."""
        if isinstance(given, Mapping):
            inputs = cls((), {name: _argument(value) for name, value in given.items()})
        elif isinstance(given, tuple | list) and any(map(_is_array, given)):
            inputs = cls(tuple(map(_argument, given)), {})
        else:
            inputs = cls((_argument(given),), {})
        require(
            inputs.arrays,
            "The inputs must be an array, a tuple of arrays or a dict of them, not "
            f"{type(given).__name__}.",
        )
        require(all(array.size for array in inputs.arrays), "One of the inputs is empty.")
        return inputs

    @property
    def arrays(self) -> list[np.ndarray]:
        return [leaf for leaf in jax.tree.leaves((self.args, self.kwargs)) if _is_array(leaf)]

    @property
    def ids(self) -> list[np.ndarray]:
        return [array for array in self.arrays if array.dtype.kind == "i"]

    @property
    def length(self) -> int:
        """Of the longest sequence, taking the batch to come first."""
        return max((array.shape[1] for array in self.arrays if array.ndim > 1), default=0)

    def holding(self, arrays: list[Any]) -> "Inputs":
        """The same call, with these in place of `arrays`."""
        replacements = iter(arrays)
        return self.map(lambda _: next(replacements))

    def map(self, change: Callable[[Any], Any]) -> "Inputs":
        return Inputs(
            *jax.tree.map(lambda x: change(x) if _is_array(x) else x, (self.args, self.kwargs))
        )

    def __str__(self) -> str:
        return ", ".join(f"{array.dtype}{list(array.shape)}" for array in self.arrays)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array | torch.Tensor)


def _argument(value: Any) -> Any:
    if isinstance(value, list | tuple) and not any(map(_is_array, jax.tree.leaves(value))):
        try:
            value = np.asarray(value)
        except ValueError:
            raise InputError("The rows of an input differ in length; pad them.") from None
    return jax.tree.map(lambda leaf: _numbers(on_host(leaf)) if _is_array(leaf) else leaf, value)


def _numbers(array: np.ndarray) -> np.ndarray:
    require(
        is_float(array) or array.dtype.kind in "biuc", f"An input holds {array.dtype}, not numbers."
    )
    if array.dtype.kind in "iu" and array.dtype != np.uint8:  # uint8 is for pixels.
        narrow = array.astype(np.int32)
        require(np.array_equal(narrow, array), "An input has integers that do not fit in 32 bits.")
        return narrow
    return array
