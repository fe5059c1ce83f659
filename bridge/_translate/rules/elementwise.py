"""Arithmetic, activations and casts."""

from typing import Any

import torch

from bridge._translate.graph import Node
from bridge._translate.rules.text import Rule, affine, binary, dtype_name, listed, unary


def _scaled(sign: str) -> Rule:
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
    return f"jnp.where({listed(given)})" if len(given) == 3 else None


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> str | None:
    text = f"jax.nn.softplus({x})" if beta == 1 else f"jax.nn.softplus({beta} * {x}) / {beta}"
    return text if threshold >= 16 else None  # From there on it rounds to x anyway.


JNP = "abs ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan isneginf isposinf log log10"
JNP += " log1p log2 logical_not reciprocal sign sin sinh sqrt square tan tanh trunc conj real imag"
OF_TWO = "maximum minimum logical_and logical_or logical_xor logaddexp fmod atan2 outer dot"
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

RULES: dict[str, Rule] = {
    **{name: unary(f"jnp.{name}({{}})") for name in JNP.split()},
    **{
        name: unary(f"jnp.arc{name[1:]}({{}})")
        for name in ("asin", "acos", "atan", "atanh", "asinh")
    },
    **{
        name: unary(f"jax.nn.{name}({{}})")
        for name in ("relu", "relu6", "silu", "sigmoid", "mish", "selu", "log_sigmoid")
    },
    **{name: unary(f"jax.lax.{name}({{}})") for name in ("rsqrt", "erf", "erfc")},
    **{name: binary(f"({{}}) {sign} ({{}})") for name, sign in SIGNS.items()},
    **{name: binary(f"jnp.{name}({{}}, {{}})") for name in OF_TWO.split()},
    "add": _scaled("+"),
    "sub": _scaled("-"),
    "div": _div,
    "pow": lambda x, exponent: f"({x}) ** ({exponent})",
    "rsub": binary("({1}) - {0}"),
    "rdiv": binary("({1}) / {0}"),
    "rpow": binary("({1}) ** {0}"),
    "neg": unary("-{}"),
    "invert": unary("~{}"),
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
        f"jnp.where({mask}, {value}, {x})" + ".astype(bool)" * (x.dtype == torch.bool)
    ),
    "gelu": lambda x, approximate="none": f"jax.nn.gelu({x}, approximate={approximate == 'tanh'})",
    "leaky_relu": lambda x, negative_slope=0.01: f"jax.nn.leaky_relu({x}, {negative_slope})",
    "prelu": lambda x, weight: (
        f"jnp.where({x} > 0, {x}, {affine(repr(x), weight, None, max(x.ndim - 2, 0))})"
    ),
    "elu": lambda x, alpha=1.0: f"jax.nn.elu({x}, {alpha})",
    "glu": lambda x, dim=-1: f"jax.nn.glu({x}, {dim})",
    "hardswish": unary("jax.nn.hard_swish({})"),
    "hardsigmoid": unary("jax.nn.hard_sigmoid({})"),
    "softplus": _softplus,
    "to": lambda x, *, result: f"{x}.astype({dtype_name(result.dtype)})",
    "clone": unary("{}"),
    "detach": unary("jax.lax.stop_gradient({})"),
    "copy": lambda x, src: f"jnp.broadcast_to({src}, {x}.shape).astype({x}.dtype)",
    "fill": lambda x, value: f"jnp.full_like({x}, {value})",
    "zero": unary("jnp.zeros_like({})"),
    "polar": lambda abs, angle: f"{abs} * jnp.exp(1j * {angle})",
    "complex": binary("jax.lax.complex({}, {})"),
    "view_as_complex": unary("jax.lax.complex({0}[..., 0], {0}[..., 1])"),
    "view_as_real": unary("jnp.stack([{0}.real, {0}.imag], axis=-1)"),
}
