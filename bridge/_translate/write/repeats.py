"""Statements that repeat with only a number counting up become a loop, as over a list of layers."""

import ast
import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeGuard

from bridge._translate.names import identifier

LONGEST_TURN = 24


def rolled(function: ast.FunctionDef, lengths: dict[str, int]) -> list[ast.stmt]:
    """`lengths` are those of the module's lists, by their text."""
    body, done = function.body, list[ast.stmt]()
    taken = {getattr(x, "id", getattr(x, "arg", "")) for x in ast.walk(function)}
    forms, numbers = [*map(_form, body)], [[x.value for x in _integers(one)] for one in body]
    start = 0
    while start < len(body):
        options = (_run(forms, numbers, start, period) for period in range(1, LONGEST_TURN))
        period, turns, strides = max(options, key=lambda x: (x[1] > 1) * x[0] * x[1])
        loop = (
            _loop(body[start : start + period], turns, strides, lengths, taken)
            if turns > 1
            else None
        )
        done.append(loop or body[start])
        start += period * turns if loop else 1
    match done[-2:]:
        case [ast.Assign([ast.Name(name)], value), ast.Return(ast.Name(same))] if name == same:
            done[-2:] = [ast.Return(value)]
    return done


def _integers(tree: ast.AST) -> Iterator[ast.Constant]:
    if isinstance(tree, ast.Constant) and type(tree.value) is int:
        yield tree
    elif not is_named(tree):
        for child in ast.iter_child_nodes(tree):
            yield from _integers(child)


def is_named(tree: Any) -> TypeGuard[Any]:
    return isinstance(tree, ast.Call) and getattr(tree.func, "id", "") == "named"


def _form(statement: ast.stmt) -> str:
    blank = copy.deepcopy(statement)
    for number in _integers(blank):
        number.value = 0
    return ast.dump(blank)


def _run(
    forms: list[str], numbers: list[list[Any]], start: int, period: int
) -> tuple[int, int, list[int]]:
    """How often the statements repeat, and by how much each number rises in a turn."""

    def of_turn(turn: int) -> list[int]:
        return [*itertools.chain(*numbers[start + turn * period : start + (turn + 1) * period])]

    turns, strides = 1, list[int]()
    while forms[start + turns * period :][:period] == forms[start : start + period]:
        rises = [b - a for a, b in zip(of_turn(turns - 1), of_turn(turns), strict=True)]
        if (turns > 1 and rises != strides) or len({*rises} - {0}) > 1 or min(rises, default=0) < 0:
            break
        turns, strides = turns + 1, rises
    return period, turns, strides


def _loop(
    turn: list[ast.stmt], turns: int, strides: list[int], lengths: dict[str, int], taken: set[str]
) -> ast.stmt | None:
    tree = ast.Module(copy.deepcopy(turn), [])
    rising = [x for x, stride in zip(_integers(tree), strides, strict=True) if stride]
    picks = [
        x
        for x in ast.walk(tree)
        if isinstance(x, ast.Subscript) and x.slice in rising and ast.unparse(x.value) in lengths
    ]
    if turns < 3 and not picks:
        return None
    first, stride = min((int(x.value) for x in rising), default=0), max(strides, default=0) or 1  # type: ignore[arg-type]
    stop, new = first + turns * stride, dict[ast.AST, str]()
    if stride == 1 and len(picks) == len(rising) and len({*map(ast.unparse, picks)}) == 1:
        listed = ast.unparse(picks[0].value)
        singular = listed.rpartition(".")[2].removesuffix("s")
        name = identifier(
            singular if singular.isidentifier() and len(singular) > 1 else "layer", taken
        )
        part = f"[{first or ''}:{stop if stop < lengths[listed] else ''}]"
        head, new = f"for {name} in {listed}{part * (part != '[:]')}", dict.fromkeys(picks, name)
    else:
        name = identifier("i", taken) if rising else "_"
        bounds = [first, stop, stride][first == 0 and stride == 1 : 2 + (stride > 1)]
        head = f"for {name} in range({', '.join(map(str, bounds))})"
        new = {x: name + f" + {x.value - first}" * (x.value != first) for x in rising}  # type: ignore[operator]

    class Counting(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return expression(new[node]) if node in new else self.generic_visit(node)

    [loop] = ast.parse(f"{head}: pass").body
    loop.body = Counting().visit(tree).body  # type: ignore[attr-defined]
    return loop


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def evaluated(arithmetic: ast.AST, constants: dict[str, Any] | None = None) -> Any:
    """For text that we wrote from numbers alone."""
    names = {"math": math, "inf": math.inf, "named": lambda _, value: value} | (constants or {})
    return eval(ast.unparse(arithmetic), names)
