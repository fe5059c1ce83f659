"""Runs the module under the tracer in both its modes, and leaves it as it was."""

import inspect
import sys
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bridge._translate.graph import Graph, Node, Refusal, leaves, mapped
from bridge._translate.names import plain
from bridge._translate.record.loan import Mode, lent
from bridge._translate.record.loops import roll_loops
from bridge._translate.record.tracer import Tracer
from bridge._translate.settings import config_of
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.user_code import failing_as

Call = dict[str, Any]
"""The module's arguments by name, with tensors for the arrays."""


def record(module: nn.Module, call: Call, mode: Mode, training: Container[nn.Module]) -> Graph:
    """The graph of train() mode if that only adds dropout, and otherwise that of eval() mode.

    `training` are the parts that take part in train() mode.
    """
    graph = _record(module, call, mode, training=())
    for node in graph.nodes:
        if node.op.startswith("dropout") or _attention_dropout(node):
            raise Refusal("dropout that stays on in eval() mode", node)
    try:
        trained = _record(module, call, mode, training)
    except Refusal as refusal:
        return replace(graph, untrainable=refusal.node.where)
    except InputError:
        return replace(graph, untrainable="a way that fails on these inputs")
    forms: dict[Any, int] = {}
    still, moving = _forms(graph, forms), _forms(trained, forms)
    if [still[x] for x in graph.outputs] == [moving[x] for x in trained.outputs]:
        return trained
    known = set(still.values())
    first = next((x for x in trained.nodes if moving[x] not in known), trained.outputs[0])
    return replace(graph, untrainable=first.where)


def called(module: nn.Module, call: Call) -> Any:
    """What the port returns: a model's logits alone, and otherwise all its outputs."""
    parameters = inspect.signature(module.forward).parameters
    by_place = [name for name in call if name.startswith("input ")]
    named_ones = {name: x for name, x in call.items() if name not in by_place}
    if hasattr(config_of(module), "use_cache") or "use_cache" in parameters:
        takes_it = "use_cache" in parameters or any(
            x.kind is x.VAR_KEYWORD for x in parameters.values()
        )
        named_ones = ({"use_cache": False} if takes_it else {}) | named_ones
    leading = [named_ones.pop(name) for name in parameters if by_place and name in named_ones]
    output = module(*leading, *(call[name] for name in by_place), **named_ones)
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return _tensors(output)


def _tensors(output: Any) -> Any:
    if isinstance(output, Mapping) or hasattr(output, "__dataclass_fields__"):
        parts = (output if isinstance(output, Mapping) else vars(output)).items()
        return {str(key): x for key, part in parts if (x := _tensors(part)) is not None} or None
    if isinstance(output, tuple | list):
        found = tuple(x for x in map(_tensors, output) if x is not None)
        return found[0] if len(found) == 1 else found or None
    return output if isinstance(output, Tensor) else None


def _record(module: nn.Module, call: Call, mode: Mode, training: Container[nn.Module]) -> Graph:
    call = {name: x.clone() if isinstance(x, Tensor) else x for name, x in call.items()}
    with lent(module, training, mode) as loan:
        tracer, buffers = Tracer(module, loan), dict(module.named_buffers())
        inputs = [tracer.input(name, x) for name, x in call.items() if isinstance(x, Tensor)]
        tracer.frames.bottom = sys._getframe()
        try:
            with failing_as("The PyTorch module could not be traced"), torch.enable_grad(), tracer:
                output = called(module, call)
                tracer.refuse_hidden_draws()
        finally:
            tracer.is_open = False
            if tracer.refusal:
                raise tracer.refusal
        tracer.frames.here()  # Reads the last names.
        require(output is not None, "The module returns no tensor.")
        graph = Graph(module, inputs, tracer.nodes, mapped(tracer.node_of, output))
        for name, now in module.named_buffers():
            if now is not buffers.get(name) and (node := tracer.node_of(now)).is_data:
                raise Refusal(f"a call that changes the module's own {name}", node)
    roll_loops(graph)
    graph.prune()
    return graph


def _attention_dropout(node: Node) -> float:
    return node.argument(4, "dropout_p", 0) if node.op == "scaled_dot_product_attention" else 0


def _forms(graph: Graph, forms: dict[Any, int]) -> dict[Node, int]:
    """Numbers the nodes, so that those that compute the same but for dropout have one number."""
    found: dict[Node, int] = {}
    for node in (*graph.inputs, *graph.held, *graph.nodes):
        args, kwargs = node.args, {k: x for k, x in node.kwargs.items() if k != "dropout_p"}
        if node.op == "scaled_dot_product_attention":
            args = args[:4] + args[5:]
        parts = (
            f"#{found[x]}" if type(x) is Node else repr(plain(x)) for x in leaves((args, kwargs))
        )
        if node.op.startswith("dropout") or node.op == "clone":
            found[node] = found[node.args[0]]
        else:
            found[node] = forms.setdefault((node.op, node.template, node.path, *parts), len(forms))
    return found
