"""A function's steps as lines of Python."""

from collections.abc import Iterator
from typing import Any

from bridge._translate.write.steps import Step
from bridge._translate.write.variables import Variables


def lines_of(steps: list[Step], variables: Variables) -> list[str]:
    return [*_block(enumerate(steps), steps, variables, False)]


def _block(
    left: Iterator[tuple[int, Step]], steps: list[Step], variables: Variables, is_loop: bool
) -> Iterator[str]:
    """Up to the end of the function, or of the loop."""
    for at, step in left:
        text = variables.text(step.text)
        if step.kind == "end":
            return
        if step.kind in ("for", "scan"):
            loop = _Loop(at, steps, variables, _block(left, steps, variables, True))
            yield from loop.plain(text) if step.kind == "for" else loop.scanned(text)
        elif step.kind == "check":
            yield f"if {text}: raise ValueError({step.message!r})"
        elif step.kind == "return":
            yield f"return {text}"
        elif step.kind != "carry":
            names = []
            for node in step.targets:
                yield from variables.making_room(node, at) if node and not is_loop else ()
                names.append(variables.name(node, at) if node else "_")
            yield f"{', '.join(names)}{',' * (step.kind == 'unpack')} = {text}" if names else text


class _Loop:
    def __init__(
        self, at: int, steps: list[Step], variables: Variables, body: Iterator[str]
    ) -> None:
        [index], self._at, self._variables, self._body = steps[at].targets, at, variables, body
        ends = (x for x in enumerate(steps) if x[1].kind == "end")
        self._stop, end = next(x for x in ends if x[1].targets[0].args[0] is index)
        _, carries, self._lasts, self._collected = end.targets[0].args
        results = end.targets[1:] or [None] * len(end.targets[0].value)
        self._finals, self._lists = results[: len(carries)], results[len(carries) :]
        self._firsts = self._texts([x.args[0] for x in carries])
        self._names = [variables.name(x, at + len(carries)) for x in carries]
        self._counter = variables.name(index, at)

    def plain(self, bounds: str) -> Iterator[str]:
        lists = self._named(self._lists, self._at)
        yield from _assigned(self._names + lists, self._firsts + ["[]"] * len(lists))
        yield f"for {self._counter} in range({bounds}):"
        body = [*self._body]
        body += map("{}.append({})".format, lists, self._texts(self._collected))
        yield from (
            f"    {line}" for line in body + _assigned(self._names, self._texts(self._lasts))
        )
        for final, name in zip(self._finals, self._names, strict=True):
            if final:
                self._variables.hold(final, name)

    def scanned(self, bounds: str) -> Iterator[str]:
        step, names = self._variables.function("step"), self._names
        state = names[0] if len(names) == 1 else self._variables.unused("carry")
        carried, collected = (
            _tuple(["jax.Array"] * len(x), "tuple[{}]") for x in (names, self._collected)
        )
        parameters = f"{state}: {carried}, {self._counter}: jax.Array"
        yield f"def {step}({parameters}) -> tuple[{carried}, {collected}]:"
        body = [f"{_tuple(names)} = {state}"] * (len(names) > 1) + [*self._body]
        body += [
            f"return {_tuple(self._texts(self._lasts))}, {_tuple(self._texts(self._collected))}"
        ]
        yield from (f"    {line}" for line in body)
        sides = [
            _tuple(self._named(x, self._stop + 1) or ["_"]) for x in (self._finals, self._lists)
        ]
        call = f"jax.lax.scan({step}, {_tuple(self._firsts)}, jnp.arange({bounds}))"
        yield f"{', '.join(sides)} = {call}"

    def _texts(self, values: list[Any]) -> list[str]:
        return [self._variables.text(repr(x)) for x in values]

    def _named(self, nodes: list[Any], at: int) -> list[str]:
        return [self._variables.name(x, at) if x else "_" for x in nodes]


def _assigned(names: list[str], values: list[str]) -> list[str]:
    pairs = [pair for pair in zip(names, values, strict=True) if pair[0] != pair[1]]
    return [" = ".join(", ".join(side) for side in zip(*pairs, strict=True))] if pairs else []


def _tuple(texts: list[str], form: str = "({})") -> str:
    return "None" if not texts else texts[0] if len(texts) == 1 else form.format(", ".join(texts))
