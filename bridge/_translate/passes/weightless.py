"""Dropout and attention are layers in Flax. Each call gets one, in the module that makes it."""

import itertools
from collections.abc import Container
from typing import Any

from torch import nn

from bridge._translate.graph import Graph, Node, Refusal, joined
from bridge._translate.names import is_number, named
from bridge._translate.passes.layers import Layer, member_of, name_numbers
from bridge._translate.settings import Settings

SHARED_AXES = {"dropout": 0, "dropout1d": 1, "dropout2d": 2}


def add_weightless_layers(graph: Graph, settings: Settings) -> None:
    members: dict[tuple[str, str], Node] = {}
    for node in (x for x in graph.nodes if x.op in ("attention", *SHARED_AXES)):
        scope, is_attention = node.scope.owner, node.op == "attention"
        layer, owner = (_attention if is_attention else _dropout)(node), settings.child(scope.path)
        if isinstance(owner.module, nn.modules.dropout._DropoutNd) and scope.parent:
            scope.kind, path = "hidden", scope.path
            parent, _, name = path.rpartition(".")
            name_numbers(layer, settings.child(parent), name)
        else:
            taken = {x.path for x in members.values()}
            path = _free_path(
                owner.module, scope.path, "attend" if is_attention else "dropout", taken
            )
        member = members.setdefault((scope.path, repr(layer)), member_of(path, layer, node))
        node.become(
            "call", member, *node.args[: None if is_attention else 1], template="{0}({rest})"
        )


def _dropout(node: Node) -> Layer:
    if not is_number(rate := node.argument(1, "p")):
        raise Refusal("a rate of dropout that changes", node)
    shared = tuple(range(node.ndim - SHARED_AXES[node.op], node.ndim))
    return Layer("nnx.Dropout", (rate,), {"broadcast_dims": shared} if shared else {})


def _attention(node: Node) -> Layer:
    (q, _, v, *mask), given = node.args, node.kwargs
    options: dict[str, Any] = {"is_causal": given["is_causal"]}
    options["window"] = named("sliding_window", given["window"])
    options |= {name: given[name] for name in ("scale", "cap") if given.get(name) is not None}
    if mask or "cap" in options or given["dropout"] or q.shape[-1] != v.shape[-1]:
        rate = given["dropout"]
        rate = named("attention_dropout", rate) if type(rate) is float and rate else rate
        return Layer("MaskedAttention", (), options | {"dropout": rate})
    return Layer("DotProductAttention", (), options)


def _free_path(owner: nn.Module, path: str, name: str, taken: Container[str]) -> str:
    names = (name + f"_{n}" * (n > 1) for n in itertools.count(1))
    own = {*owner._modules, *owner._parameters, *owner._buffers}
    return next(joined(path, x) for x in names if x not in own and joined(path, x) not in taken)
