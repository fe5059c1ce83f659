"""Picking elements, reducing them and putting them in order."""

from collections.abc import Callable
from typing import Any

import torch

from bridge._translate.graph import Node, leaves
from bridge._translate.rules.text import Rule, dtype_name, from_the_start, is_tensor, over


def _index(index: Any) -> str | None:
    def part(x: Any) -> str:
        if isinstance(x, slice):
            start, stop = ("" if one is None else repr(one) for one in (x.start, x.stop))
            step = "" if x.step in (None, 1) else f":{x.step!r}"
            return f"{'' if start == '0' else start}:{stop}{step}"
        return "..." if x is ... else f"jnp.array({x})" if isinstance(x, list) else repr(x)

    parts = [*map(part, index if isinstance(index, tuple) else [index])]
    while parts[1:] and parts[-1] == ":" and "..." not in parts:
        parts.pop()
    has_mask = any(is_tensor(x) and x.dtype == torch.bool for x in leaves(index))
    return None if has_mask else ", ".join(parts) or "()"


def _setitem(x: Node, index: Any, value: Any, how: str = "set") -> str | None:
    if is_tensor(value) and dtype_name(value.dtype) != dtype_name(x.dtype):
        value = f"{value}.astype({dtype_name(x.dtype)})"
    if places := _index(index):
        return f"{x}.at[{places}].{how}({value})"
    if how == "set" and is_tensor(index) and not (is_tensor(value) and value.ndim):
        widened = f"[...{', None' * (x.ndim - index.ndim)}]" * (x.ndim > index.ndim)
        return f"jnp.where({index}{widened}, {value}, {x})"
    return None


def _along(x: Node, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _reduction(name: str) -> Callable[..., str]:
    return lambda x, dim=None, keepdim=False: f"{x}.{name}({', '.join(over(dim, keepdim))})"


def _extreme(name: str, alone: bool = False) -> Rule:
    def rule(x: Node, dim: Any = None, keepdim: bool = False, other: Any = None) -> str:
        if is_tensor(dim) or other:
            return f"jnp.{name}imum({x}, {other or dim})"
        found = [_reduction(one)(x, dim, keepdim) for one in (name, f"arg{name}")]
        if x.learns and isinstance(dim, int):
            place = f"{x}.arg{name}({dim}, keepdims=True)"
            found[0] = f"picked({x}, {place}, {', '.join(over(dim, keepdim))})"
        return found[0] if dim is None or alone else f"({found[0]}, {found[1]})"

    return rule


def _spread(name: str) -> Rule:
    def rule(
        x: Node,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> str | None:
        ddof = int(unbiased) if correction is None else correction
        options = over(dim, keepdim) + [f"ddof={ddof}"] * bool(ddof)
        return None if type(dim) is bool else f"{x}.{name}({', '.join(options)})"

    return rule


def _norm(
    x: Node, p: Any = None, dim: Any = None, keepdim: bool = False, ord: Any = None
) -> str | None:
    order = next((one for one in (p, ord) if one not in (None, "fro")), 2)
    if order == 2 and (isinstance(dim, int) or (p in (None, "fro") and ord is None) or x.ndim == 1):
        return f"norm({', '.join([repr(x), *over(dim, keepdim)])})"
    if isinstance(dim, int) and not isinstance(order, str):
        return f"jnp.linalg.vector_norm({', '.join([repr(x), *over(dim, keepdim)])}, ord={order})"
    return None


def _gather(x: Node, dim: int, index: Node) -> str:
    others = [at for at in range(x.ndim) if at != dim % x.ndim]
    if all(a[at] == b[at] for a, b in zip(x.shapes, index.shapes, strict=True) for at in others):
        return f"jnp.take_along_axis({x}, {index}, axis={dim})"
    return f"{x}[along({index}, {dim})]"


def _scatter(how: str) -> Rule:
    def rule(x: Node, dim: int, index: Node, src: Any = None, value: Any = None) -> str:
        values = value if src is None else src
        if is_tensor(values) and values.shapes != index.shapes:
            values = f"{values}[tuple(map(slice, {index}.shape))]"
        return f"{x}.at[along({index}, {dim})].{how}({values})"

    return rule


def _topk(x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> str | None:
    axis = "" if dim % x.ndim == x.ndim - 1 else f", axis={dim}"
    return f"jax.lax.top_k({x}, {k}{axis})" if largest else None


def _sorted(name: str) -> Rule:
    def rule(x: Node, dim: int = -1, descending: bool = False, stable: bool = False) -> str:
        return f"jnp.{name}({x}, axis={dim}{', descending=True' * descending})"

    return rule


def _searchsorted(
    ordered: Node, x: Any, out_int32: bool = False, right: bool = False, side: Any = None
) -> str:
    side = "right" if right or side == "right" else "left"
    if ordered.ndim == 1:
        return f"jnp.searchsorted({ordered}, {x}, {side!r})"
    by_rows = "jnp.vectorize(jnp.searchsorted, excluded={2}, signature='(n),(m)->(m)')"
    return f"{by_rows}({ordered}, {x}, {side!r})"


def _embedding(
    ids: Node,
    weight: Node,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> str | None:
    if max_norm is not None or scale_grad_by_freq:
        return None
    rows = f"jnp.take({weight}, {ids}, axis=0)"
    return (
        rows
        if padding_idx is None
        else f"frozen_where({ids} == {from_the_start(padding_idx, weight.shape[0])}, {rows})"
    )


def _histc(x: Node, bins: int = 100, min: Any = 0, max: Any = 0) -> str | None:
    return (
        None if min == max else f"jnp.histogram({x}, {bins}, ({min}, {max}))[0].astype({x}.dtype)"
    )


RULES: dict[str, Rule] = {
    "getitem": lambda x, index: (places := _index(index)) and f"{x}[{places}]",
    "setitem": _setitem,
    "index_put": lambda x, indices, values, accumulate=False: _setitem(
        x, tuple(indices), values, "add" if accumulate else "set"
    ),
    "index_add": lambda x, dim, index, source: _setitem(x, _along(x, dim, index), source, "add"),
    "index_copy": lambda x, dim, index, source: _setitem(x, _along(x, dim, index), source),
    "index_select": lambda x, dim, index: f"jnp.take({x}, {index}, axis={dim})",
    "gather": _gather,
    "take_along_dim": lambda x, indices, dim: f"jnp.take_along_axis({x}, {indices}, axis={dim})",
    "scatter": _scatter("set"),
    "scatter_add": _scatter("add"),
    "one_hot": lambda x, num_classes=-1: (
        None if num_classes == -1 else f"jax.nn.one_hot({x}, {num_classes}, dtype=jnp.int32)"
    ),
    "embedding": _embedding,
    **{
        name: _reduction(name) for name in ("sum", "mean", "prod", "all", "any", "argmax", "argmin")
    },
    "amax": _extreme("max", alone=True),
    "amin": _extreme("min", alone=True),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "var": _spread("var"),
    "std": _spread("std"),
    "norm": _norm,
    "logsumexp": lambda x, dim, keepdim=False: (
        f"jax.nn.logsumexp({', '.join([repr(x), *over(dim, keepdim)])})"
    ),
    "softmax": lambda x, dim: None if dim is None else f"jax.nn.softmax({x}, axis={dim})",
    "log_softmax": lambda x, dim: None if dim is None else f"jax.nn.log_softmax({x}, axis={dim})",
    "cumsum": lambda x, dim: f"jnp.cumsum({x}, axis={dim})",
    "cumprod": lambda x, dim: f"jnp.cumprod({x}, axis={dim})",
    "diff": lambda x, n=1, dim=-1, prepend=None, append=None: (
        f"jnp.diff({x}, {n}, {dim}, {prepend}, {append})"
    ),
    "cummax": lambda x, dim: (
        f"(jax.lax.cummax({x}, {dim % x.ndim}), place_of_cummax({x}, {dim % x.ndim}))"
    ),
    "searchsorted": _searchsorted,
    "bucketize": lambda x, boundaries, right=False: _searchsorted(boundaries, x, right=right),
    "topk": _topk,
    "argsort": _sorted("argsort"),
    "sort": lambda *args, **options: (
        f"({_sorted('sort')(*args, **options)}, {_sorted('argsort')(*args, **options)})"
    ),
    "histc": _histc,
}
