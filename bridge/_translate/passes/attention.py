"""Attention in any spelling becomes one small module, and its mask `is_causal` and a window."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge._translate.graph import HELD, Graph, Node, ancestors, is_op
from bridge._translate.names import is_number
from bridge._translate.passes.tidy import swapped_axes
from bridge._translate.shapes.domain import Domain, integers
from bridge._translate.shapes.replay import Replay

HIDDEN = -1e4
"""A score this low has a weight of exactly 0."""


class Mask(NamedTuple):
    node: Node
    hides: bool = False
    """True marks what is hidden, and not what is seen."""


class Band(NamedTuple):
    is_causal: bool = False
    window: int | None = None


def find_attention(graph: Graph, domain: Domain) -> None:
    """Makes nodes `attention(q, k, v[, mask], is_causal=, window=, scale=, dropout=)`."""
    users, bands = graph.users(), dict[Any, Band | None]()

    def band(masks: list[Mask], q: Node, k: Node) -> Band | None:
        if tuple(masks) not in bands:
            bands[tuple(masks)] = _band(masks, q, k, domain)
        return bands[tuple(masks)]

    def change(node: Node) -> None:
        found = _fused(node) or (_spelt_out(node, users) if node.op == "matmul" else None)
        if not found or {x.ndim for x in found[:3]} != {4}:
            return
        q, k, v, masks, options = found
        if any(len({shape[0] for shape in shapes}) > 1 for shapes in zip(q.shapes, k.shapes, v.shapes, strict=True)):
            return
        seen = band(masks, q, k) if masks else Band()
        if seen is None and node.op == "matmul":
            return
        pair = [*map(_unrepeated, (k, v))]
        k, v = pair if pair[0].shape[1] == pair[1].shape[1] else (k, v)
        node.become("attention", q, k, v, *(mask.node for mask in masks if seen is None))
        seen = seen or Band()
        node.kwargs = options | {"is_causal": seen.is_causal or bool(options.get("is_causal"))}
        node.kwargs["window"] = seen.window
        if is_number(scale := options["scale"]) and abs(scale * q.shape[-1] ** 0.5 - 1) < 1e-7:
            node.kwargs["scale"] = None

    graph.rewrite(change)


def _fused(node: Node) -> Any:
    if node.op != "scaled_dot_product_attention":
        return None
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
    q, k, v, mask, dropout, is_causal, scale = (node.argument(*one) for one in enumerate(names))
    if type(scale) is Node and scale.is_static:
        scale = scale.value
    options = {"is_causal": is_causal, "scale": scale, "dropout": dropout or 0.0}
    return None if type(scale) is Node else (q, k, v, [Mask(mask)] if mask else [], options)


def _spelt_out(node: Node, users: dict[Node, list[Node | None]]) -> Any:
    """From `softmax(scale * q @ k.T + mask) @ v`."""
    if len(node.args) != 2:
        return None
    (x, v), rate, scale, masks = node.args, 0.0, 1.0, []
    if x.op == "dropout" and len(users[x]) == 1:
        x, rate = x.args[0], x.argument(1, "p")
    if x.op != "softmax" or len(users[x]) > 1 or x.argument(1, "dim") not in (-1, x.ndim - 1):
        return None
    while len(users[x := x.args[0]]) == 1 and x.op != "matmul" and not x.kwargs:
        other = x.args[-1]
        other = other.value if is_op(other, "size", "number") and other.is_static else other
        if x.op in ("mul", "div") and is_number(other) and other > 0:
            factor = other if x.op == "mul" else 1 / other
            scale = factor if scale == 1 else scale * factor
        elif x.op == "add" and type(other) is Node and other.is_tensor and scale == 1:
            masks.append(Mask(other))
        elif x.op == "masked_fill" and is_number(other) and other <= HIDDEN and scale == 1:
            masks.append(Mask(x.args[1], hides=True))
        else:
            return None
    if x.op != "matmul" or len(users[x]) > 1 or len(x.args) != 2:
        return None
    q, turned = x.args
    if turned.op != "transpose" or swapped_axes(turned) != {2, 3}:
        return None
    return q, turned.args[0], v, masks, {"scale": scale, "dropout": rate}


def _unrepeated(x: Node) -> Node:
    """Keys or values from before each head was repeated for its group of queries."""
    if x.op == "repeat_interleave" and x.argument(2, "dim") in (1, -3):
        return x.args[0]
    if x.op == "reshape" and is_op(wide := x.args[0], "expand") and wide.ndim == 5:
        if is_op(thin := wide.args[0], "getitem", "unsqueeze") and (heads := thin.args[0]).ndim == 4:
            b, h, t, d = heads.shape
            is_view = not any(type(one) is Node for one in thin.operands[1:])
            if is_view and thin.shape == (b, h, 1, t, d) and x.shape == (b, h * wide.shape[2], t, d):
                return heads
    return x


def _band(masks: list[Mask], q: Node, k: Node, domain: Domain) -> Band | None:
    """What the masks come to at every length, up to past each number that they are made with."""
    if any(mask.node.is_data for mask in masks):
        return None
    sources = ancestors((mask.node for mask in masks), lambda x: x.is_data or x.op == "size")
    marks = integers(x for x in sources if not x.is_data and x.op != "size")
    marks |= {size for x in sources if x.op in HELD for size in x.shape}
    marks |= {x.value for x in sources if x.op == "size" and x.is_static}
    lengths = [(a[2], b[2]) for a, b in zip(q.shapes, k.shapes, strict=True)]
    enough = min((t for t, _ in lengths if t > max(marks, default=0) + 1), default=max(lengths)[0])
    chosen = [
        (shape, probe)
        for shape, probe in zip(lengths, domain.probes, strict=True)
        if shape[0] <= max(enough, 2 * q.shape[2]) and (shape[1] <= max(enough, 2 * k.shape[2]))
    ]
    band = None
    with contextlib.suppress(LookupError):
        for shape, probe in sorted(chosen, key=lambda one: one[0], reverse=True):
            seen = _seen(masks, probe, shape)
            band = band or _guess(seen)
            if seen is None or not (seen == _drawn(band, shape)).all():
                return None
            if band.is_causal and shape[0] != shape[1]:
                return None
        return band
    return None


def _seen(masks: list[Mask], probe: Replay, shape: tuple[int, int]) -> Tensor | None:
    """None if a mask also shifts scores."""
    seen = torch.ones(shape, dtype=torch.bool)
    for mask in masks:
        values = probe.real(mask.node)
        if values.is_floating_point():
            if not ((values == 0) | (values <= HIDDEN)).all():
                return None
            values = values == 0
        seen = seen & (values != mask.hides)
    return seen


def _guess(seen: Tensor | None) -> Band:
    if seen is None or seen.all():
        return Band()
    width = int(seen.reshape(-1, seen.shape[-1])[-1].sum())
    return Band(True, width if width < seen.shape[-1] else None)


def _drawn(band: Band, shape: tuple[int, int]) -> Tensor:
    seen = torch.ones(shape, dtype=torch.bool)
    seen = seen.tril() if band.is_causal else seen
    return seen.triu(1 - band.window) if band.window else seen
