"""Records every value that a PyTorch module makes, with its module's path and its source line."""

import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.lines import Frame, source_line
from bridge._compare.sides.outputs import Pair, pick
from bridge._compare.sides.rounding import Rounding, tensors_in
from bridge._compare.sides.torch_side import EPS, Original
from bridge._compare.trace.twins import Recording, Trace
from bridge._compare.trace.values import Value, Values, Watch
from bridge._files.tensors import on_host

WITH_CONSTANTS = """add sub rsub mul div pow clamp clamp_min clamp_max hardtanh threshold maximum
    minimum gt ge lt le eq ne triu tril softplus""".split()  # noqa: SIM905
"""Operations in which a Python number is an operand, and not an axis or a size."""
GATHERING, SCATTERING = ("index", "index_select"), ("index_add", "index_put", "scatter_add")


def trace(
    original: Original, inputs: Inputs, pairs: list[Pair], watch: Watch | None = None
) -> Trace:
    return Trace.of(recording(original, inputs, pairs), watch or Watch(), original.weights)


def recording(original: Original, inputs: Inputs, pairs: list[Pair]) -> Recording:
    choices: list[Any] = []

    def record(watch: Watch) -> tuple[Values, dict[Pair, int]]:
        if watch.seed is None:
            choices.clear()
        recorder = _Recorder(original, choices, watch)
        output = recorder.run(inputs)
        made = {pair: recorder.maker(pick(output, pair.torch)) for pair in pairs}
        return recorder.values, {pair: index for pair, index in made.items() if index is not None}

    return record


class _Recorder(Rounding):
    def __init__(self, original: Original, choices: list[Any], watch: Watch) -> None:
        super().__init__(EPS[original.precision], choices, watch.seed)
        self._original, self._watch = original, watch
        self.values: Values = {}
        self._makers: dict[tuple[Any, ...], int] = {}
        self._writers: dict[StorageWeakRef, int] = {}
        self._paths = {id(part): path for path, part in original.module.named_modules()}
        self._weights = {id(weight): name for name, weight in original.weights.items()}

    def run(self, inputs: Inputs) -> Any:
        tensors = self._original.tensors(inputs)
        for tensor in tensors:
            self._add(tensor, Value("input", tuple(tensor.shape), (), True), written=True)
        with torch.no_grad(), self._original.watched(self, self._watch.seed):
            return self._original(inputs, tensors)

    def maker(self, tensor: Any) -> int | None:
        return max(self._sources(tensor), default=None) if isinstance(tensor, Tensor) else None

    def seen(self, operation: Any, arguments: list[Any], results: list[Tensor]) -> None:
        tensors = tensors_in(arguments)
        parents = tuple({index: None for x in tensors for index in self._sources(x)})
        before = [self.values[index] for index in parents]
        weights = [name for value in before if not value.varies for name in value.weights]
        weights += [self._weights[id(x)] for x in tensors if id(x) in self._weights]
        name = operation.overloadpacket.__name__.strip("_")
        is_view = operation.is_view or name == "unsafe_view"
        # Such as `zeros_like` and `new_ones`, which take only the form of their argument.
        varies = any(value.varies for value in before) and not (
            name.endswith("_like") or name.startswith("new_")
        )
        gathers = name in GATHERING and all(value.varies for value in before) and len(before) > 1
        routed = name not in SCATTERING and (gathers or any(value.routed for value in before))
        source, path = self._place() if self._watch.seed is None else (None, "")
        made = functools.partial(
            Value,
            name,
            parents=parents,
            varies=varies,
            source=source,
            path=path,
            weights=tuple(dict.fromkeys(weights)),
            constants=tuple(self._constants(arguments)) if name in WITH_CONSTANTS else (),
        )
        if name == "local_scalar_dense":  # Python reads a number, and may branch on it.
            self.values[len(self.values)] = made(())
        for tensor in results:
            value = made(tuple(tensor.shape), routed=routed and tensor.ndim == 2)
            # One that only rearranges its argument is judged with that.
            repeats = (is_view or name == "clone") and tensor.numel() >= tensors[0].numel()
            self._add(tensor, value, written=not is_view, repeats=repeats)

    def _constants(self, arguments: list[Any]) -> Iterator[float]:
        for x in arguments:
            is_one = isinstance(x, Tensor) and x.numel() == 1 and not x.is_complex()
            varies = is_one and any(self.values[index].varies for index in self._sources(x))
            is_weight = isinstance(x, torch.nn.Parameter)
            if isinstance(x, int | float) or (is_one and not varies and not is_weight):
                yield float(x)

    def _add(self, tensor: Tensor, value: Value, written: bool, repeats: bool = False) -> None:
        index = len(self.values)
        self.values[index] = value
        if tensor.layout != torch.strided or tensor.is_meta:
            return
        self._makers[_identity(tensor)] = index
        if written:
            self._writers[_identity(tensor)[0]] = index
        value.is_float = tensor.is_floating_point() or tensor.is_complex()
        if value.is_float:
            value.eps = self.eps(tensor)
        if value.varies or not value.weights or index in self._watch.keep:
            telling = value.varies and value.is_float and not repeats
            self._watch.note(index, value, lambda: on_host(tensor), telling)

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
