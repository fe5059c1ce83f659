"""Making tensors, and moving their elements."""

from typing import Any

from bridge._translate.graph import Node
from bridge._translate.rules.text import (
    Rule,
    Text,
    dtype_name,
    is_tensor,
    listed,
    sizes_in,
    typed,
    unary,
)


def _expand(x: Node, *sizes: Any, size: Any = None) -> str:
    given = sizes_in(sizes, size)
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


def _unflatten(x: Node, dim: int, sizes: Any) -> str:
    axis = dim % x.ndim
    before, after = [f"*{x}.shape[:{axis}]"], [f"*{x}.shape[{axis + 1}:]"]
    parts = before * (axis > 0) + [listed(sizes)] + after * (axis < x.ndim - 1)
    return f"{x}.reshape({', '.join(parts)})"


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
    return f"jnp.split({x}, list(range({sizes}, {x}.shape[{dim}], {sizes})), axis={dim})"


def _chunk(x: Node, chunks: int, dim: int = 0) -> str:
    if all(shape[dim] % chunks == 0 for shape in x.shapes):
        return f"jnp.split({x}, {chunks}, axis={dim})"
    size = f"math.ceil({x}.shape[{dim}] / {chunks})"
    return f"jnp.split({x}, list(range({size}, {x}.shape[{dim}], {size})), axis={dim})"


def _pad(x: Node, pad: Any, mode: str = "constant", value: Any = None) -> str:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]
    if mode != "constant":
        ours = {"replicate": "edge", "circular": "wrap"}.get(mode, "reflect")
        return f"jnp.pad({x}, {tuple(pairs)}, mode={ours!r})"
    if all(min(n.shapes if type(n) is Node else [n]) >= 0 for n in pad):
        return f"jnp.pad({x}, {tuple(pairs)}{f', constant_values={value}' if value else ''})"
    edges = tuple((*pair, 0) for pair in pairs)
    return f"jax.lax.pad({x}, jnp.array({value or 0}, {dtype_name(x.dtype)}), {edges})"


def _filled(name: str) -> Rule:
    return lambda *sizes, size=None, result: f"jnp.{name}({sizes_in(sizes, size)}{typed(result)})"


def _arange(
    *bounds: Any, result: Node, start: Any = None, end: Any = None, step: Any = None
) -> str | None:
    given = [x for x in (start, *bounds, end) if x is not None]
    given = [0] * (step is not None and len(given) == 1) + given + [step] * (step is not None)
    given = given[1:] if len(given) == 2 and type(given[0]) is int and given[0] == 0 else given
    is_float = any(isinstance(x.value if type(x) is Node else x, float) for x in given)
    usual = "jnp.float32" if is_float else "jnp.int32"
    return (
        None if any(map(is_tensor, given)) else f"jnp.arange({listed(given)}{typed(result, usual)})"
    )


FACTORIES: dict[str, Rule] = {
    "arange": _arange,
    "zeros": _filled("zeros"),
    "ones": _filled("ones"),
    "full": lambda size, fill_value, *, result: (
        f"jnp.full({tuple(size)}, {fill_value}, {dtype_name(result.dtype)})"
    ),
    "zeros_like": lambda x, *, result: f"jnp.zeros_like({x}{typed(result, dtype_name(x.dtype))})",
    "ones_like": lambda x, *, result: f"jnp.ones_like({x}{typed(result, dtype_name(x.dtype))})",
    "full_like": lambda x, fill_value, *, result: (
        f"jnp.full_like({x}, {fill_value}{typed(result, dtype_name(x.dtype))})"
    ),
    "tensor": lambda data, *, result: f"jnp.array({data}, {dtype_name(result.dtype)})",
    "eye": lambda n, m=None, *, result: f"jnp.eye({n}{f', {m}' if m else ''}{typed(result)})",
    "linspace": lambda start, end, steps, *, result: (
        f"jnp.linspace({start}, {end}, {steps}{typed(result)})"
    ),
}
"""For these, `dtype=` is the result's. For any other, the input is cast to it first."""

RULES: dict[str, Rule] = {
    **FACTORIES,
    "reshape": lambda x, *sizes, shape=None, size=None: (
        f"{x}.reshape({listed(sizes_in(sizes, shape or size))})"
    ),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "unsqueeze": lambda x, dim: (
        f"{x}[..., None]" if dim == -1 else f"{x}[{':, ' * (dim % (x.ndim + 1))}None]"
    ),
    "squeeze": lambda x, dim: f"{x}.squeeze({dim})",
    "transpose": lambda x, dim0, dim1: f"{x}.swapaxes({dim0}, {dim1})",
    "permute": lambda x, *axes, dims=None: f"{x}.transpose({listed(sizes_in(axes, dims))})",
    "movedim": lambda x, source, destination: f"jnp.moveaxis({x}, {source}, {destination})",
    "T": unary("{}.T"),
    "expand": _expand,
    "repeat": lambda x, *sizes: f"jnp.tile({x}, {sizes_in(sizes)})",
    "tile": lambda x, *sizes, dims=None: f"jnp.tile({x}, {sizes_in(sizes, dims)})",
    "repeat_interleave": lambda x, repeats, dim=None, output_size=None: (
        None if is_tensor(repeats) else f"jnp.repeat({x}, {repeats}, axis={dim})"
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
        f"jnp.meshgrid({listed(sizes_in(axes))}, indexing={indexing or Text('ij')})"
    ),
    "broadcast_tensors": lambda *tensors: f"jnp.broadcast_arrays({listed(tensors)})",
    "atleast_2d": unary("jnp.atleast_2d({})"),
    "pad": _pad,
    "flip": lambda x, *axes, dims=None: f"jnp.flip({x}, {sizes_in(axes, dims)})",
    "roll": lambda x, shifts, dims=None: f"jnp.roll({x}, {shifts}, {dims})",
    "tril": lambda x, diagonal=0: f"jnp.tril({x}{f', {diagonal}' if diagonal else ''})",
    "triu": lambda x, diagonal=0: f"jnp.triu({x}{f', {diagonal}' if diagonal else ''})",
    "diag": lambda x, diagonal=0: f"jnp.diag({x}, {diagonal})",
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: f"jnp.diagonal({x}, {offset}, {dim1}, {dim2})",
    "unfold": lambda x, dimension, size, step: (
        f"unfold({x}, {dimension % x.ndim}, {size}, {step})" if isinstance(dimension, int) else None
    ),
}
