"""The module's inputs: the ones given, and others like them at other sizes."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import nn

from bridge._compare.sides.drawn import redrawn
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.padding import masks_among
from bridge._compare.sides.torch_side import Original
from bridge._translate.graph import Graph, leaves
from bridge._translate.record.loan import Mode
from bridge._translate.record.run import called, record
from bridge._translate.shapes.replay import Shapes
from minillm_jax._base.errors import require

LENGTHS = (37, 131, 601)
"""A loop over chunks shows what it hands on only if it has two turns."""


class Example:
    def __init__(self, module: nn.Module, inputs: Inputs, training: set[nn.Module]) -> None:
        self.module, self._original, self.training = module, Original(module), training
        given = self._original.by_name(inputs)
        order = [*inspect.signature(module.forward).parameters]
        self._given = dict(
            sorted(given.items(), key=lambda x: order.index(x[0]) if x[0] in order else len(order))
        )
        self.arrays = {k: x for k, x in self._given.items() if isinstance(x, np.ndarray)}
        nested = [
            k
            for k, x in given.items()
            if k not in self.arrays and any(isinstance(y, np.ndarray) for y in leaves(x))
        ]
        require(
            not nested, f"{', '.join(nested)} holds several arrays; each input must be one array."
        )
        self._masks = {id(mask.array): mask.real for mask in masks_among(self._original, inputs)}
        self.shapes: Shapes = tuple(x.shape for x in self.arrays.values())

    def at(self, shapes: Shapes) -> Inputs:
        """The arrays, in the port's order. A mask pads its first row on the left, and its last."""
        random, arrays = np.random.default_rng(0), []
        for array, shape in zip(self.arrays.values(), shapes, strict=True):
            if id(array) in self._masks and len(shape) == 2:
                is_real, padding = np.ones(shape, bool), shape[1] // 3 * (shape[0] > 1)
                is_real[0, :padding] = is_real[-1, shape[1] - padding :] = False
                arrays.append((is_real == self._masks[id(array)]).astype(array.dtype))
            else:
                arrays.append(redrawn(array, shape, random))
        return Inputs(tuple(self.arrays.values() if shapes == self.shapes else arrays), {})

    def trace(self, shapes: Shapes, mode: Mode) -> Graph:
        tensors = zip(self.arrays, self._original.tensors(self.at(shapes)), strict=True)
        return record(self.module, self._given | dict(tensors), mode, self.training)

    def unusual(self, length: int) -> Shapes:
        """Sizes that take no special way: a few rows, and an odd length."""
        rows = {shape[0] for shape in self.shapes if len(shape) > 1}
        ids = [x for x in self.arrays.values() if x.ndim == 2 and x.dtype.kind in "ib"]
        vectors = [x for x in self.arrays.values() if x.ndim == 3 and length > LENGTHS[0]]
        lengths = [*dict.fromkeys(x.shape[1] for x in ids or vectors)]

        def changed(axis: int, size: int) -> int:
            if axis == 0 and len(rows) == 1:
                return 3 if size in rows else size
            return length + 4 * lengths.index(size) if axis and size in lengths else size

        return tuple(
            tuple(changed(axis, x) if axis < 2 else x for axis, x in enumerate(shape))
            for shape in self.shapes
        )

    def as_the_port_is_called(self) -> nn.Module:
        """The same weights under the same names, with the port's arguments and results."""

        def forward(*tensors: torch.Tensor) -> Any:
            return called(self.module, self._given | dict(zip(self.arrays, tensors, strict=True)))

        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = (inspect.Parameter(name.replace(" ", "_"), kinds) for name in self.arrays)
        forward.__signature__ = inspect.Signature([*names])  # type: ignore[attr-defined]
        twin = type(type(self.module).__name__, (nn.Module,), {})()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(twin).update(
            {name: vars(self.module)[name] for name in shared}, forward=forward, training=False
        )
        return twin
