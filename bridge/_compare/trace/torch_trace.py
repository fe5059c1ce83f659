"""Records every value that a PyTorch module makes, with its module's path and its source line."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from bridge._compare.report.tolerance import Judge
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.lines import Frame, source_line
from bridge._compare.sides.outputs import Pair, pick, real
from bridge._compare.sides.rounding import FLOAT32_EPS, Rounding
from bridge._compare.sides.torch_side import EPS, Original
from bridge._compare.sides.values import Twins, Value, Values, sketch_of
from bridge._files.tensors import on_host
from minillm_jax._ops.accuracy import function_error

MARGIN = 8
"""How many times its own noise a value's twin may lie from it."""


@dataclass(frozen=True)
class Trace:
    values: Values
    twins: Twins
    outputs: dict[Pair, int]

    @property
    def first_uses(self) -> dict[str, int]:
        """For each weight that is used, the value in which it first meets the inputs."""
        uses: dict[str, int] = {}
        for index, value in self.values.items():
            for name in value.weights if value.varies else ():
                uses.setdefault(name, index)
        return uses


def trace(original: Original, inputs: Inputs, pairs: list[Pair]) -> Trace:
    """Two passes: the second, shaken, gives each value its own tolerance."""
    choices: list[Any] = []
    clean, noisy = (_Recorder(original, choices, seed) for seed in (None, 0))
    output = clean.run(inputs)
    noisy.run(inputs)
    allowed, ceiling = {}, Judge(original.precision).ceiling
    for index, again in itertools.zip_longest(clean.varying, noisy.varying):
        if index is not None and (sketch := clean.values[index].sketch) is not None:
            shaken = None if again is None else noisy.values[again].sketch
            noise = 0.0 if shaken is None else np.linalg.norm(sketch - shaken)
            size = np.linalg.norm(sketch)
            # Constants that are rounded differently move every element the same way.
            least = max(4 * FLOAT32_EPS, 8 * function_error(), clean.eps_of[index] / 4) * size
            allowed[index] = float(min(MARGIN * noise + least, ceiling * size))
    made = {pair: clean.maker(pick(output, pair.torch)) for pair in pairs}
    outputs = {pair: index for pair, index in made.items() if index is not None}
    return Trace(clean.values, Twins(clean.values, allowed), outputs)


class _Recorder(Rounding):
    def __init__(self, original: Original, choices: list[Any], seed: int | None) -> None:
        super().__init__(EPS[original.precision], choices, seed)
        self._original, self._seed = original, seed
        self.values: Values = {}
        self.eps_of: dict[int, float] = {}
        self._makers: dict[tuple[Any, ...], int] = {}
        self._writers: dict[StorageWeakRef, int] = {}
        self._paths = {id(part): path for path, part in original.module.named_modules()}
        self._weights = {id(weight): name for name, weight in original.weights.items()}

    @property
    def varying(self) -> list[int]:
        return [index for index, value in self.values.items() if value.varies]

    def run(self, inputs: Inputs) -> Any:
        tensors = self._original.tensors(inputs)
        for tensor in tensors:
            self._add(tensor, Value("input", tuple(tensor.shape), (), True), written=True)
        with torch.no_grad(), self._original.watched(self, self._seed):
            return self._original(inputs, tensors)

    def maker(self, tensor: Any) -> int | None:
        return max(self._sources(tensor), default=None) if isinstance(tensor, Tensor) else None

    def seen(self, operation: Any, arguments: list[Tensor], results: list[Tensor]) -> None:
        parents = tuple({index: None for x in arguments for index in self._sources(x)})
        before = [self.values[index] for index in parents]
        weights = [name for value in before if not value.varies for name in value.weights]
        weights += [self._weights[id(x)] for x in arguments if id(x) in self._weights]
        name = operation.overloadpacket.__name__.strip("_")
        is_view = operation.is_view or name == "unsafe_view"
        # Such as `zeros_like` and `new_ones`, which take only the form of their argument.
        varies = any(value.varies for value in before) and not (
            name.endswith("_like") or name.startswith("new_")
        )
        source, path = self._place() if self._seed is None else (None, "")
        for tensor in results:
            value = Value(name, tuple(tensor.shape), parents, varies, None, source, path)
            value.weights = tuple(dict.fromkeys(weights))
            # One that only rearranges its argument is judged with that.
            repeats = (is_view or name == "clone") and tensor.numel() >= arguments[0].numel()
            self._add(tensor, value, written=not is_view, repeats=repeats)

    def _add(self, tensor: Tensor, value: Value, written: bool, repeats: bool = False) -> None:
        index = len(self.values)
        self.values[index] = value
        if tensor.layout != torch.strided:
            return
        self._makers[_identity(tensor)] = index
        if written:
            self._writers[_identity(tensor)[0]] = index
        if value.varies and not repeats and (tensor.is_floating_point() or tensor.is_complex()):
            value.sketch, self.eps_of[index] = sketch_of(real(on_host(tensor))), self.eps(tensor)

    def _sources(self, tensor: Tensor) -> set[int]:
        """What made it, and what has since written to its memory through another view."""
        if id(tensor) in self._weights or tensor.layout != torch.strided:
            return set()
        made = self._makers.get(_identity(tensor), -1)
        return {made, max(made, self._writers.get(_identity(tensor)[0], -1))} - {-1}

    def _place(self) -> tuple[str | None, str]:
        frames = list(_stack(sys._getframe(1)))  # With its own frame, the list would hold itself.
        source = source_line(
            Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames
        )
        owners = (id(f.f_locals.get("self")) for f in frames if "self" in f.f_code.co_varnames[:1])
        return source, next((self._paths[owner] for owner in owners if owner in self._paths), "")


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """The weak reference frees the memory, but keeps a new tensor from taking the same identity."""
    return (
        StorageWeakRef(tensor.untyped_storage()),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
