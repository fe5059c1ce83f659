"""Gives each value the original's name for it, as soon as no other value needs that name."""

import re

from bridge._translate.graph import Node, Scope
from bridge._translate.names import identifier
from bridge._translate.write.steps import Step, filled, last_uses


def names_in(scope: Scope, node: Node) -> list[str]:
    """Those that it has in this function, or in one that is written into it."""
    merged = (x for x in node.names if x.kind == "inline" and x.written is scope)
    inner = (name for x in merged if node not in x.parameters for name in node.names[x])
    return [name for name in node.names.get(scope) or inner if name.strip("_")]


class Variables:
    def __init__(self, scope: Scope, steps: list[Step], inputs: list[Node]) -> None:
        self._scope, self._steps, self._inputs = scope, steps, inputs
        self._last_use = last_uses(steps)
        self._functions = {x for one in steps for x in re.findall(r"(?<![.\w])\w+(?=\()", one.text)}
        self._of: dict[str, str] = {}
        self._holders: dict[str, Node] = {}

    def text(self, text: str) -> str:
        return filled(text, self._of)

    def parameter(self, node: Node) -> str:
        is_own = node.op == "input" and not self._scope.parent and " " not in node.path
        return self.hold(node, self.unused(node.path if is_own else self._first_choice(node)))

    def name(self, node: Node, at: int) -> str:
        """For a value that is made in that step."""
        return self.hold(node, identifier(self._wanted(node, at), self._busy(at)))

    def hold(self, node: Node, name: str) -> str:
        self._of[repr(node)], self._holders[name] = name, node
        return name

    def unused(self, name: str) -> str:
        return identifier(name, {*self._holders, *self._functions})

    def function(self, name: str) -> str:
        self._functions.add(name := self.unused(name))
        return name

    def making_room(self, node: Node, at: int) -> list[str]:
        """As in `residual = x`: the value that has its name goes on under another of its own."""
        name, busy = identifier(self._wanted(node, at)), self._busy(at)
        holder = self._holders.get(name) if name in busy else None
        others = map(identifier, names_in(self._scope, holder)) if holder else ()
        if not (holder and (other := next((x for x in others if x not in busy), None))):
            return []
        del self._holders[name]
        return [f"{self.hold(holder, other)} = {name}"]

    def renaming(self, parameter: Node) -> list[str]:
        """As in `hidden = input` before a loop."""
        name, other = self._of[repr(parameter)], self._rebound(parameter, -1)
        if not other or identifier(other) in self._holders:
            return []
        return [f"{self.hold(parameter, self.unused(other))} = {name}"]

    def _busy(self, at: int) -> set[str]:
        holders = self._holders.items()
        return {x for x, one in holders if self._last_use.get(repr(one), at) > at} | self._functions

    def _wanted(self, node: Node, at: int) -> str:
        return self._rebound(node, at) or self._first_choice(node)

    def _rebound(self, node: Node, at: int) -> str | None:
        """Of its several names, one that goes on to what is computed from it."""
        if len(names := names_in(self._scope, node)) < 2:
            return None
        users = (x for one in self._steps[at + 1 :] if repr(node) in one.uses for x in one.targets)
        given = {name for user in users if user for name in names_in(self._scope, user)[:1]}
        return next((name for name in names if name in given), None)

    def _first_choice(self, node: Node) -> str:
        near = sorted(node.names, key=lambda x: x.written is not self._scope or x.kind == "hidden")
        elsewhere = (name for scope in near for name in node.names[scope] if name.strip("_"))
        return next(iter(names_in(self._scope, node) or elsewhere), None) or self._guess(node)

    def _guess(self, node: Node) -> str:
        if node.op in ("size", "number"):
            for x in self._inputs:
                for axis, name in enumerate(("batch", "length")[: x.ndim]):
                    if tuple(shape[axis] for shape in x.shapes) == node.shapes:
                        return name
            return "size"
        if node.loop or node.op == "index" or isinstance(node.value, list):
            return {"index": "i", "carry": "state", "item": "outputs"}.get(node.op, "output")
        return node.path.rpartition(".")[2] or "x"
