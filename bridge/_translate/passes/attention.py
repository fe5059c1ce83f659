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
    (x, v), rate, masks = node.args, 0.0, []
    scale: Any = 1.0
    cap, is_capped = None, False
    if x.op == "dropout" and len(users[x]) == 1:
        x, rate = x.args[0], x.argument(1, "p")
    if x.op != "softmax" or len(users[x]) > 1 or x.argument(1, "dim") not in (-1, x.ndim - 1):
        return None
    while (
        type(x := x.args[x.op == "where"]) is Node
        and len(users[x]) == 1
        and x.op != "matmul"
        and x.args
        and not x.kwargs
    ):
        other = x.args[-1]
        other = other.value if is_op(other, "size", "number") and other.is_static else other
        if x.op == "tanh" and cap is None and scale != 1:
            cap, scale = scale, 1.0
        elif x.op in ("mul", "div") and is_number(other) and other > 0:
            if x.op == "div" and other == cap and not is_capped:
                is_capped = True
                continue
            factor = other if x.op == "mul" else 1 / other
            scale = factor if scale == 1 else scale * factor
        elif x.op == "add" and type(other) is Node and other.is_tensor and scale == 1 and not cap:
            masks.append(Mask(other))
        elif (
            x.op == "masked_fill"
            and is_number(other)
            and other <= HIDDEN
            and scale == 1
            and not cap
        ):
            masks.append(Mask(x.args[1], hides=True))
        elif (
            x.op == "where"
            and is_number(other)
            and other <= HIDDEN
            and scale == 1
            and not cap
            and x.args[0].dtype == torch.bool
        ):
            masks.append(Mask(x.args[0]))
        else:
            return None
    if not is_op(x, "matmul") or len(users[x]) > 1 or len(x.args) != 2 or bool(cap) != is_capped:
        return None
    q, turned = x.args
    if turned.op != "transpose" or swapped_axes(turned) != {2, 3}:
        return None
    return q, turned.args[0], v, masks, {"scale": scale, "dropout": rate, "cap": cap}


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
