"""Finds each loop whose length is a size, and keeps one of its turns.

A rolled loop is its `index`, a `carry` for each value that a turn hands to the next, the turn's
own nodes, and an `end`, whose items are the last carries and then a list for each value collected.
"""

import dataclasses
import itertools
from typing import Any

from bridge._translate.graph import Graph, Node, is_op, leaves, mapped

Handed = dict[tuple[int, str], tuple[Any, dict[Node, set[int]]]]
"""By a value's place in its turn and what stands for it in the first."""


def roll_loops(graph: Graph) -> None:
    for done in [node for node in graph.nodes if node.op == "done"]:  # An inner loop ends first.
        _roll(graph, done)
    for count in [node for node in graph.nodes if node.op == "count"]:  # These stay unrolled.
        same = dataclasses.replace(count, op="guard", template="{0} != {1}", names={})
        same.args, same.func = (count, count.value, "eq", False), lambda x, y, *_: x == y
        graph.nodes.insert(graph.nodes.index(count) + 1, same)
    graph.rewrite(lambda node: node.value if node.op == "turn" else None)


def _roll(graph: Graph, done: Node) -> None:
    [count], nodes = done.args, graph.nodes
    starts = [at for at, x in enumerate(nodes) if is_op(x, "turn", "done") and x.args[0] is count]
    turns = [nodes[start:stop] for start, stop in itertools.pairwise(starts)]
    if len(turns) < 2 or (handed := _handed_on(turns)) is None:
        return
    index, *body = turns[0]
    place = {node: (turn, at) for turn, some in enumerate(turns) for at, node in enumerate(some)}
    end = Node("end", (), {}, (), index.scope, index.place, is_data=True)
    collected: dict[int, Node] = {}
    last = {at: _item(end, turns[-1][at]) for at, _ in handed}

    def after(x: Any) -> Any:
        """Raises KeyError for a use that no loop can give."""
        if isinstance(x, tuple | list):
            places = [place.get(one) if type(one) is Node else None for one in x]
            if places and places[0] and places == [(n, places[0][1]) for n in range(len(turns))]:
                return collected.setdefault(places[0][1], _item(end, x[0], is_list=True))
            return type(x)(map(after, x))
        if isinstance(x, dict):
            return {key: after(one) for key, one in x.items()}
        return mapped(at_the_end, x)

    def at_the_end(x: Any) -> Any:
        if type(x) is not Node or x not in place:
            return x
        turn, at = place[x]
        return (last if turn == len(turns) - 1 else {})[at]

    rest = Graph(graph.module, [], nodes[starts[-1] + 1 :], graph.output)
    try:
        # Reading a shape leaves nodes that nothing uses.
        used = rest.users()
        kept = [x for x in rest.nodes if x.op != "size" or used[x]]
        changed, output = [after((x.args, x.kwargs)) for x in kept], after(graph.output)
    except KeyError:
        return
    carries = []
    for (at, _), (first, uses) in handed.items():
        carry = dataclasses.replace(_item(end, turns[0][at]), op="carry", args=(first, index))
        carries.append(carry)
        for node, positions in uses.items():
            _put(carry, node, positions)
    index.become("index", *count.args)
    index.is_data, order = True, [at for at, _ in handed]
    for node in (*carries, *body):
        node.loop = node.loop or index
    end.args = index, carries, [turns[0][at] for at in order], [turns[0][at] for at in collected]
    items = [*(last[at] for at in order), *collected.values()]
    for position, item in enumerate(items):
        item.args = end, position
    end.value = tuple(item.value for item in items)
    for node, (args, kwargs) in zip(kept, changed, strict=True):
        node.args, node.kwargs = args, kwargs
    before = [node for node in nodes[: starts[0]] if node is not count]
    graph.nodes = [*before, index, *carries, *body, end, *dict.fromkeys(items), *kept]
    graph.output = output


def _put(carry: Node, node: Node, positions: set[int]) -> None:
    """Only in those places, since the first turn may also use a carry's first value as it is."""
    counter = itertools.count()
    node.args, node.kwargs = mapped(
        lambda x: carry if next(counter) in positions else x, (node.args, node.kwargs)
    )


def _item(end: Node, like: Node, is_list: bool = False) -> Node:
    item = Node("item", (), {}, like.value, end.scope, end.place, lambda x, n: x[n], is_data=True)
    item.learns = like.learns
    item.names = {
        scope: [f"{x}s" if is_list else x for x in names] for scope, names in like.names.items()
    }
    item.value = [like.value] if is_list else like.value
    return item


def _handed_on(turns: list[list[Node]]) -> Handed | None:
    """For each value that a turn takes from the one before: what the first takes, and where.

    None if the turns differ in any other way.
    """
    first, handed = turns[0], Handed()
    sources: dict[tuple[Node, int], int | None] = {}
    for before, turn in itertools.pairwise(turns):
        if [(x.op, x.template) for x in turn] != [(x.op, x.template) for x in first]:
            return None
        own, earlier = dict(zip(turn, first, strict=True)), {x: at for at, x in enumerate(before)}
        for node, model in list(own.items())[1:]:
            found, wanted = (list(leaves((x.args, x.kwargs))) for x in (node, model))
            if len(found) != len(wanted):
                return None
            for position, (x, y) in enumerate(zip(found, wanted, strict=True)):
                at = earlier.get(x) if type(x) is Node else None
                is_same = repr(own.get(x, x) if type(x) is Node else x) == repr(y)
                if sources.setdefault((model, position), at) != at or (at is None and not is_same):
                    return None
                if at is not None:
                    handed.setdefault((at, repr(y)), (y, {}))[1].setdefault(model, set()).add(
                        position
                    )
    return handed
