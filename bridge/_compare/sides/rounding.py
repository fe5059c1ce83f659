"""Runs PyTorch one small operation at a time, with each one's rounding shaken if that is asked.

How far that moves the outputs is the noise floor: what another correct program may differ by.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import get_decompositions
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from bridge._compare.report.tolerance import CHUNK

aten = torch.ops.aten
unwatched = _disable_current_modes
"""Our own arithmetic within a watched pass is no part of the model."""

MASKED = -9e3
"""Masks are written as -1e4, -1e9 or -inf. Leaving them out makes those the same."""
FLOAT32_EPS = torch.finfo(torch.float32).eps
STEPWISE = (aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.floor_divide)
LOW_BITS = 0x3FF
"""The low bits of a float32. A result that has none of them set was almost surely not rounded."""


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return x @ weight + bias if beta == alpha == 1 else NotImplemented


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *rest) + bias.view(-1, *[1] * (x.ndim - 2))


# Each weight then enters in an operation of its own, as it does in JAX.
TAKEN_APART: dict[Any, Any] = {
    **get_decompositions([aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm]),
    aten.addmm.default: _addmm,
    aten.convolution.default: _convolution,
}


class Rounding(TorchDispatchMode):
    """With no seed it changes nothing, and notes each choice that depends on a float in `choices`.

    With one it shakes every result, but repeats those choices: an argmax or a bucket that noise
    flipped would make the floor as high as a fault.
    """

    def __init__(self, coarsest: float, choices: list[Any], seed: int | None = None) -> None:
        super().__init__()
        self.coarsest, self._choices, self._made = coarsest, choices, 0
        self._random = None if seed is None else torch.Generator().manual_seed(seed)

    def seen(self, operation: Any, arguments: list[Any], results: list[Tensor]) -> None:
        """Called after each operation."""

    def eps(self, tensor: Tensor) -> float:
        """A stray bfloat16 in a float32 model is a fault, and must not raise the floor."""
        return min(max(torch.finfo(tensor.dtype).eps, FLOAT32_EPS), self.coarsest)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            result = TAKEN_APART.get(func, func.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result, arguments = func(*args, **kwargs), tree_leaves((args, kwargs))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            from_floats = any(map(_is_inexact, tensors_in(arguments)))
            stepwise = func.overloadpacket in STEPWISE
            for tensor in tensors_in(result) if from_floats else ():
                if stepwise or not _is_inexact(tensor):
                    self._choose(tensor)
                elif self._random and func != aten._unsafe_view.default:
                    self._shake(tensor)
        self.seen(func, arguments, tensors_in(result))
        return result

    def _choose(self, tensor: Tensor) -> None:
        if self._random is None:
            self._choices.append(tensor.clone())
        elif self._made < len(self._choices) and self._choices[self._made].shape == tensor.shape:
            tensor.copy_(self._choices[self._made])
        self._made += 1

    def _shake(self, tensor: Tensor) -> None:
        """By up to one unit in the last place. Masks and round numbers are exact everywhere."""
        eps = self.eps(tensor)
        whole = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        for part in whole.view(-1).split(CHUNK) if whole.is_contiguous() else [whole]:
            if not part.frac().nan_to_num_().any():
                continue
            exact = (part <= MASKED) | part.isinf()
            if part.itemsize >= 4:
                exact |= part.float().view(torch.int32) & LOW_BITS == 0
            noise = torch.empty(part.shape).uniform_(-eps, eps, generator=self._random)
            part.copy_(noise.to(part.device).mul_(part).masked_fill_(exact, 0).add_(part))


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Attention, transformer layers and recurrent layers as their separate operations."""
    fast, onednn = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        torch.backends.mkldnn.enabled = onednn


def shaken_tables(module: nn.Module, seed: int) -> dict[Tensor, Tensor]:
    """Stored sines and cosines, each off by as much as the rounding of its angle may have made it.

    They were computed before the forward pass, where `Rounding` could not reach them.
    """
    random, shaken = torch.Generator().manual_seed(seed), {}
    held = [x for part in module.modules() for x in (*part.buffers(False), *vars(part).values())]
    for table in dict.fromkeys(x for x in held if isinstance(x, Tensor) and looks_like_waves(x)):
        shape = [1] * table.ndim
        shape[table.shape.index(max(table.shape))] = -1
        positions = torch.arange(max(table.shape)).view(shape)
        kind = table.dtype if table.is_complex() else torch.float32
        noise = (
            torch.randn(table.shape, generator=random, dtype=kind) * positions * FLOAT32_EPS / 16
        )
        shaken[table] = (table + noise.to(table.device)).to(table.dtype)
    return shaken


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def looks_like_waves(table: Tensor) -> bool:
    if table.ndim < 2 or not table.numel() or not _is_inexact(table):
        return False
    sizes = table.abs().float()
    has_fractions = table.is_complex() or sizes.frac().any()
    return bool(has_fractions and 0.99 <= sizes.max() <= 2 and sizes.square().mean() > 0.25)
