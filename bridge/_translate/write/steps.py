"""A function as a list of steps, each of which will be a line. Values are still `_12`."""

import collections
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from bridge._translate.graph import Node

VALUE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b(_[0-9]+)\b""")
"""Strings are matched so that they are passed over."""
LISTED_LAYER = re.compile(r"self\.[\w.]+\[[0-9]+\]\(")
LONGEST = 130
"""Of an expression that is written into another."""

HasName = Callable[[Node], object]


@dataclass(eq=False)
class Step:
    targets: list[Any]
    """Nodes, with None for a result that is not used. A loop's end has its own node first."""
    text: str
    kind: Literal["assign", "unpack", "check", "return", "for", "scan", "carry", "end"] = "assign"
    message: str = ""
    loop: Node | None = None

    @property
    def uses(self) -> list[str]:
        return [x for x in VALUE.findall(self.text) if x]

    @property
    def value(self) -> Any:
        """The node, if the step gives just one a value."""
        return self.targets[0] if self.kind == "assign" and len(self.targets) == 1 else None

    def is_own(self, op: str) -> bool:
        """It is such an operation on a value, and not a call that ends in one."""
        return (
            bool(self.value)
            and self.value.op == op
            and self.text.startswith(f"{self.value.args[0]}{'.' if op == 'size' else '['}")
        )


def filled(text: str, values: dict[str, str]) -> str:
    return VALUE.sub(lambda found: values.get(found[1], found[0]), text)


def needed(steps: list[Step]) -> list[Step]:
    """A rule need not write every size that PyTorch's function was given."""
    used, kept = set[str](), []
    for step in reversed(steps):
        if not step.value or repr(step.value) in used or step.value.op not in ("size", "number"):
            used.update(step.uses)
            kept.append(step)
    return kept[::-1]


def unpacked(steps: list[Step], has_name: HasName) -> list[Step]:
    """`a, b = x.split(...)`, and `batch, length, _ = x.shape`."""
    users, merged = _users(steps), list[Step]()
    opened: dict[Node, Step] = {}
    for step in steps:
        node, before = step.value, merged[-1] if merged else None
        if step.is_own("item"):
            whole, place = node.args
            if (
                before
                and before.targets == [whole]
                and all(x.is_own("item") for x in users[repr(whole)])
            ):
                before.kind = "end" if before.kind == "end" else "unpack"
                before.targets = [whole] * (before.kind == "end") + [None] * len(whole.value)
                opened[whole] = before
            if whole in opened:
                opened[whole].targets[place - len(whole.value)] = node
                continue
        elif step.is_own("size") and (
            has_name(node) or (users[repr(node)][1:] and not node.is_static)
        ):
            x, axis = node.args
            if not (before and before.text == f"{x}.shape" and not before.targets[axis]):
                merged.append(Step([None] * x.ndim, f"{x}.shape", "unpack", loop=step.loop))
            merged[-1].targets[axis] = node
            continue
        merged.append(step)
    for step in merged:
        used = [(at, x) for at, x in enumerate(step.targets) if x]
        if step.kind == "unpack" and len(used) == 1 and len(step.targets) > 1:
            [(at, node)] = used
            step.targets, step.text, step.kind = [node], f"({step.text})[{at}]", "assign"
    return merged


def inlined(steps: list[Step], has_name: HasName) -> list[Step]:
    """A value that had no variable gets none, if it is used once or is a fixed size."""
    users, texts, kept = _users(steps), dict[str, str](), []
    for step in steps:
        step.text, node = filled(step.text, texts), step.value
        own = users[repr(node)]
        # A call of a list's entry keeps its line, since it may become a turn of a loop.
        if node and not (
            has_name(node) or LISTED_LAYER.match(step.text) or any(x.kind == "end" for x in own)
        ):
            is_once = len(own) == 1 and own[0].loop is step.loop and own[0].kind != "carry"
            is_short = len(re.sub(r"named\('\w+', [^()]*\)|[()]", "", step.text)) < LONGEST
            if (is_once and is_short) or (node.op == "size" and node.is_static):
                texts[repr(node)] = f"({step.text})"
                continue
        kept.append(step)
    return kept


def last_uses(steps: list[Step]) -> dict[str, int]:
    """What a loop uses from outside lives until the loop's end."""
    last, made, opened = dict[str, int](), dict[str, int](), list[int]()
    for at, step in enumerate(steps):
        last |= dict.fromkeys(step.uses, at)
        made |= dict.fromkeys(map(repr, step.targets), at)
        opened += [at] * (step.kind in ("for", "scan"))
        if step.kind == "end":
            start = opened.pop()
            inner = (x for one in steps[start + 1 : at] if one.kind != "carry" for x in one.uses)
            last |= {x: at + 1 for x in inner if made.get(x, -1) < start}
    return last


def _users(steps: list[Step]) -> dict[str, list[Step]]:
    users = collections.defaultdict(list)
    for step in steps:
        for used in step.uses:
            users[used].append(step)
    return users
