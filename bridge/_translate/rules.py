"""What each of PyTorch's functions is in JAX.

A rule takes the function's own arguments and returns text. A tensor or a size is a `Node`, which
prints as its variable, and `result` is the node of the call itself. A rule returns None for
arguments that it does not cover. Names that are not JAX's are those of `helpers.py`.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from bridge._translate.graph import Node, Refusal, leaves, mapped


class Text(str):
    """A string from the model. It can be compared, but prints only in quotes."""

    def __format__(self, _: str) -> str:
        return repr(self)


def text_of(node: Node) -> str:
    if node.template:
        every = [*map(repr, node.args)]
        return node.template.format(*every, all=", ".join(every), rest=", ".join(every[1:]))
    if node.op not in RULES:
        raise Refusal(f"{node.op}, which has no rule", node)
    rule = RULES[node.op]
    args, kwargs = mapped(lambda x: Text(x) if isinstance(x, str) else x, (node.args, node.kwargs))
    kwargs.pop("dtype", None)
    if not args and (first := kwargs.pop("input", None)):
        args = (first,)
    kwargs |= {"result": node} if "result" in inspect.signature(rule).parameters else {}
    is_plain = all(
        x in (None, ...) or isinstance(x, Node | int | float | complex | str)
        for x in leaves((args, kwargs))
    )
    try:
        text = rule(*args, **kwargs) if is_plain else None
    except TypeError:  # An argument that the rule does not take.
        text = None
    if text is None:
        raise Refusal(f"{node.op} with these arguments", node)
    return text


def dtype_name(dtype: Any) -> str:
    """JAX keeps 32 bits of PyTorch's 64."""
    name = str(dtype).removeprefix("torch.")
    name = {"int64": "int32", "float64": "float32", "complex128": "complex64"}.get(name, name)
    return name if name == "bool" else f"jnp.{name}"


def each(value: Any, count: int) -> tuple[Any, ...]:
    """One for each of an image's axes."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * count if len(values) == 1 else values


def from_the_start(index: int, size: int) -> int:
    return index + size if index < 0 else index


def _sizes(given: tuple[Any, ...], keyword: Any = None) -> tuple[Any, ...]:
    given = given or (keyword,)
    return tuple(given[0]) if isinstance(given[0], tuple | list) else given


def _listed(values: Any) -> str:
    return ", ".join(map(repr, values)) or "()"


def _typed(result: Node, usual: str = "jnp.float32") -> str:
    return "" if (name := dtype_name(result.dtype)) == usual else f", dtype={name}"


def _is_tensor(x: Any) -> bool:
    return type(x) is Node and x.is_tensor


def _index(index: Any) -> str | None:
    def part(x: Any) -> str:
        if isinstance(x, slice):
            start, stop = ("" if one is None else repr(one) for one in (x.start, x.stop))
            return f"{start.removeprefix('0') if start == '0' else start}:{stop}" + (
                "" if x.step in (None, 1) else f":{x.step!r}"
            )
        return "..." if x is ... else f"jnp.array({x})" if isinstance(x, list) else repr(x)

    parts = [*map(part, index if isinstance(index, tuple) else [index])]
    while parts[1:] and parts[-1] == ":" and "..." not in parts:
        parts.pop()
    has_mask = any(_is_tensor(x) and x.dtype == torch.bool for x in leaves(index))
    return None if has_mask else ", ".join(parts) or "()"


def _setitem(x: Node, index: Any, value: Any, how: str = "set") -> str | None:
    if _is_tensor(value) and dtype_name(value.dtype) != dtype_name(x.dtype):
        value = f"{value}.astype({dtype_name(x.dtype)})"
    if places := _index(index):
        return f"{x}.at[{places}].{how}({value})"
    if how == "set" and _is_tensor(index) and not (_is_tensor(value) and value.ndim):
        return f"jnp.where({index}{'[..., ' + 'None, ' * (x.ndim - index.ndim) + ']' if x.ndim > index.ndim else ''}, {value}, {x})"
    return None


def _along(x: Node, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * (dim % x.ndim) + (index,)


def _expand(x: Node, *sizes: Any, size: Any = None) -> str:
    given = _sizes(sizes, size)
    known = (
        f"{x}.shape[{at - len(given) + x.ndim}]" if type(n) is int and n == -1 else repr(n)
        for at, n in enumerate(given)
    )
    return f"jnp.broadcast_to({x}, ({''.join(f'{n}, ' for n in known)}))"


def _flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> str:
    start, end = start_dim % max(x.ndim, 1), end_dim % max(x.ndim, 1)
    if start == 0 and end >= x.ndim - 1:
        return f"{x}.ravel()"
    return f"jax.lax.collapse({x}, {start}{f', {end + 1}' if end < x.ndim - 1 else ''})"


def _split(
    x: Node,
    split_size: Any = None,
    dim: int = 0,
    *,
    result: Node,
    split_size_or_sections: Any = None,
) -> str:
    sizes = split_size or split_size_or_sections
    if isinstance(sizes, tuple | list):
        return f"jax.lax.split({x}, {tuple(sizes)}, axis={dim % x.ndim})"
    if (
        x.shape[dim] == result.value[0].shape[dim] * len(result.value)
        and len({shape[dim] for shape in x.shapes}) == 1
    ):
        return f"jnp.split({x}, {len(result.value)}, axis={dim})"
    return f"jnp.split({x}, range({sizes}, {x}.shape[{dim}], {sizes}), axis={dim})"


def _chunk(x: Node, chunks: int, dim: int = 0) -> str:
    if all(shape[dim] % chunks == 0 for shape in x.shapes):
        return f"jnp.split({x}, {chunks}, axis={dim})"
    size = f"math.ceil({x}.shape[{dim}] / {chunks})"
    return f"jnp.split({x}, range({size}, {x}.shape[{dim}], {size}), axis={dim})"


def _pad(x: Node, pad: Any, mode: str = "constant", value: Any = None) -> str:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    if mode != "constant":
        return f"jnp.pad({x}, {tuple(pairs)}, mode={({'replicate': 'edge', 'circular': 'wrap'}).get(mode, 'reflect')!r})"
    if all(min(n.shapes if type(n) is Node else [n]) >= 0 for n in pad):
        return f"jnp.pad({x}, {tuple(pairs)}{f', constant_values={value}' if value else ''})"
    return f"jax.lax.pad({x}, jnp.array({value or 0}, {x}.dtype), {tuple((*pair, 0) for pair in pairs)})"


def _axes(dim: Any, keepdim: bool) -> list[str]:
    dim = tuple(dim) if isinstance(dim, list) else dim
    return [f"axis={dim}"] * (dim is not None and dim != ()) + ["keepdims=True"] * bool(keepdim)


def _reduction(name: str) -> Callable[..., str]:
    return lambda x, dim=None, keepdim=False: f"{x}.{name}({', '.join(_axes(dim, keepdim))})"


def _extreme(name: str) -> Callable[..., str]:
    def rule(x: Node, dim: Any = None, keepdim: bool = False, other: Any = None) -> str:
        if _is_tensor(dim) or other:
            return f"jnp.{name}imum({x}, {other or dim})"
        found = [_reduction(one)(x, dim, keepdim) for one in (name, f"arg{name}")]
        return found[0] if dim is None else f"({found[0]}, {found[1]})"

    return rule


def _spread(name: str) -> Callable[..., str | None]:
    def rule(
        x: Node,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: Any = None,
    ) -> str | None:
        ddof = int(unbiased) if correction is None else correction
        options = _axes(dim, keepdim) + [f"ddof={ddof}"] * bool(ddof)
        return None if type(dim) is bool else f"{x}.{name}({', '.join(options)})"

    return rule


def _norm(
    x: Node, p: Any = None, dim: Any = None, keepdim: bool = False, ord: Any = None
) -> str | None:
    order = next((one for one in (p, ord) if one not in (None, "fro")), 2)
    if order == 2 and (isinstance(dim, int) or (p in (None, "fro") and ord is None) or x.ndim == 1):
        return f"norm({', '.join([repr(x), *_axes(dim, keepdim)])})"
    if isinstance(dim, int) and not isinstance(order, str):
        return f"jnp.linalg.vector_norm({', '.join([repr(x), *_axes(dim, keepdim)])}, ord={order})"
    return None


def _scaled(sign: str) -> Callable[..., str]:
    return lambda x, other, alpha=1: f"({x}) {sign} {'' if alpha == 1 else f'{alpha} * '}({other})"


def _div(x: Node, other: Any, rounding_mode: str | None = None, *, result: Node) -> str:
    if rounding_mode == "trunc":
        return f"jnp.trunc(({x}) / ({other})).astype({dtype_name(result.dtype)})"
    return f"({x}) {'//' if rounding_mode else '/'} ({other})"


def _clamp(x: Node, min: Any = None, max: Any = None) -> str:
    if min is None or max is None:
        return f"jnp.maximum({x}, {min})" if max is None else f"jnp.minimum({x}, {max})"
    return f"jnp.clip({x}, {min}, {max})"


def _where(*args: Any, condition: Any = None, input: Any = None, other: Any = None) -> str | None:
    given = [*args, *(x for x in (condition, input, other) if x is not None)]
    if len(given) == 3 and given[0].dtype != torch.bool:  # As a method, the condition comes second.
        given[:2] = given[1::-1]
    return f"jnp.where({_listed(given)})" if len(given) == 3 else None


def _gather(x: Node, dim: int, index: Node) -> str:
    others = [at for at in range(x.ndim) if at != dim % x.ndim]
    if all(a[at] == b[at] for a, b in zip(x.shapes, index.shapes, strict=True) for at in others):
        return f"jnp.take_along_axis({x}, {index}, axis={dim})"
    return f"{x}[along({index}, {dim})]"


def _scatter(how: str) -> Callable[..., str]:
    def rule(x: Node, dim: int, index: Node, src: Any = None, value: Any = None) -> str:
        values = value if src is None else src
        if _is_tensor(values) and values.shapes != index.shapes:
            values = f"{values}[tuple(map(slice, {index}.shape))]"
        return f"{x}.at[along({index}, {dim})].{how}({values})"

    return rule


def _topk(x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> str | None:
    axis = "" if dim % x.ndim == x.ndim - 1 else f", axis={dim}"
    return f"jax.lax.top_k({x}, {k}{axis})" if largest else None


def _sorted(name: str) -> Callable[..., str]:
    def rule(x: Node, dim: int = -1, descending: bool = False, stable: bool = False) -> str:
        return f"jnp.{name}({x}, axis={dim}{', descending=True' * descending})"

    return rule


def _searchsorted(
    ordered: Node, x: Any, out_int32: bool = False, right: bool = False, side: Any = None
) -> str:
    side = "right" if right or side == "right" else "left"
    if ordered.ndim == 1:
        return f"jnp.searchsorted({ordered}, {x}, {side!r})"
    return f"jnp.vectorize(jnp.searchsorted, excluded={{2}}, signature='(n),(m)->(m)')({ordered}, {x}, {side!r})"


def _filled(name: str) -> Callable[..., str]:
    return lambda *sizes, size=None, result: f"jnp.{name}({_sizes(sizes, size)}{_typed(result)})"


def _arange(
    *bounds: Any, result: Node, start: Any = None, end: Any = None, step: Any = None
) -> str | None:
    given = [x for x in (start, *bounds, end) if x is not None]
    given = [0] * (step is not None and len(given) == 1) + given + [step] * (step is not None)
    given = given[1:] if len(given) == 2 and type(given[0]) is int and given[0] == 0 else given
    is_float = any(isinstance(x.value if type(x) is Node else x, float) for x in given)
    usual = "jnp.float32" if is_float else "jnp.int32"
    return (
        None
        if any(map(_is_tensor, given))
        else f"jnp.arange({_listed(given)}{_typed(result, usual)})"
    )


def _conv(
    x: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> str | None:
    n = weight.ndim - 2
    edges = (
        repr(padding.upper())
        if isinstance(padding, str)
        else tuple((p, p) for p in each(padding, n))
    )
    spaced = f", rhs_dilation={each(dilation, n)}" * (each(dilation, n) != (1,) * n)
    grouped = f", feature_group_count={groups}" * (groups != 1)
    text = (
        f"jax.lax.conv_general_dilated({x}, {weight}, {each(stride, n)}, {edges}{spaced}{grouped})"
    )
    return None if x.ndim != n + 2 else text + (f" + {bias}[:{', None' * n}]" if bias else "")


def _conv_transpose(
    x: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> str | None:
    n = weight.ndim - 2
    sides = zip(
        weight.shape[2:], each(dilation, n), each(padding, n), each(output_padding, n), strict=True
    )
    edges = tuple((d * (k - 1) - p, d * (k - 1) - p + more) for k, d, p, more in sides)
    kernel = f"jnp.flip({weight}, {tuple(range(2, n + 2))}).swapaxes(0, 1)"
    text = f"jax.lax.conv_general_dilated({x}, {kernel}, {(1,) * n}, {edges}, {each(stride, n)}, {each(dilation, n)})"
    return (
        None
        if groups != 1 or x.ndim != n + 2
        else text + (f" + {bias}[:{', None' * n}]" if bias else "")
    )


def _max_pool(n: int) -> Callable[..., str | None]:
    def rule(
        x: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> str | None:
        window = f"{each(kernel_size, n)}, {each(stride or kernel_size, n)}, {each(padding, n)}"
        is_usual = max(each(dilation, n)) == 1 and not return_indices
        return (
            f"pool({x}, -inf, jax.lax.max, {window}{', ceil_mode=True' * ceil_mode})"
            if is_usual
            else None
        )

    return rule


def _avg_pool(n: int) -> Callable[..., str | None]:
    def rule(
        x: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> str | None:
        window = f"{each(kernel_size, n)}, {each(stride or kernel_size, n)}, {each(padding, n)}"
        total = f"pool({{}}, 0.0, jax.lax.add, {window}{', ceil_mode=True' * ceil_mode})".format
        if count_include_pad and not ceil_mode:
            return f"{total(x)} / {divisor_override or math.prod(each(kernel_size, n))}"
        is_known = not divisor_override and not (count_include_pad and any(each(padding, n)))
        return f"{total(x)} / {total(f'jnp.ones_like({x})')}" if is_known else None

    return rule


def _adaptive_avg_pool(n: int) -> Callable[..., str | None]:
    def rule(x: Node, output_size: Any) -> str | None:
        if each(output_size, n) == (1,) * n:
            return f"{x}.mean(axis={tuple(range(-n, 0))}, keepdims=True)"
        return (
            None
            if None in each(output_size, n)
            else f"adaptive_avg_pool({x}, {each(output_size, n)})"
        )

    return rule


def _interpolate(
    x: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> str | None:
    n, kind = x.ndim - 2, mode.removeprefix("bi").removeprefix("tri")
    factors = each(scale_factor, n)
    if antialias or kind not in ("nearest", "linear", "cubic"):
        return None
    if size is None and not all(isinstance(f, int | float) and f == int(f) for f in factors):
        return None
    sizes = (
        each(size, n)
        if size is not None
        else f"({''.join(f'{x}.shape[{at + 2}] * {int(f)}, ' for at, f in enumerate(factors))})"
    )
    return f"interpolate({x}, {sizes}, {kind!r}{', align_corners=True' * bool(align_corners)})"


def _affine(text: str, weight: Any, bias: Any, trailing: int = 0) -> str:
    index = f"[:{', None' * trailing}]" if trailing else ""
    return text + (f" * {weight}{index}" if weight else "") + (f" + {bias}{index}" if bias else "")


def _last_axes(shape: Any) -> Any:
    return -1 if len(each(shape, 1)) == 1 else tuple(range(-len(shape), 0))


def _standardized(x: Any, axis: Any, eps: float) -> str:
    return f"jax.nn.standardize({x}, {axis}, epsilon={eps}, algorithm='stable')"


def _batch_norm(
    x: Node,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> str:
    index = f"[:{', None' * (x.ndim - 2)}]" if x.ndim > 2 else ""
    stored = f"({x} - {mean}{index}) * jax.lax.rsqrt({var}{index} + {eps})"
    text = _standardized(x, (0, *range(2, x.ndim)), eps) if training else stored
    return _affine(text, weight, bias, x.ndim - 2)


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


def _recurrent(cell: str) -> Callable[..., str | None]:
    def rule(
        x: Node,
        state: Any,
        weights: Any,
        has_biases: bool,
        layers: int,
        dropout: float,
        training: bool,
        is_two_way: bool,
        batch_first: bool,
    ) -> str | None:
        states = tuple(state) if isinstance(state, tuple | list) else (state,)
        is_usual = (
            has_biases
            and not (dropout and layers > 1)
            and len(weights) == 4 * layers * (1 + is_two_way)
        )
        options = ", is_two_way=True" * is_two_way + ", batch_first=True" * batch_first
        return f"recurrent({cell}, {x}, {states}, {list(weights)}{options})" if is_usual else None

    return rule


def _grouped_mm(
    x: Node, weights: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> str | None:
    if bias or not offs or (x.ndim, weights.ndim) != (2, 3):
        return None
    return f"jax.lax.ragged_dot({x}, {weights}, jnp.diff({offs}, prepend=0))"


def _histc(x: Node, bins: int = 100, min: Any = 0, max: Any = 0) -> str | None:
    return (
        None if min == max else f"jnp.histogram({x}, {bins}, ({min}, {max}))[0].astype({x}.dtype)"
    )


def _unary(template: str) -> Callable[..., str]:
    return lambda x: template.format(x)


def _binary(template: str) -> Callable[..., str]:
    return lambda x, other: template.format(x, other)


JNP = "abs ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan isneginf isposinf log log10 log1p log2 logical_not outer reciprocal sign sin sinh sqrt square tan tanh trunc conj real imag"
SIGNS = {
    "mul": "*",
    "matmul": "@",
    "floor_divide": "//",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

FACTORIES: dict[str, Callable[..., str | None]] = {
    "arange": _arange,
    "zeros": _filled("zeros"),
    "ones": _filled("ones"),
    "full": lambda size, fill_value, *, result: (
        f"jnp.full({tuple(size)}, {fill_value}, {dtype_name(result.dtype)})"
    ),
    "zeros_like": lambda x, *, result: f"jnp.zeros_like({x}{_typed(result, dtype_name(x.dtype))})",
    "ones_like": lambda x, *, result: f"jnp.ones_like({x}{_typed(result, dtype_name(x.dtype))})",
    "full_like": lambda x, fill_value, *, result: (
        f"jnp.full_like({x}, {fill_value}{_typed(result, dtype_name(x.dtype))})"
    ),
    "tensor": lambda data, *, result: f"jnp.array({data}, {dtype_name(result.dtype)})",
    "eye": lambda n, m=None, *, result: f"jnp.eye({n}{f', {m}' if m else ''}{_typed(result)})",
    "linspace": lambda start, end, steps, *, result: (
        f"jnp.linspace({start}, {end}, {steps}{_typed(result)})"
    ),
}
"""For these, `dtype=` is the result's. For any other, the input is cast to it first."""

RULES: dict[str, Callable[..., str | None]] = {
    **FACTORIES,
    # Elementwise
    **{name: _unary(f"jnp.{name}({{}})") for name in JNP.split()},
    **{
        name: _unary(f"jnp.arc{name[1:]}({{}})")
        for name in ("asin", "acos", "atan", "atanh", "asinh")
    },
    **{
        name: _unary(f"jax.nn.{name}({{}})")
        for name in ("relu", "relu6", "silu", "sigmoid", "mish", "selu", "log_sigmoid")
    },
    **{name: _unary(f"jax.lax.{name}({{}})") for name in ("rsqrt", "erf", "erfc")},
    **{name: _binary(f"({{}}) {sign} ({{}})") for name, sign in SIGNS.items()},
    **{
        name: _binary(f"jnp.{name}({{}}, {{}})")
        for name in (
            "maximum",
            "minimum",
            "logical_and",
            "logical_or",
            "logical_xor",
            "logaddexp",
            "fmod",
            "atan2",
            "outer",
            "dot",
        )
    },
    "add": _scaled("+"),
    "sub": _scaled("-"),
    "div": _div,
    "pow": lambda x, exponent: f"({x}) ** ({exponent})",
    "rsub": _binary("({1}) - {0}"),
    "rdiv": _binary("({1}) / {0}"),
    "rpow": _binary("({1}) ** {0}"),
    "neg": _unary("-{}"),
    "invert": _unary("~{}"),
    "round": lambda x, decimals=0: f"jnp.round({x}, {decimals})",
    "clamp": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "nan_to_num": lambda x, nan=0.0, posinf=None, neginf=None: (
        f"jnp.nan_to_num({x}, nan={nan}, posinf={posinf}, neginf={neginf})"
    ),
    "lerp": lambda x, end, weight: f"{x} + ({weight}) * ({end} - {x})",
    "addcmul": lambda x, tensor1, tensor2, value=1: (
        f"{x} + {'' if value == 1 else f'{value} * '}{tensor1} * {tensor2}"
    ),
    "where": _where,
    "masked_fill": lambda x, mask, value: (
        f"jnp.where({mask}, {value if x.dtype != torch.bool or _is_tensor(value) else bool(value)}, {x})"
    ),
    "gelu": lambda x, approximate="none": f"jax.nn.gelu({x}, approximate={approximate == 'tanh'})",
    "leaky_relu": lambda x, negative_slope=0.01: f"jax.nn.leaky_relu({x}, {negative_slope})",
    "prelu": lambda x, weight: (
        f"jnp.where({x} > 0, {x}, {_affine(repr(x), weight, None, max(x.ndim - 2, 0))})"
    ),
    "elu": lambda x, alpha=1.0: f"jax.nn.elu({x}, {alpha})",
    "glu": lambda x, dim=-1: f"jax.nn.glu({x}, {dim})",
    "hardswish": _unary("jax.nn.hard_swish({})"),
    "hardsigmoid": _unary("jax.nn.hard_sigmoid({})"),
    "softplus": lambda x, beta=1, threshold=20: (
        None
        if threshold < 16
        else f"jax.nn.softplus({x})"
        if beta == 1
        else f"jax.nn.softplus({beta} * {x}) / {beta}"
    ),
    "to": lambda x, *, result: f"{x}.astype({dtype_name(result.dtype)})",
    "clone": _unary("{}"),
    "detach": _unary("jax.lax.stop_gradient({})"),
    "copy": lambda x, src: f"jnp.broadcast_to({src}, {x}.shape).astype({x}.dtype)",
    "fill": lambda x, value: f"jnp.full_like({x}, {value})",
    "zero": _unary("jnp.zeros_like({})"),
    "polar": lambda abs, angle: f"{abs} * jnp.exp(1j * {angle})",
    "complex": _binary("jax.lax.complex({}, {})"),
    "view_as_complex": _unary("jax.lax.complex({0}[..., 0], {0}[..., 1])"),
    "view_as_real": _unary("jnp.stack([{0}.real, {0}.imag], axis=-1)"),
    # Shapes
    "reshape": lambda x, *sizes, shape=None, size=None: (
        f"{x}.reshape({_listed(_sizes(sizes, shape or size))})"
    ),
    "flatten": _flatten,
    "unflatten": lambda x, dim, sizes: (
        f"{x}.reshape(*{x}.shape[:{dim % x.ndim}], {_listed(sizes)}, *{x}.shape[{dim % x.ndim + 1}:])"
    ),
    "unsqueeze": lambda x, dim: (
        f"{x}[..., None]" if dim == -1 else f"{x}[{':, ' * (dim % (x.ndim + 1))}None]"
    ),
    "squeeze": lambda x, dim: f"{x}.squeeze({dim})",
    "transpose": lambda x, dim0, dim1: f"{x}.swapaxes({dim0}, {dim1})",
    "permute": lambda x, *axes, dims=None: f"{x}.transpose({_listed(_sizes(axes, dims))})",
    "movedim": lambda x, source, destination: f"jnp.moveaxis({x}, {source}, {destination})",
    "T": _unary("{}.T"),
    "expand": _expand,
    "repeat": lambda x, *sizes: f"jnp.tile({x}, {_sizes(sizes)})",
    "tile": lambda x, *sizes, dims=None: f"jnp.tile({x}, {_sizes(sizes, dims)})",
    "repeat_interleave": lambda x, repeats, dim=None, output_size=None: (
        None if _is_tensor(repeats) else f"jnp.repeat({x}, {repeats}, axis={dim})"
    ),
    "cat": lambda tensors, dim=0: (
        f"jnp.concatenate({tensors if type(tensors) is Node else list(tensors)}, axis={dim})"
    ),
    "stack": lambda tensors, dim=0: (
        f"jnp.stack({tensors if type(tensors) is Node else list(tensors)}, axis={dim})"
    ),
    "split": _split,
    "chunk": _chunk,
    "tensor_split": lambda x, places, dim=0: f"jnp.array_split({x}, {places}, axis={dim})",
    "unbind": lambda x, dim=0: f"jnp.unstack({x}, axis={dim})",
    "meshgrid": lambda *axes, indexing=None: (
        f"jnp.meshgrid({_listed(_sizes(axes))}, indexing={indexing or Text('ij')})"
    ),
    "broadcast_tensors": lambda *tensors: f"jnp.broadcast_arrays({_listed(tensors)})",
    "atleast_2d": _unary("jnp.atleast_2d({})"),
    "pad": _pad,
    "flip": lambda x, *axes, dims=None: f"jnp.flip({x}, {_sizes(axes, dims)})",
    "roll": lambda x, shifts, dims=None: f"jnp.roll({x}, {shifts}, {dims})",
    "tril": lambda x, diagonal=0: f"jnp.tril({x}{f', {diagonal}' if diagonal else ''})",
    "triu": lambda x, diagonal=0: f"jnp.triu({x}{f', {diagonal}' if diagonal else ''})",
    "diag": lambda x, diagonal=0: f"jnp.diag({x}, {diagonal})",
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: f"jnp.diagonal({x}, {offset}, {dim1}, {dim2})",
    "unfold": lambda x, dimension, size, step: (
        f"unfold({x}, {dimension % x.ndim}, {size}, {step})" if isinstance(dimension, int) else None
    ),
    # Indices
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
    # Reductions and orders
    **{
        name: _reduction(name) for name in ("sum", "mean", "prod", "all", "any", "argmax", "argmin")
    },
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "var": _spread("var"),
    "std": _spread("std"),
    "norm": _norm,
    "logsumexp": lambda x, dim, keepdim=False: (
        f"jax.nn.logsumexp({', '.join([repr(x), *_axes(dim, keepdim)])})"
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
    # Products
    "linear": lambda x, weight, bias=None: _affine(f"{x} @ {weight}.T", None, bias),
    "project": lambda x, kernel, bias=None: _affine(f"{x} @ {kernel}", None, bias),
    **dict.fromkeys(
        ("addmm", "baddbmm"),
        lambda x, batch1, batch2, beta=1, alpha=1: (
            f"{'' if beta == 0 else f'{x} + ' if beta == 1 else f'{beta} * {x} + '}{batch1} @ {batch2}{'' if alpha == 1 else f' * {alpha}'}"
        ),
    ),
    "einsum": lambda equation, *operands: (
        f"jnp.einsum({equation}, {_listed(_sizes(operands))})"
        if isinstance(equation, str)
        else None
    ),
    "grouped_mm": _grouped_mm,
    "linalg_solve_triangular": lambda a, b, *, upper, unitriangular=False: (
        f"solve_triangular({a}, {b}, lower={not upper}, unit_diagonal={unitriangular})"
    ),
    **{
        f"fft_{name}": lambda x, n=None, dim=-1, norm=None, name=name: (
            f"jnp.fft.{name}({x}, {n}, {dim}, {norm})"
        )
        for name in ("fft", "ifft", "rfft", "irfft")
    },
    # Layers
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _conv_transpose),
    **{f"max_pool{n}d": _max_pool(n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool(n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": _adaptive_avg_pool(n) for n in (1, 2, 3)},
    "interpolate": _interpolate,
    "layer_norm": lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: _affine(
        _standardized(x, _last_axes(normalized_shape), eps), weight, bias
    ),
    "rms_norm": lambda x, normalized_shape, weight=None, eps=None: _affine(
        f"{x} * jax.lax.rsqrt(({x} ** 2).mean({_last_axes(normalized_shape)}, keepdims=True) + {2.0**-23 if eps is None else eps})",
        weight,
        None,
    ),
    "group_norm": lambda x, num_groups, weight=None, bias=None, eps=1e-5: _affine(
        f"{_standardized(f'{x}.reshape(len({x}), {num_groups}, -1)', -1, eps)}.reshape({x}.shape)",
        weight,
        bias,
        x.ndim - 2,
    ),
    "instance_norm": lambda x, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True, momentum=0.1, eps=1e-5: (
        None
        if running_mean
        else _affine(_standardized(x, tuple(range(2, x.ndim)), eps), weight, bias, x.ndim - 2)
    ),
    "batch_norm": _batch_norm,
    "lstm": _recurrent("lstm_cell"),
    "gru": _recurrent("gru_cell"),
    "weight_norm": lambda v, g, dim=0: (
        f"{g} * {v} / norm({v}, axis={tuple(at for at in range(v.ndim) if at != dim % v.ndim)}, keepdims=True)"
    ),
}
WHOLE = ("dropout", "dropout1d", "dropout2d")
"""These are written in Python, and become layers."""
