"""Constants that the module made beforehand. The file makes them again, where that can be told."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bridge._files.tensors import on_host
from bridge._translate.graph import Graph, Node, ancestors
from bridge._translate.names import identifier, named
from bridge._translate.rules.text import dtype_name
from bridge._translate.settings import Settings
from bridge._translate.shapes.domain import Domain

ROTARY_DIM = re.compile(r"named\('rotary_dim', ([0-9]+)\)")


def fold_scalars(graph: Graph, domain: Domain) -> None:
    """A tensor that is one fixed number is written as that number."""

    def number(x: Any) -> Any:
        if not (type(x) is Node and x.is_tensor and x.shape == () and x.dtype == torch.float32):
            return x
        sources = ancestors([x], lambda one: one.op == "size")
        if any(one.is_data or one.op == "weight" or not one.is_static for one in sources):
            return x
        value = float(np.float32(domain.probes[0].real(x)))
        value = value if abs(value) > 1e38 else float(str(np.float32(value)))
        return named(x.path.rpartition(".")[2], value) if x.path and math.isfinite(value) else value

    for node in graph.nodes:
        if (
            node.op in ("add", "sub", "mul", "div", "where", "masked_fill")
            and node.ndim
            and node.dtype == torch.float32
        ):
            node.args = tuple(map(number, node.args))
    graph.prune()


def write_tables(graph: Graph, settings: Settings) -> dict[str, np.ndarray]:
    """Each use gets the table's formula. Returns those that have none, for a file beside it."""
    stored: dict[str, np.ndarray] = {}
    texts: dict[Node, str] = {}
    made: dict[Any, Node] = {}
    nodes = []
    for node in graph.nodes:
        for table in dict.fromkeys(x for x in node.operands if x.op == "table"):
            name = identifier(table.path.rpartition(".")[2] or "table")
            if table not in texts:
                texts[table] = formula(values := values_of(table)) or _stored(name, values, stored)
                texts[table] = ROTARY_DIM.sub(
                    lambda found: _width(int(found[1]), graph, settings), texts[table]
                )
            if (key := (table, node.scope.written, node.loop)) not in made:
                made[key] = Node(
                    "text", (), {}, table.value, node.scope, node.place, loop=node.loop
                )
                made[key].template, made[key].names = texts[table], {node.scope.written: [name]}
                made[key].shapes = table.shapes
                nodes.append(made[key])
            node.swap(table, made[key])
        nodes.append(node)
    graph.nodes = nodes
    return stored


def _width(width: int, graph: Graph, settings: Settings) -> str:
    """Where RoPE turns a whole head, its width is the head's."""
    paths = (
        path for path, part in graph.module.named_modules() if vars(part).get("head_dim") == width
    )
    own = (settings.child(path).attribute("head_dim", width) for path in paths)
    return repr(next(own, named("rotary_dim", width)))


def values_of(node: Node) -> np.ndarray:
    values = on_host(node.value)
    return values.astype(np.float32) if node.dtype.is_floating_point else values


def formula(values: np.ndarray, most_listed: int = 256) -> str | None:
    for text, made, tolerance in _guesses(values):
        if made.shape == values.shape and np.allclose(
            made, values, 1e-6 * bool(tolerance), tolerance
        ):
            return text
    if values.size > most_listed or values.dtype.kind == "c":
        return None
    listed = (
        np.vectorize(lambda x: float(str(np.float32(x))), [object])(values)
        if values.dtype.kind == "f"
        else values
    )
    return f"jnp.array({listed.tolist()})"


def _stored(name: str, values: np.ndarray, stored: dict[str, np.ndarray]) -> str:
    same = (
        key for key, x in stored.items() if x.dtype == values.dtype and np.array_equal(x, values)
    )
    key = next(same, None) or identifier(name, stored)
    stored[key] = values
    return f"table({key!r})"


def _guesses(values: np.ndarray) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each a text, its values, and how far rounding may move those."""
    shape, dtype = values.shape, dtype_name(values.dtype)
    typed = "" if dtype == "jnp.float32" else f", {dtype}"
    if not values.size or not shape:
        yield from [(f"jnp.zeros({shape}{typed})", values, 0)] * (not values.size)
        return
    size = shape[0] if len(shape) == 1 else shape
    yield f"jnp.zeros({size}{typed})", np.zeros(shape), 0
    yield f"jnp.ones({size}{typed})", np.ones(shape), 0
    if values.dtype.kind == "i" and values.size == shape[-1]:
        lifted = f"[{', '.join(['None'] * (len(shape) - 1))}]" * (len(shape) > 1)
        yield f"jnp.arange({values.size}){lifted}", np.arange(values.size).reshape(shape), 0
    if len(shape) > 1:
        yield f"jnp.tril(jnp.ones({shape}{typed}))", np.tril(np.ones(shape, bool)), 0
        yield f"jnp.triu(jnp.ones({shape}{typed}), 1)", np.triu(np.ones(shape, bool), 1), 0
    if values.dtype.kind == "f" and len(shape) == 1 and len(values) > 1:
        yield from ((*one, 1e-30) for one in _frequencies(float(values[1]), len(values)))
    if values.dtype.kind in "fc" and len(shape) == 2 and min(shape) > 1:
        yield from _waves(values)


def _frequencies(second: float, count: int) -> Iterator[tuple[str, np.ndarray]]:
    """RoPE's, from the second of them."""
    if 0 < second < 1 and -count * math.log10(second) < 30:
        base, width = float(f"{second**-count:.4g}"), named("rotary_dim", 2 * count)
        text = f"1.0 / {named('rope_base', base)} ** (jnp.arange(0, {width}, 2) / {width})"
        yield text, 1 / base ** (np.arange(count) / count)


def _waves(values: np.ndarray) -> Iterator[tuple[str, np.ndarray, float]]:
    rows, columns = values.shape
    first = np.clip(values[1, 1].real, -1, 1).astype(np.float64)
    kinds: dict[str, Any] = {"jnp.exp(1j * {})": (lambda x: np.exp(1j * x), np.arccos(first))}
    if values.dtype.kind == "f":
        kinds = {
            "jnp.cos({})": (np.cos, np.arccos(first)),
            "jnp.sin({})": (np.sin, np.arcsin(first)),
        }
    for template, (wave, second) in kinds.items():
        for copies in (1, 2):
            for text, frequencies in _frequencies(float(second), columns // copies):
                text = text if copies == 1 else f"jnp.tile({text}, 2)"
                angles = np.outer(np.arange(rows), np.tile(frequencies, copies))
                yield (
                    template.format(f"jnp.outer(jnp.arange({rows}), {text})"),
                    wave(angles),
                    3e-7 * rows,
                )
