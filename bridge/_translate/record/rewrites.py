"""PyTorch has several spellings of most operations. These bring each to the one with a rule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SPELLINGS = {
    "reshape": "view",
    "to": "float double half bfloat16 long int bool type cpu",
    "clone": "contiguous resolve_conj",
    "detach": "data",
    "div": "truediv true_divide divide",
    "rdiv": "rtruediv",
    "mul": "multiply rmul",
    "add": "radd",
    "remainder": "mod",
    "floor_divide": "floordiv",
    "matmul": "mm bmm mv",
    "cat": "concat concatenate",
    "clamp": "clip",
    "transpose": "swapaxes swapdims",
    "movedim": "moveaxis",
    "expand": "broadcast_to",
    "split": "split_with_sizes",
    "tensor": "as_tensor asarray scalar_tensor",
    "and": "bitwise_and",
    "or": "bitwise_or ror",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "zeros": "empty",
    "zeros_like": "empty_like",
    "norm": "linalg_norm linalg_vector_norm",
    "grouped_mm": "grouped_mm_fallback",
}
ONE_NAME = {other: name for name, others in SPELLINGS.items() for other in others.split()}
KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
NO_EFFECT = {"device", "layout", "memory_format", "requires_grad", "non_blocking", "pin_memory"}
NO_EFFECT |= {"inplace", "copy", "_stacklevel"}
UPDATES = ("iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior")


def canonical(func: Any, args: Any, kwargs: Any) -> tuple[str, bool, Any, dict[str, Any]]:
    """The operation's name, whether it writes to its first argument, and its arguments."""
    name = getattr(func, "__name__", "")
    name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
    if name in ("__bool__", "__int__", "__float__", "__index__"):
        return name, False, args, {}
    op = "and" if name == "__rand__" else name.strip("_")
    in_place = op in (*UPDATES, "setitem") or (name.endswith("_") and not name.endswith("__"))
    op = op[1:] if op in UPDATES else op
    options = {KEYWORDS.get(k, k): x for k, x in kwargs.items() if k not in NO_EFFECT}
    if options.get("out", 0) is None:
        del options["out"]
    in_place = (in_place or kwargs.get("inplace", False)) and op != "requires_grad"
    return ONE_NAME.get(op, op), in_place, args, options


def _new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *args, dtype=None, **more: make(*args, dtype=dtype or x.dtype, **more)


def _squeeze(x: Tensor, dim: Any = None) -> Any:
    """Whether a size is 1 may change with the inputs, so it is asked in the open."""
    axes = range(x.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    ones = sorted(axis % x.ndim for axis in axes if x.ndim and x.shape[axis] == 1)
    if len(ones) == len(axes) == 1 and dim is not None:
        return NotImplemented
    for axis in reversed(ones):
        x = x.squeeze(axis)
    return x


def _dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Any:
    return NotImplemented if training and p > 0 else x


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **options: Any
) -> Any:
    """Without an axis for the heads, it gets one."""
    if query.ndim != 3:
        return NotImplemented
    mask = attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
    q, k, v = (x[:, None] for x in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, *more, **options)[:, 0]


def _recurrent(function: Any) -> Callable[..., Any]:
    """Without dropout, its mode makes no difference."""

    def rewrite(*args: Any) -> Any:
        layers, dropout, training = args[4:7]
        is_idle = training is True and not (dropout and layers > 1)
        return function(*args[:6], False, *args[7:]) if is_idle else NotImplemented

    return rewrite


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    *,
    weight: Any,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    **_: Any,
) -> Any:
    if weight is not None or label_smoothing or target.is_floating_point() or x.ndim < 2:
        return NotImplemented
    counts = target != ignore_index
    losses = -x.log_softmax(1).gather(1, (target * counts)[:, None])[:, 0] * counts
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start = start + x.shape[dim] if start < 0 else start
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, start + length),)]


REWRITES: dict[str, Callable[..., Any]] = {
    "numel": lambda x: math.prod(x.shape),
    "len": lambda x: int(x.shape[0]),
    "type_as": lambda x, other: x.to(other.dtype),
    "to": lambda x, *args, **_: (
        x.to(args[0].dtype) if args and torch.is_tensor(args[0]) else NotImplemented
    ),
    "expand_as": lambda x, other: x.expand(other.shape),
    "view_as": lambda x, other: x.view(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "new_zeros": _new(torch.zeros),
    "new_empty": _new(torch.zeros),
    "new_ones": _new(torch.ones),
    "new_full": _new(torch.full),
    "new_tensor": _new(torch.tensor),
    "mT": lambda x: x.transpose(-1, -2),
    "t": lambda x: x.T,
    "select": lambda x, dim, index: x[(slice(None),) * (dim % x.ndim) + (index,)],
    "narrow": _narrow,
    "cross_entropy": _cross_entropy,
    "lstm": _recurrent(torch.lstm),
    "gru": _recurrent(torch.gru),
    "scaled_dot_product_attention": _attention,
    "squeeze": _squeeze,
    "dropout": _dropout,
    "dropout1d": _dropout,
    "dropout2d": _dropout,
}
"""Each is traced in the operation's place, unless it returns NotImplemented."""
