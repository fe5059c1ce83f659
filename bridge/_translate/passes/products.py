"""Other spellings of a linear layer and of experts become the ones that JAX has a name for."""

from typing import Any

from bridge._translate.graph import Graph, Node, is_op
from bridge._translate.passes.tidy import swapped_axes


def find_projections(graph: Graph) -> None:
    """Makes nodes `project(x, kernel, bias)`, or with a transposed weight PyTorch's `linear`."""
    users = graph.users()

    def change(node: Node) -> None:
        first: Any = node.args[0] if node.args else None
        if node.op == "addmm" and not node.kwargs and node.args[0].ndim == 1:
            node.become("project", node.args[1], node.args[2], node.args[0])
        elif node.op == "matmul" and len(node.args) == 2 and node.args[1].ndim == 2:
            weight = node.args[1]
            is_turned = weight.op == "T" or (
                weight.op == "transpose" and swapped_axes(weight) == {0, 1}
            )
            if is_turned and weight.args[0].op == "weight":
                node.become("linear", first, weight.args[0])
            elif weight.op == "weight":
                node.become("project", first, weight)
        elif not (
            is_op(first, "linear", "project")
            and len(users[first]) == 1
            and first.scope.owner is node.scope.owner
        ):
            return
        elif node.op == "add" and len(first.args) == 2 and not first.kwargs and not node.kwargs:
            if (
                is_op(bias := node.args[1], "weight")
                and bias.shape == node.shape[-1:] == first.shape[-1:]
            ):
                node.become(first.op, *first.args, bias)
        elif node.op == "reshape" and is_op(rows := first.args[0], "reshape"):
            whole = rows.args[0]  # It was flattened for the product alone.
            keeps_rows = [x[:-1] for x in whole.shapes] == [x[:-1] for x in node.shapes]
            if keeps_rows and whole.shape[-1] == rows.shape[-1] and not first.kwargs:
                node.become(first.op, whole, *first.args[1:])

    graph.rewrite(change)


def find_experts(graph: Graph) -> None:
    """PyTorch's grouped product takes where each group ends, and JAX's how large each is."""

    def change(node: Node) -> None:
        if (
            node.op == "to"
            and is_op(counts := node.args[0], "histc")
            and not node.dtype.is_floating_point
        ):
            ids, bins = counts.args[0], counts.argument(1, "bins")
            is_by_id = (counts.argument(2, "min"), counts.argument(3, "max")) == (0, bins - 1)
            if (
                is_by_id
                and ids.op == "to"
                and ids.ndim == 1
                and not ids.args[0].dtype.is_floating_point
            ):
                node.become("text", ids.args[0], bins, template="jnp.bincount({0}, length={1})")
        ends = node.argument(2, "offs") if node.op == "grouped_mm" else None
        if ends and ends.op == "cumsum" and not node.kwargs.get("bias") and node.ndim == 2:
            node.become("text", *node.args[:2], ends.args[0], template="jax.lax.ragged_dot({all})")

    graph.rewrite(change)
