"""Attention in any spelling becomes one small module, and its mask `is_causal` and a window."""

from typing import Any

import torch

from bridge._translate.graph import Graph, Node, is_op
from bridge._translate.names import is_number
from bridge._translate.passes.masks import HIDDEN, Band, Mask, band_of
from bridge._translate.passes.tidy import swapped_axes
from bridge._translate.shapes.domain import Domain


def find_attention(graph: Graph, domain: Domain) -> None:
    """Makes nodes `attention(q, k, v[, mask], is_causal=, window=, scale=, dropout=)`."""
    users, bands = graph.users(), dict[Any, Band | None]()

    def band(masks: list[Mask], q: Node, k: Node) -> Band | None:
        if tuple(masks) not in bands:
            bands[tuple(masks)] = band_of(
                masks, [(a[2], b[2]) for a, b in zip(q.shapes, k.shapes, strict=True)], domain
            )
        return bands[tuple(masks)]

    def change(node: Node) -> None:
        found = _fused(node) or (_spelt_out(node, users) if node.op == "matmul" else None)
        if not found or {x.ndim for x in found[:3]} != {4}:
            return
        q, k, v, masks, options = found
        if any(
            len({shape[0] for shape in shapes}) > 1
            for shapes in zip(q.shapes, k.shapes, v.shapes, strict=True)
        ):
            return
        seen = band(masks, q, k) if masks else Band()
        if seen is None and node.op == "matmul":
            return
        pair = [*map(_unrepeated, (k, v))]
        k, v = pair if pair[0].shape[1] == pair[1].shape[1] else (k, v)
        node.become("attention", q, k, v, *(_unexpanded(x.node) for x in masks if seen is None))
        seen = seen or Band()
        node.kwargs = options | {"is_causal": seen.is_causal or bool(options.get("is_causal"))}
        node.kwargs["window"] = seen.window
        usual = (shape[-1] ** -0.5 for shape in q.shapes)
        if is_number(scale := options["scale"]) and all(abs(scale / x - 1) < 1e-7 for x in usual):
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
    """From `dropout(softmax(masked(capped(scale * q @ k.T)))) @ v`, taken apart from outside."""
    if len(node.args) != 2:
        return None
    (x, v), rate, masks, cap = node.args, 0.0, [], None

    def is_step(*ops: str) -> bool:
        return is_op(x, *ops) and len(users[x]) == 1

    if is_step("dropout"):
        x, rate = x.args[0], x.argument(1, "p")
    if not is_step("softmax") or x.argument(1, "dim") not in (-1, x.ndim - 1):
        return None
    x = x.args[0]
    while is_step("add", "masked_fill", "where") and (mask := _mask_of(x)):
        masks.append(mask)
        x = x.args[x.op == "where"]
    if is_step("mul") and is_op(x.args[0], "tanh") and is_op(inner := x.args[0].args[0], "div"):
        if not (cap := _factor(x)) or cap != inner.args[1] or inner.kwargs:
            return None
        x = inner.args[0]
    scale: Any = 1.0
    while is_step("mul", "div") and (factor := _factor(x)):
        x, scale = x.args[0], factor if scale == 1 else scale * factor
    if not (is_step("matmul") and len(x.args) == 2 and is_op(turned := x.args[1], "transpose")):
        return None
    options = {"scale": scale, "dropout": rate, "cap": cap}
    return (
        (x.args[0], turned.args[0], v, masks, options) if swapped_axes(turned) == {2, 3} else None
    )


def _mask_of(node: Node) -> Mask | None:
    last: Any = None if node.kwargs else node.args[-1]
    if node.op == "add":
        return Mask(last) if type(last) is Node and last.is_tensor else None
    if not (is_number(last) and last <= HIDDEN):
        return None
    if node.op == "masked_fill":
        return Mask(node.args[1], hides=True)
    return Mask(node.args[0]) if node.args[0].dtype == torch.bool else None


def _factor(node: Node) -> Any:
    """What a product or a quotient multiplies by, if that is one positive number."""
    other: Any = None if node.kwargs else node.args[-1]
    if type(other) is Node and not other.is_tensor and other.is_static:
        other = other.value
    if not (is_number(other) and other > 0):
        return None
    return other if node.op == "mul" else 1 / other


def _unexpanded(mask: Node) -> Node:
    return mask.args[0] if mask.op == "expand" else mask


def _unrepeated(x: Node) -> Node:
    """Keys or values from before each head was repeated for its group of queries."""
    if x.op == "repeat_interleave" and x.argument(2, "dim") in (1, -3):
        return x.args[0]
    if not (x.op == "reshape" and is_op(wide := x.args[0], "expand") and wide.ndim == 5):
        return x
    if not (is_op(thin := wide.args[0], "getitem", "unsqueeze") and len(thin.operands) == 1):
        return x
    heads = thin.args[0]
    is_widened = thin.shapes == tuple((*shape[:2], 1, *shape[2:]) for shape in heads.shapes)
    is_merged = x.shape == (heads.shape[0], heads.shape[1] * wide.shape[2], *heads.shape[2:])
    return heads if is_widened and is_merged else x
