"""Removes the operations that change nothing, at every size of the inputs."""

from typing import Any

from bridge._translate.graph import Graph, Node, ancestors, is_op, leaves
from bridge._translate.names import is_number
from bridge._translate.rules.text import dtype_name
from bridge._translate.shapes.replay import can_scan

KEEP_VALUES = ("reshape", "expand", "flatten", "repeat", "repeat_interleave", "clone", "to")
NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "floor_divide": 1}
OF_SIZES = {"+": 0, "-": 0, "*": 1, "//": 1}


def drop_identities(graph: Graph) -> None:
    users = graph.users()
    # The turns of such a loop may differ in their shapes, and only the last one's are known.
    uneven = {x for x in graph.nodes if x.op == "index" and not can_scan(x, graph)}

    def change(node: Node) -> Any:
        first: Any = node.args[0] if node.args else None
        if node.loop in uneven and node.op != "clone":
            return None
        if node.op == "number":
            return _of_sizes(node)
        if node.op == "cat" and isinstance(first, list | tuple):
            parts = [x for x in first if not all(0 in shape for shape in x.shapes)] or first
            node.args = (parts, *node.args[1:])
            return parts[0] if len(parts) == 1 and _alike(node, parts[0]) else None
        if node.op == "item" and first.op in ("split", "tensor_split", "chunk"):
            return first.args[0] if _alike(node, first.args[0]) else None
        if (
            node.op == "and"
            and is_op(first, "ones")
            and not first.ndim
            and _alike(node, node.args[1])
        ):
            return node.args[1]
        if node.op in ("add", "mul") and is_number(first):
            node.args = (first := node.args[1], node.args[0])
        if type(first) is not Node or not (first.is_tensor and node.is_tensor):
            return None
        if node.op == "reshape" and first.op == "reshape" and len(users[first]) == 1:
            node.args = (first := first.args[0], *node.args[1:])
        if (
            is_op(first, "transpose")
            and node.op == "transpose"
            and swapped_axes(node) == swapped_axes(first)
        ):
            return first.args[0]
        return first if _alike(node, first) and _keeps_values(node) else None

    graph.rewrite(change)


def swapped_axes(node: Node) -> set[int]:
    return {node.argument(1, "dim0") % node.ndim, node.argument(2, "dim1") % node.ndim}


def _alike(node: Node, other: Node) -> bool:
    return node.shapes == other.shapes and dtype_name(node.dtype) == dtype_name(other.dtype)


def _keeps_values(node: Node) -> bool:
    if node.op == "getitem":
        parts = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        return all(x is ... or isinstance(x, slice) for x in parts)
    if node.op == "pad":
        return all(_is_always(x, 0) for x in leaves(node.argument(1, "pad")))
    if node.op == "detach":
        return not node.args[0].learns
    if node.op in NEUTRAL and len(node.args) == 2 and not node.kwargs:
        return _is_always(node.args[1], NEUTRAL[node.op])
    return node.op in KEEP_VALUES


def _is_always(x: Any, value: int) -> bool:
    return set(x.shapes) == {value} if type(x) is Node else is_number(x) and x == value


def _of_sizes(node: Node) -> Any:
    if (sign := node.template.removeprefix("({0}) ").removesuffix(" ({1})")) not in OF_SIZES:
        return None
    left, right = node.args
    if sign == "-" and node.is_static and not any(getattr(x, "is_static", True) for x in node.args):
        return node.value
    for kept, other in [(left, right)] + [(right, left)] * (sign in "+*"):
        if is_number(other) and other == OF_SIZES[sign] and type(kept) is Node:
            return kept if type(kept.value) is type(node.value) else None
    return None


def merge_repeats(graph: Graph) -> None:
    """Within one function, a size is read once, and nothing else is computed twice."""
    seen: dict[Any, Node] = {}

    def change(node: Node) -> Any:
        if node.op.startswith("dropout") or node.op in ("call", "carry", "index", "end", "item"):
            return None
        what: Any = node.op, node.template, repr((node.args, node.kwargs)), repr(node.value)
        if node.op in ("size", "number") and not node.is_static and not node.loop:
            what = node.shapes, type(node.value)
        elif node.is_tensor and (node.is_data or not node.operands):
            return None
        first = seen.setdefault((node.scope.written, node.loop, what), node)
        return None if first is node else first

    graph.rewrite(change)


def free_shapes(graph: Graph) -> None:
    """A tensor of which only the shape is asked need not be computed, or passed in."""
    roots = [*graph.outputs, *(node for node in graph.nodes if node.op == "guard")]
    while True:
        needed = ancestors(roots, lambda x: x.op == "size")
        if all(x.args[0] in needed for x in needed if x.op == "size") or not _read_elsewhere(
            graph, needed
        ):
            return


def _read_elsewhere(graph: Graph, needed: set[Node]) -> bool:
    at_hand: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        at_hand.setdefault(node.scope.written, []).extend(
            x for x in (*node.operands, node) if node in needed and node.op != "size"
        )
    order = {node: place for place, node in enumerate(graph.nodes)}
    changed = []

    def change(node: Node) -> Any:
        if (
            node.op != "size"
            or node not in needed
            or node.args[0] in needed
            or node.args[0].op == "input"
        ):
            return None
        if node.loop:
            return None
        if node.is_static:
            changed.append(node)
            return node.value
        for x in (*at_hand[node.scope.written], *graph.inputs):
            is_ready = x.is_tensor and order.get(x, -1) < order[node] and not x.loop
            for axis in range(x.ndim) if is_ready else ():
                if tuple(shape[axis] for shape in x.shapes) == node.shapes:
                    changed.append(node)
                    node.args = x, axis
                    return None
        return None

    graph.rewrite(change)
    return bool(changed)
