"""Writes each call as a method or a function. What crosses its edge is an argument or a result."""

import ast
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bridge._translate.graph import Graph, Node, Scope, is_within
from bridge._translate.names import comment, identifier
from bridge._translate.rules import text_of
from bridge._translate.shapes.replay import can_scan
from bridge._translate.write.lines import lines_of
from bridge._translate.write.parts import Parts
from bridge._translate.write.repeats import rolled
from bridge._translate.write.steps import Step, filled, inlined, needed, unpacked
from bridge._translate.write.variables import Variables, names_in

UNTRAINABLE = (
    "In train() mode PyTorch does more than this file has, in {}. Call eval(), or port that and "
    "remove this check."
)


class Functions:
    def __init__(self, graph: Graph, parts: Parts, taken: set[str]) -> None:
        self._graph, self._parts, self._taken = graph, parts, taken
        self._users, self._held = graph.users(), graph.held
        self._nodes = {repr(x): x for x in (*graph.inputs, *self._held, *graph.nodes)}
        self.functions: dict[tuple[str, str], str] = {}
        """From each one's name in PyTorch and its text, to its name here."""
        self._write(graph.inputs[0].scope, graph.nodes)

    def _write(self, scope: Scope, nodes: list[Node]) -> Step:
        """Returns the caller's statement."""
        is_root, inside = scope.parent is None, set(nodes)
        gives = [x for x in nodes if any(user not in inside for user in self._users[x])]
        result = self._graph.output if is_root else gives[0] if len(gives) == 1 else tuple(gives)
        steps = self._steps(scope, nodes, result)
        variables, needs = Variables(scope, steps, self._graph.inputs), self._needs(scope, steps)
        parameters = ["self"] * (scope.kind == "module")
        parameters += [f"{variables.parameter(x)}: {annotation(x)}" for x in needs]
        head = f"def _({', '.join(parameters)}) -> {annotation(result) if result else None}:"
        renamings = [line for x in needs for line in variables.renaming(x)]
        [tree] = ast.parse("\n    ".join([head, *renamings, *lines_of(steps, variables)])).body
        assert isinstance(tree, ast.FunctionDef)
        tree.body = rolled(
            tree, self._parts.lengths_in(scope.path) if scope.kind == "module" else {}
        )
        call = f"{self._keep(scope, ast.unparse(tree))}({', '.join(map(repr, needs))})"
        loop = next((x.loop for x in nodes[:1] if x.loop not in inside), None)
        return Step(gives, call, loop=loop)

    def _steps(self, scope: Scope, nodes: list[Node], result: Any) -> list[Step]:
        steps = [] if scope.parent else [*self._checks()]
        for child, run in itertools.groupby(nodes, lambda node: _child_of(scope, node)):
            some = [*run]
            steps += [self._write(child, some)] if child else map(self._step, some)
        steps += [Step([], repr(result), "return")] if result else []
        owns = {
            repr(x): self._parts.reach(x.path, scope.path) + "[...]" * (x.op == "weight")
            for x in self._held
            if scope.kind == "module" and is_within(x.path, scope.path)
        }
        for step in steps:
            step.text = filled(step.text, owns)
        has_name = functools.partial(names_in, scope)
        return inlined(unpacked(needed(steps), has_name), has_name)

    def _needs(self, scope: Scope, steps: list[Step]) -> list[Node]:
        """In the order of the original's parameters."""
        if not scope.parent:
            return self._graph.inputs
        made = {x for step in steps for x in step.targets}
        needs = [x for step in steps for name in step.uses if (x := self._nodes[name]) not in made]
        inner = (
            x
            for need in needs
            for one in need.names
            if one.written is scope
            for x in one.parameters
        )
        return [x for x in dict.fromkeys((*scope.parameters, *inner, *needs)) if x in needs]

    def _keep(self, scope: Scope, text: str) -> str:
        """How the caller names it. The same text is kept once."""
        if scope.kind == "function":
            if (scope.name, text) not in self.functions:
                self.functions[scope.name, text] = name = identifier(scope.name, self._taken)
                self._taken.add(name)
            return self.functions[scope.name, text]
        methods = self._parts.classes[scope.path].methods
        name = methods.setdefault(text, f"call_{len(methods) + 1}" if methods else "__call__")
        own = self._parts.reach(scope.path, scope.parent.owner.path) if scope.parent else ""
        return own if name == "__call__" else f"{own}.{name}"

    def _checks(self) -> Iterator[Step]:
        for condition, message in self._graph.conditions:
            yield Step([], condition, "check", comment(message))
        if where := self._graph.untrainable:
            yield Step(
                [], "not self.deterministic", "check", comment(UNTRAINABLE.format(_short(where)))
            )

    def _step(self, node: Node) -> Step:
        if node.op == "guard":
            words = f"At these sizes PyTorch stops, or takes another way ({_short(node.place)})."
            return Step([], text_of(node), "check", comment(words), node.loop)
        if node.op == "index":
            kind: Any = "scan" if can_scan(node, self._graph) else "for"
            return Step([node], ", ".join(map(repr, node.args)), kind, loop=node.loop)
        if node.op == "carry":
            return Step([node], repr(node.args[:1]), "carry", loop=node.loop)
        if node.op == "end":
            return Step([node], repr(node.args[2:]), "end", loop=node.loop)
        if node.op == "size":
            x, axis = node.args
            return Step(
                [node], f"{x}.shape[{-1 if axis == x.ndim - 1 > 1 else axis}]", loop=node.loop
            )
        text = "{}[{}]".format(*node.args) if node.op == "item" else text_of(node)
        return Step([node], text, loop=node.loop)


def annotation(x: Any) -> str:
    if isinstance(x, dict):
        return f"dict[str, {' | '.join(sorted({*map(annotation, x.values())}))}]"
    if isinstance(x, tuple):
        return f"tuple[{', '.join(map(annotation, x))}]"
    if x.op == "member":
        return x.value.kind
    return type(x.value).__name__ if type(x.value) in (int, float) else "jax.Array"


def _child_of(scope: Scope, node: Node) -> Scope | None:
    """The call in the scope's own text that the node is part of."""
    chain = node.scope.chain()
    return next((x for x in chain[chain.index(scope) + 1 :] if not x.is_merged), None)


def _short(place: str) -> str:
    """Without the folders of the machine that it was translated on."""
    before, at, file = place.rpartition(", at ")
    return before + at + Path(file).name
