"""Products, convolutions, pooling, norms and recurrent layers."""

import math
from typing import Any

from bridge._translate.graph import Node
from bridge._translate.rules.text import (
    Rule,
    affine,
    each,
    listed,
    sizes_in,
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
    spacing = f"{(1,) * n}, {edges}, {each(stride, n)}, {each(dilation, n)}"
    text = f"jax.lax.conv_general_dilated({x}, {kernel}, {spacing})"
    return (
        None
        if groups != 1 or x.ndim != n + 2
        else text + (f" + {bias}[:{', None' * n}]" if bias else "")
    )


def _max_pool(n: int) -> Rule:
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


def _avg_pool(n: int) -> Rule:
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


def _adaptive_avg_pool(n: int) -> Rule:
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
    return affine(text, weight, bias, x.ndim - 2)


def _recurrent(cell: str) -> Rule:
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
        is_usual = has_biases and not training and len(weights) == 4 * layers * (1 + is_two_way)
        options = ", is_two_way=True" * is_two_way + ", batch_first=True" * batch_first
        return f"recurrent({cell}, {x}, {states}, {list(weights)}{options})" if is_usual else None

    return rule


def _grouped_mm(
    x: Node, weights: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> str | None:
    if bias or not offs or (x.ndim, weights.ndim) != (2, 3):
        return None
    return f"jax.lax.ragged_dot({x}, {weights}, jnp.diff({offs}, prepend=0))"


def _projected(x: Node, weight: Node, bias: Any = None) -> str:
    return affine(f"{x} @ {weight}.T", None, bias)


def _added_product(x: Node, batch1: Node, batch2: Node, beta: Any = 1, alpha: Any = 1) -> str:
    product = f"{batch1} @ {batch2}" + f" * {alpha}" * (alpha != 1)
    return product if beta == 0 else f"{beta} * " * (beta != 1) + f"{x} + {product}"


def _rms_norm(x: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> str:
    squares = f"({x} ** 2).mean({_last_axes(normalized_shape)}, keepdims=True)"
    return affine(
        f"{x} * jax.lax.rsqrt({squares} + {2.0**-23 if eps is None else eps})", weight, None
    )


def _instance_norm(
    x: Node, running_mean: Any, weight: Any, bias: Any, eps: float, **_: Any
) -> str | None:
    text = _standardized(x, tuple(range(2, x.ndim)), eps)
    return None if running_mean else affine(text, weight, bias, x.ndim - 2)


def _weight_norm(v: Node, g: Node, dim: int = 0) -> str:
    others = tuple(at for at in range(v.ndim) if at != dim % v.ndim)
    return f"{g} * {v} / norm({v}, axis={others}, keepdims=True)"


RULES: dict[str, Rule] = {
    "linear": _projected,
    "project": lambda x, kernel, bias=None: affine(f"{x} @ {kernel}", None, bias),
    **dict.fromkeys(("addmm", "baddbmm"), _added_product),
    "einsum": lambda equation, *operands: (
        f"jnp.einsum({equation}, {listed(sizes_in(operands))})"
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
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d"), _conv_transpose),
    **{f"max_pool{n}d": _max_pool(n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": _avg_pool(n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": _adaptive_avg_pool(n) for n in (1, 2, 3)},
    "interpolate": _interpolate,
    "layer_norm": lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: affine(
        _standardized(x, _last_axes(normalized_shape), eps), weight, bias
    ),
    "rms_norm": _rms_norm,
    "group_norm": lambda x, num_groups, weight=None, bias=None, eps=1e-5: affine(
        f"{_standardized(f'{x}.reshape(len({x}), {num_groups}, -1)', -1, eps)}.reshape({x}.shape)",
        weight,
        bias,
        x.ndim - 2,
    ),
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    "lstm_cell": lambda x, state, w_x, w_h, b_x=None, b_h=None: (
        f"lstm_cell({_projected(x, w_x, b_x)}, {_projected(state[0], w_h, b_h)}, {listed(state)})"
    ),
    "gru_cell": lambda x, state, w_x, w_h, b_x=None, b_h=None: (
        f"gru_cell({_projected(x, w_x, b_x)}, {_projected(state, w_h, b_h)}, {state})[0]"
    ),
    "lstm": _recurrent("lstm_cell"),
    "gru": _recurrent("gru_cell"),
    "weight_norm": _weight_norm,
}
