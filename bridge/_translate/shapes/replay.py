"""Runs the graph for inputs of any shape, on tensors that have no contents."""

from typing import Any

import torch
from torch import Tensor

from bridge._translate.graph import HELD, Graph, Node, ancestors, is_op, leaves, mapped, swapped
from bridge._translate.names import plain
from minillm_jax._base.types import Shape

Shapes = tuple[Shape, ...]
"""One for each input."""
MOST_ELEMENTS, MOST_TURNS = 2**27, 4096
LOOP = ("index", "carry", "end")


class Known:
    """A tensor's shape and dtype. As a leaf, it is not taken apart as a tuple would be."""

    def __init__(self, shape: Any, dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"


def extent(shapes: Shapes) -> int:
    return max(max(shape, default=1) for shape in shapes)


def can_scan(index: Node, graph: Graph) -> bool:
    """Whether the loop's counter only picks from tensors, and its turns have no side effects."""
    body = [node for node in graph.nodes if node.loop is index]

    def only_picks(node: Node) -> bool:
        picks = node.args[1] if is_op(node, "getitem", "setitem") else ()
        direct = [x for x in (picks if isinstance(picks, tuple) else [picks]) if x is index]
        return node.op in LOOP or len(direct) == node.operands.count(index)

    end = next(node for node in graph.nodes if node.op == "end" and node.args[0] is index)
    pairs = zip(end.args[1], end.args[2], strict=True)
    return (
        all(map(only_picks, graph.nodes))
        and all(
            type(x := carry.args[0]) is Node and x.is_tensor and x.shape == last.shape
            for carry, last in pairs
        )
        and not any(map(_has_state, body))
    )


def _has_state(node: Node) -> bool:
    """Also a loop within the loop. It is asked both before and after layers are made."""
    if node.op == "call":
        return node.args[0].value.kind in ("nnx.Dropout", "BatchNorm", "MaskedAttention")
    return node.op in ("dropout", "batch_norm", "index", "scaled_dot_product_attention")


class Replay:
    def __init__(self, graph: Graph, shapes: Shapes, cache: dict[str, Any]) -> None:
        self.shapes, self._graph, self._cache = shapes, graph, cache
        pairs = zip(graph.inputs, shapes, strict=True)
        self.values: dict[Node, Any] = {x: Known(shape, x.dtype) for x, shape in pairs}
        self.values |= {x: Known(x.shape, x.dtype) for x in graph.held}
        self.broken: list[Node] = []
        """The guards that do not hold here."""
        self.failed: Node | None = None
        """Where PyTorch would raise an error, or an assumption does not hold."""
        self._run(graph.nodes)

    def size_of(self, node: Node) -> Any:
        value = self.values.get(node)
        return (
            value.shape
            if type(value) is Known
            else repr(value)
            if isinstance(value, tuple | list)
            else value
        )

    def real(self, node: Node) -> Any:
        """The values of one that depends on shapes alone. Raises LookupError if out of reach."""
        needed = ancestors([node], lambda x: x.is_data or not isinstance(x.value, Tensor | tuple))
        made: dict[Node, Any] = {}
        for x in sorted(needed, key=lambda one: one.number):
            value = self.values[x]
            if x.op in LOOP or (
                type(value) is Known
                and not x.is_data
                and torch.Size(value.shape).numel() > MOST_ELEMENTS
            ):
                raise LookupError
            if x.is_data and x.is_tensor:  # Only its shape is asked for.
                made[x] = torch.zeros((), dtype=x.dtype).expand(value.shape)
            elif x.op in HELD:
                made[x] = x.value.detach().cpu()
            elif isinstance(x.value, Tensor | tuple):
                args, kwargs = _given(x, made)
                made[x] = x.func(*args, **kwargs)
            else:
                made[x] = value
        return made[node]

    def _run(self, nodes: list[Node]) -> None:
        at = 0
        while at < len(nodes) and not self.failed:
            node = nodes[at]
            try:
                if node.op == "index":
                    end = next(x for x in nodes[at:] if x.op == "end" and x.args[0] is node)
                    self._loop(end, nodes[at + 1 : (at := nodes.index(end))])
                else:
                    self._step(node)
            except Exception:  # PyTorch's operations raise all kinds.
                self.failed = node
            at += 1

    def _loop(self, end: Node, body: list[Node]) -> None:
        index, carries, lasts, collected = end.args
        turns, lists = range(*_given(index, self.values)[0]), [list[Any]() for _ in collected]
        is_scan = can_scan(index, self._graph)
        if not turns or (len(turns) > MOST_TURNS and not is_scan):
            raise LookupError
        current = [swapped(carry.args[0], self.values) for carry in carries]
        for self.values[index] in turns[-1:] if is_scan else turns:
            self.values |= dict(zip(carries, current, strict=True))
            self._run([node for node in body if node not in carries])
            current = [self.values[x] for x in lasts]
            for values, node in zip(lists, collected, strict=True):
                values += [self.values[node]] * (len(turns) if is_scan else 1)
        self.values[end] = (*current, *lists)

    def _step(self, node: Node) -> None:
        args, kwargs = _given(node, self.values)
        if node.op == "assume":
            given = mapped(lambda x: self.real(x) if type(x) is Node else plain(x), node.args)
            if repr(node.func(*given)) != repr(node.value):
                self.failed = node
        elif node.op == "size":
            self.values[node] = args[0].shape[args[1]]
        elif node.op == "guard":
            self.broken += [] if node.func(*args) else [node]
        elif node.op == "item" or not isinstance(node.value, Tensor | tuple | list):
            self.values[node] = node.func(*args)
        else:
            key = f"{node.op}{args}{kwargs}{getattr(node.value, 'dtype', '')}"
            if key not in self._cache:
                self._cache[key] = _outcome(node, args, kwargs)
            self.values[node] = self._cache[key]
            self._look_up(node)

    def _look_up(self, node: Node) -> None:
        """A table of positions ends somewhere, which shapes alone do not show."""
        if node.op == "embedding":
            index, table = node.args[:2]
        elif node.op == "index_select" and node.args[1:2] == (0,):
            table, index = node.args[0], node.argument(2, "index")
        elif node.op == "getitem":
            table, index = node.args[0], next(leaves(node.args[1]), None)
        else:
            return
        if (
            type(index) is Node
            and index.is_tensor
            and not index.is_data
            and not index.dtype.is_floating_point
        ):
            is_small = torch.Size(self.values[index].shape).numel() < 2**22
            if is_small and table.op in HELD and self.real(index).max() >= table.shape[0]:
                self.failed = node


def _given(node: Node, values: dict[Node, Any]) -> Any:
    return mapped(lambda x: values[x] if type(x) is Node else plain(x), (node.args, node.kwargs))


def _outcome(node: Node, args: Any, kwargs: Any) -> Any:
    def run(device: str) -> Any:
        def tensor(x: Any) -> Any:
            return torch.zeros(x.shape, dtype=x.dtype, device=device) if type(x) is Known else x

        with torch.device(device):
            result = node.func(*mapped(tensor, args), **mapped(tensor, kwargs))
        return mapped(lambda x: Known(x.shape, x.dtype) if isinstance(x, Tensor) else x, result)

    if node.op == "grouped_mm":  # Without contents, PyTorch takes only bfloat16.
        return Known((args[0].shape[0], args[1].shape[-1]), node.dtype)
    if node.op in ("stack", "cat") and len(args[0]) > 64 and len({*map(id, args[0])}) == 1:
        one, two = (_outcome(node, (args[0][:n], *args[1:]), kwargs).shape for n in (1, 2))
        return Known(
            (a + (b - a) * (len(args[0]) - 1) for a, b in zip(one, two, strict=True)), node.dtype
        )
    try:
        return run("meta")
    except NotImplementedError:
        return run("cpu")
