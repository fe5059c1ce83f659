"""Other spellings of a linear layer become `project(x, kernel, bias)`, or PyTorch's `linear`."""

from bridge._translate.graph import Graph, Node, is_op
from bridge._translate.passes.tidy import swapped_axes


def find_projections(graph: Graph) -> None:
    users = graph.users()

    def change(node: Node) -> None:
        first = node.args[0] if node.args else None
        if node.op == "addmm" and not node.kwargs and node.args[0].ndim == 1:
            node.become("project", node.args[1], node.args[2], node.args[0])
        elif node.op == "matmul" and len(node.args) == 2 and node.args[1].ndim == 2:
            weight = node.args[1]
            is_turned = weight.op == "T" or (weight.op == "transpose" and swapped_axes(weight) == {0, 1})
            if is_turned and weight.args[0].op == "weight":
                node.become("linear", first, weight.args[0])
            elif weight.op == "weight":
                node.become("project", first, weight)
        elif not (is_op(first, "linear", "project") and len(users[first]) == 1 and first.scope.owner is node.scope.owner):
            return
        elif node.op == "add" and len(first.args) == 2 and not first.kwargs and not node.kwargs:
            if is_op(bias := node.args[1], "weight") and bias.shape == node.shape[-1:] == first.shape[-1:]:
                node.become(first.op, *first.args, bias)
        elif node.op == "reshape" and is_op(rows := first.args[0], "reshape"):
            whole = rows.args[0]  # It was flattened for the product alone.
            keeps_rows = [x[:-1] for x in whole.shapes] == [x[:-1] for x in node.shapes]
            if keeps_rows and whole.shape[-1] == rows.shape[-1] and not first.kwargs:
                node.become(first.op, whole, *first.args[1:])

    graph.rewrite(change)
