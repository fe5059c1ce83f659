"""Puts Flax's own layers in the place of the modules that do just what one of them does."""

import collections
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bridge._translate.graph import Graph, Node, Scope, is_op
from bridge._translate.record.loan import is_norm
from bridge._translate.rules.text import each, from_the_start
from bridge._translate.settings import Settings


@dataclass
class Layer:
    kind: str
    sizes: tuple[Any, ...]
    options: dict[str, Any]
    weights: dict[str, Any] = field(default_factory=dict)
    """By Flax's names."""
    axes: tuple[int, ...] = ()
    """The kernel's, in the order in which PyTorch stores them."""
    call: str = "{0}({1})"


def _linear(x: Node, weight: Node, bias: Any = None) -> Layer:
    options = {} if bias else {"use_bias": False}
    return Layer(
        "nnx.Linear", weight.shape[::-1], options, {"kernel": weight, "bias": bias}, (1, 0)
    )


def _project(x: Node, kernel: Node, bias: Any = None) -> Layer:
    options = {} if bias else {"use_bias": False}
    return Layer("nnx.Linear", kernel.shape, options, {"kernel": kernel, "bias": bias})


def _embedding(ids: Node, weight: Node, padding_idx: Any = None, **others: Any) -> Layer | None:
    if others.get("max_norm") is not None or others.get("scale_grad_by_freq"):
        return None
    if padding_idx is None:
        return Layer("nnx.Embed", weight.shape, {}, {"embedding": weight})
    options = {"padding_idx": from_the_start(padding_idx, weight.shape[0])}
    return Layer("PaddedEmbed", weight.shape, options, {"embedding": weight})


def _layer_norm(
    x: Node, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    options = {"epsilon": eps} | ({} if bias else {"use_bias": False})
    options["use_fast_variance"] = False  # That form loses digits where the mean is large.
    weights = {"scale": weight, "bias": bias}
    return weight and weight.ndim == 1 and Layer("nnx.LayerNorm", weight.shape, options, weights)


def _rms_norm(x: Node, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    options = {"epsilon": 2.0**-23 if eps is None else eps}
    return (
        weight
        and weight.ndim == 1
        and Layer("nnx.RMSNorm", weight.shape, options, {"scale": weight})
    )


def _conv(
    x: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    outputs, inputs, *kernel = weight.shape
    n = len(kernel)
    edges = padding.upper() if isinstance(padding, str) else tuple((p, p) for p in each(padding, n))
    options: dict[str, Any] = {
        "kernel_size": tuple(kernel),
        "strides": each(stride, n),
        "padding": edges,
    }
    options |= {"kernel_dilation": each(dilation, n)} if max(each(dilation, n)) > 1 else {}
    options |= {"feature_group_count": groups} if groups > 1 else {}
    options |= {} if bias else {"use_bias": False}
    weights, axes = {"kernel": weight, "bias": bias}, (n + 1, n, *range(n))
    call = "jnp.moveaxis({0}(jnp.moveaxis({1}, 1, -1)), -1, 1)"
    return x.ndim == n + 2 and Layer(
        "nnx.Conv", (inputs * groups, outputs), options, weights, axes, call
    )


def _batch_norm(
    x: Node,
    mean: Any,
    var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    options = {"momentum": round(1 - momentum, 12), "epsilon": eps, "affine": bool(weight)}
    weights = {"mean": mean, "var": var, "scale": weight, "bias": bias}
    return mean and bool(weight) == bool(bias) and Layer("BatchNorm", mean.shape, options, weights)


LAYERS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "project": _project,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _conv),
}


def use_layers(graph: Graph, settings: Settings, training: Container[nn.Module]) -> None:
    """Makes a `member` for each, whose value is the `Layer`."""
    calls = collections.defaultdict[Scope, list[Node]](list)
    for node in graph.nodes:
        for scope in node.scope.chain()[1:]:
            calls[scope] += [node] * (scope.kind == "module")
    by_path = collections.defaultdict[str, list[list[Node]]](list)
    for scope, nodes in calls.items():
        by_path[scope.path] += [nodes] * bool(nodes)
    held = collections.defaultdict[str, set[Node]](set)
    for weight in graph.held:
        parts = weight.path.split(".")
        for end in range(1, len(parts)):
            held[".".join(parts[:end])].add(weight)
    members: dict[str, Node] = {}
    for scope, nodes in calls.items():
        if len(nodes) == 1 and nodes[0].scope.owner is scope and (layer := _as_layer(nodes[0])):
            own = {x for x in layer.weights.values() if x}
            path = next(iter(own)).path.rpartition(".")[0]
            if (
                own == held[path]
                and all(len(one) == 1 for one in by_path[path])
                and _may_train(graph, layer, path, training)
            ):
                member = members.setdefault(path, member_of(path, layer, nodes[0]))
                if (member.value.kind, member.value.options) == (layer.kind, layer.options):
                    nodes[0].become("call", member, nodes[0].args[0], template=layer.call)
                    scope.kind = "hidden"
    _read_through(graph, members)
    for node in [x for x in graph.nodes if x.op == "batch_norm"]:
        if (
            is_norm(norm := graph.module.get_submodule(node.scope.path))
            and norm in training
            and node.args[1]
        ):
            graph.untrainable = graph.untrainable or node.where
    for path, member in members.items():
        parent, _, name = path.rpartition(".")
        name_numbers(member.value, settings.child(parent), name)


def _as_layer(node: Node) -> Layer | None:
    if node.op not in LAYERS or not node.args:
        return None
    layer = LAYERS[node.op](*node.args, **node.kwargs) or None
    given = {x for x in node.operands[1:] if not is_op(x, "size")}
    return layer if layer and given and all(x.op == "weight" for x in given) else None


def _may_train(graph: Graph, layer: Layer, path: str, training: Container[nn.Module]) -> bool:
    if layer.kind == "BatchNorm":
        norm, gains = (
            graph.module.get_submodule(path),
            (layer.weights[x] for x in ("scale", "bias")),
        )
        is_usual = norm in training and getattr(norm, "momentum", None) is not None
        return is_usual and all(is_trained(x, graph) for x in gains if x)
    return all(is_trained(x, graph) for x in layer.weights.values() if x)


def is_trained(weight: Node, graph: Graph) -> bool:
    """A module that is frozen whole was only made ready for inference."""
    if not isinstance(weight.value, nn.Parameter):
        return False
    return weight.value.requires_grad or not any(x.requires_grad for x in graph.module.parameters())


def member_of(path: str, layer: Layer, user: Node) -> Node:
    return Node("member", (), {}, layer, user.scope, user.place, path=path)


def _read_through(graph: Graph, members: dict[str, Node]) -> None:
    """Any other use of a layer's weight, such as a tied head's."""
    homes = {
        x: (one, name) for one in members.values() for name, x in one.value.weights.items() if x
    }
    nodes = []
    for node in graph.nodes:
        weight = node.args[1] if node.op == "linear" and len(node.args) > 1 else None
        if weight in homes and homes[weight][1] == "embedding":
            bias = [x for x in [node.argument(2, "bias")] if x]
            template = "{0}.attend({1})" + " + {2}" * len(bias)
            node.become("call", homes[weight][0], node.args[0], *bias, template=template)
        for weight in dict.fromkeys(x for x in node.operands if x in homes):
            member, name = homes[weight]
            axes = member.value.axes if name == "kernel" else ()
            turn = "" if not axes else ".T" if len(axes) == 2 else f".transpose{axes}"
            read = Node("text", (member,), {}, weight.value, node.scope, node.place, loop=node.loop)
            read.template, read.shapes = f"{{0}}.{name}[...]{turn}", weight.shapes
            node.swap(weight, read)
            nodes.append(read)
        nodes.append(node)
    graph.nodes = nodes


def name_numbers(layer: Layer, settings: Settings, name: str) -> None:
    layer.sizes = tuple(settings.of(name, *layer.sizes))
    for key in layer.options.keys() & {"epsilon", "feature_group_count"}:
        [layer.options[key]] = settings.of(name, layer.options[key])
