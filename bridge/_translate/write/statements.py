"""The lines of one function: which values get a variable, and what each is called."""

import collections
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from bridge._translate.graph import Node, Scope
from bridge._translate.names import identifier

VALUE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\b(_[0-9]+)\b""")
"""A node's place in a text. Strings are matched so that they are passed over."""
LONGEST = 130
"""Of an expression that is written into another."""


@dataclass(eq=False)
class Step:
    targets: list[Any]
    """Nodes, with None for a result that is not used."""
    text: str
    kind: Literal["assign", "unpack", "check", "return", "for", "scan", "carry", "end"] = "assign"
    message: str = ""
    loop: Node | None = None

    @property
    def uses(self) -> list[str]:
        return [x for x in VALUE.findall(self.text) if x]


def filled(text: str, values: dict[str, str]) -> str:
    return VALUE.sub(lambda found: values.get(found[1], found[0]), text)


class Body:
    def __init__(
        self,
        scope: Scope,
        steps: list[Step],
        owns: dict[str, str],
        nodes: dict[str, Node],
        inputs: list[Node],
        is_root: bool,
    ) -> None:
        self._scope, self._nodes, self._inputs = scope, nodes, inputs
        for step in steps:
            step.text = filled(step.text, owns)
        self._steps = self._inlined(self._unpacked(steps))
        self._called = {
            x for step in self._steps for x in re.findall(r"(?<![.\w])\w+(?=\()", step.text)
        }
        self._variables: dict[str, str] = {}
        self._holders: dict[str, Node] = {}
        self._last_use = self._last_uses()
        made = {x for step in self._steps for x in step.targets}
        needs = dict.fromkeys(
            nodes[x] for step in self._steps for x in step.uses if nodes[x] not in made
        )
        inner = (
            x
            for node in needs
            for one in node.names
            if one.written is scope
            for x in one.parameters
        )
        given = (
            inputs
            if is_root
            else dict.fromkeys(filter(needs.__contains__, (*scope.parameters, *inner, *needs)))
        )
        self.parameters = {
            x: self._name(x, -2, x.path if is_root and " " not in x.path else None, True)
            for x in given
        }
        self.lines: list[str] = []
        self._depth = 0
        for node, name in self.parameters.items():  # As in `hidden = input`, before a loop.
            if (
                (other := self._rebound(node, -1))
                and identifier(other) not in self._holders
                and name in self._names(node)
            ):
                self._line(f"{self._hold(node, identifier(other, self._called))} = {name}")
        self._write()

    def _names(self, node: Node) -> list[str]:
        """Those that it has in this function, or in one that is written into it."""
        inner = (
            name
            for scope, names in node.names.items()
            for name in names
            if scope.kind == "inline"
            and scope.written is self._scope
            and node not in scope.parameters
        )
        return [x for x in node.names.get(self._scope) or inner if x.strip("_")]

    def _unpacked(self, steps: list[Step]) -> list[Step]:
        """`a, b = x.split(...)`, and `batch, length, _ = x.shape`."""
        uses, merged = collections.Counter(x for step in steps for x in step.uses), list[Step]()
        for step in steps:
            node, before = (step.targets or [None])[0], merged[-1] if merged else None
            is_plain = (
                step.kind == "assign"
                and node
                and len(step.targets) == 1
                and step.uses == [repr(node.args[0])]
                if node and node.args
                else False
            )
            if node and is_plain and node.op == "item" and before:
                whole = node.args[0]
                items = [x for x in steps if x.uses == step.uses and x.text.startswith(f"{whole}[")]
                if before.targets == [whole] and len(items) == uses[repr(whole)]:
                    before.targets = [whole] * (before.kind == "end") + [None] * len(whole.value)
                    before.kind, before.message = (
                        "end" if before.kind == "end" else "unpack",
                        repr(whole),
                    )
                if before.message == repr(whole):
                    before.targets[node.args[1] + (before.kind == "end")] = node
                    continue
            elif (
                node
                and is_plain
                and node.op == "size"
                and step.text.startswith("_")
                and (self._names(node) or (uses[repr(node)] > 1 and not node.is_static))
            ):
                x, axis = node.args
                if not (before and before.text == f"{x}.shape" and not before.targets[axis]):
                    merged.append(
                        before := Step([None] * x.ndim, f"{x}.shape", "unpack", loop=step.loop)
                    )
                before.targets[axis] = node
                continue
            merged.append(step)
        for step in merged:
            used = [(at, x) for at, x in enumerate(step.targets) if x]
            if step.kind == "unpack" and len(used) == 1 and len(step.targets) > 1:
                [(at, node)] = used
                step.targets, step.text, step.kind = [node], f"({step.text})[{at}]", "assign"
        return merged

    def _inlined(self, steps: list[Step]) -> list[Step]:
        users = collections.defaultdict(list)
        for step in steps:
            for used in step.uses:
                users[used].append(step)
        texts, kept = dict[str, str](), []
        for step in steps:
            step.text = filled(step.text, texts) if step.kind != "end" else step.text
            if step.kind == "assign" and len(step.targets) == 1 and (node := step.targets[0]):
                own = users[repr(node)]
                is_once = (
                    len(own) == 1
                    and own[0].loop is step.loop
                    and own[0].kind not in ("end", "carry")
                )
                is_short = len(re.sub(r"named\('\w+', [^()]*\)|[()]", "", step.text)) < LONGEST
                is_once &= not re.match(r"self\.[\w.]+\[[0-9]+\]\(", step.text)  # It may be a turn.
                is_fixed = (
                    node.op == "size" and node.is_static and all(x.kind != "end" for x in own)
                )
                if not self._names(node) and ((is_once and is_short) or is_fixed):
                    texts[repr(node)] = f"({step.text})"
                    continue
            kept.append(step)
        return kept

    def _last_uses(self) -> dict[str, int]:
        """What a loop uses from outside lives until the loop's end."""
        last, made, opened = dict[str, int](), dict[str, int](), list[int]()
        for at, step in enumerate(self._steps):
            last |= dict.fromkeys(step.uses, at)
            made |= dict.fromkeys(map(repr, step.targets), at)
            opened += [at] * (step.kind in ("for", "scan"))
            if step.kind == "end":
                start = opened.pop()
                inner = (
                    x
                    for one in self._steps[start + 1 : at]
                    if one.kind != "carry"
                    for x in one.uses
                )
                last |= {x: at + 1 for x in inner if made.get(x, -1) < start}
        return last

    def _name(self, node: Node, at: int, wanted: str | None = None, is_given: bool = False) -> str:
        near = sorted(
            node.names, key=lambda scope: scope.written is not self._scope or scope.kind == "hidden"
        )
        names = (
            self._names(node)
            or [x for scope in near for x in node.names[scope] if x.strip("_")][:1]
        )
        wanted = wanted or (None if is_given else self._rebound(node, at))
        wanted = wanted or (names or [self._guess(node)])[0]
        name, holder = identifier(wanted), self._holders.get(identifier(wanted))
        busy = {
            x
            for x, one in self._holders.items()
            if self._last_use.get(repr(one), at) > at or is_given
        } | self._called
        if holder and name in busy and not is_given and not self._depth:
            # As in `residual = x`, the value that had the name goes on under its other one.
            for other in [x for x in map(identifier, self._names(holder)) if x not in busy][:1]:
                self.lines.append(f"{other} = {name}")
                self._hold(holder, other)
                busy = busy - {name} | {other}
        return self._hold(node, identifier(wanted, busy))

    def _rebound(self, node: Node, at: int) -> str | None:
        """Of its several names, one that goes on to what is computed from it."""
        names, later = self._names(node), self._steps[at + 1 :]
        users = (x for step in later if repr(node) in step.uses for x in step.targets if x)
        given = {name for user in users for name in self._names(user)[:1]} if names[1:] else ()
        return next((name for name in names if name in given), None)

    def _hold(self, node: Node, name: str) -> str:
        self._variables[repr(node)], self._holders[name] = name, node
        return name

    def _guess(self, node: Node) -> str:
        if node.op in ("size", "number"):
            axes = (("batch", 0), ("length", 1))
            alike = (
                name
                for x in self._inputs
                for name, axis in axes
                if x.ndim > axis and tuple(s[axis] for s in x.shapes) == node.shapes
            )
            return next(alike, "size")
        if node.loop or isinstance(node.value, list):
            return {"index": "i", "carry": "state", "item": "outputs"}.get(node.op, "output")
        return {"index": "i"}.get(node.op) or node.path.rpartition(".")[2] or "x"

    def _write(self) -> None:
        loops: list[Iterator[None]] = []
        for at, step in enumerate(self._steps):
            text = filled(step.text, self._variables)
            if step.kind in ("for", "scan"):
                loops.append(self._loop(at, text))
                next(loops[-1])
            elif step.kind == "end":
                next(loops.pop(), None)
            elif step.kind == "check":
                self._line(f"if {text}: raise ValueError({step.message!r})")
            elif step.kind == "return":
                self._line(f"return {text}")
            elif step.kind != "carry":
                names = self._targets(step.targets, at) + "," * (step.kind == "unpack")
                self._line(f"{names} = {text}" if names else text)

    def _targets(self, nodes: list[Node | None], at: int) -> str:
        return ", ".join(self._name(x, at) if x else "_" for x in nodes)

    def _line(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def _loop(self, at: int, bounds: str) -> Iterator[None]:
        """Writes its head, waits for its body, and writes its end."""
        opening, index = self._steps[at], self._steps[at].targets[0]
        stop, end = next(
            (n, x)
            for n, x in enumerate(self._steps)
            if x.kind == "end" and x.targets[0].args[0] is index
        )
        _, carries, lasts, collected = end.targets[0].args
        results = end.targets[1:] or [None] * (len(carries) + len(collected))
        firsts = [filled(repr(x.args[0]), self._variables) for x in carries]
        self._depth += 1
        names = [self._name(x, at + len(carries)) for x in carries]
        counter = self._name(index, at)
        lists = (
            [self._name(x, at) if x else "_" for x in results[len(carries) :]]
            if opening.kind == "for"
            else []
        )
        self._depth -= 1
        if opening.kind == "for":
            self._assign(names + lists, firsts + ["[]"] * len(lists))
            self._line(f"for {counter} in range({bounds}):")
        else:
            step, kind = (
                identifier("step", self._holders),
                _tuple(["jax.Array"] * len(names), "tuple[{}]"),
            )
            self._called.add(step)
            state = names[0] if len(names) == 1 else identifier("carry", self._holders)
            kinds = f"tuple[{kind}, {_tuple(['jax.Array'] * len(collected), 'tuple[{}]')}]"
            self._line(f"def {step}({state}: {kind}, {counter}: jax.Array) -> {kinds}:")
            self.lines += ["    " * (self._depth + 1) + f"{_tuple(names)} = {state}"] * (
                len(names) > 1
            )
        self._depth += 1
        yield
        nexts, kept = ([self._variables[repr(x)] for x in some] for some in (lasts, collected))
        if opening.kind == "for":
            for name, value in zip(lists, kept, strict=True):
                self._line(f"{name}.append({value})")
            self._assign(names, nexts)
            self._depth -= 1
            for result, name in zip(results, names, strict=False):
                if result:
                    self._hold(result, name)
            return
        self._line(f"return {_tuple(nexts)}, {_tuple(kept)}")
        targets = [self._name(x, stop + 1) if x else "_" for x in results]
        self._depth -= 1
        sides = (
            _tuple(some) if some else "_" for some in (targets[: len(names)], targets[len(names) :])
        )
        self._line(
            f"{', '.join(sides)} = jax.lax.scan({step}, {_tuple(firsts)}, jnp.arange({bounds}))"
        )

    def _assign(self, names: list[str], values: list[str]) -> None:
        if pairs := [pair for pair in zip(names, values, strict=True) if pair[0] != pair[1]]:
            self._line(" = ".join(", ".join(side) for side in zip(*pairs, strict=True)))


def _tuple(texts: list[str], form: str = "({})") -> str:
    return "None" if not texts else texts[0] if len(texts) == 1 else form.format(", ".join(texts))
