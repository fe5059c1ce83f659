"""Decides which calls get a class or a function of their own, and which are written in place."""

import collections

from torch import nn

from bridge._translate.graph import HELD, Graph, Node, Scope, is_within
from bridge._translate.record.loan import is_native

LONG = 10
"""A function with this many operations of its own is kept, even if it is called only once."""


def choose_scopes(graph: Graph) -> None:
    inside, own = collections.defaultdict[Scope, list[Node]](list), collections.Counter[Scope]()
    for node in graph.nodes:
        own[node.scope.written] += node.is_tensor
        for scope in node.scope.chain()[1:]:
            inside[scope].append(node)
    calls = collections.Counter((x.parent and x.parent.owner, x.name) for x in inside)
    with_modules = {x for scope in inside if scope.kind == "module" for x in scope.chain()}
    for scope, nodes in inside.items():  # Each comes after the one that it was called from.
        assert scope.parent
        held = [x for node in nodes for x in node.operands if x.op in HELD]
        if scope.kind == "module":
            part = graph.module.get_submodule(scope.path)
            holds = any(is_within(x.path, scope.path) for x in held)
            is_slight = not holds and (is_native(part) or sum(x.op != "text" for x in nodes) < 2)
            is_kept = is_within(scope.path, scope.parent.owner.path) and not is_slight
            is_kept &= type(part) is not nn.Sequential
        else:
            is_repeated = calls[scope.parent.owner, scope.name] > 1 and own[scope] > 2
            is_kept = (is_repeated or own[scope] >= LONG) and scope not in with_modules
            is_kept &= not any(x.op == "member" for x in held)
        if not (is_kept or scope.is_merged):
            scope.kind = "hidden" if scope.kind == "module" else "inline"
