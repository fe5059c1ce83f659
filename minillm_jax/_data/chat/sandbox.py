"""The process that renders chat templates, which come with anyone's model.

Jinja's sandbox keeps a template from files and code, but not from looping or filling the memory.
The system's limits on a process do that.
"""

import contextlib
import datetime
import functools
import json
import os
import pickle
import resource
import secrets
import signal
import sys
from collections.abc import Iterator
from typing import Any

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

# Each limit has a fixed part, and a part for each byte of the template and the messages.
SECONDS, SECONDS_A_BYTE = 5, 5e-6
CHARACTERS, CHARACTERS_A_BYTE = 2**22, 16
MEMORY, MEMORY_A_BYTE = 2**28, 100

BORDER = f"border-{secrets.token_hex(8)}"


class _GenerationMarkers(jinja2.ext.Extension):
    """Accepts `{% generation %}` blocks. Answers are found the same way with or without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(16)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationMarkers, jinja2.ext.loopcontrols],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = datetime.datetime.now().strftime
    tree = environment.parse(source)
    tree.body = list(_with_borders(tree.body))
    return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]


def _with_borders(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """Only where text goes straight to the output, so that no filter or macro can see them."""

    def border() -> nodes.Node:
        return nodes.Output([nodes.TemplateData(BORDER)], lineno=1)

    for node in body:
        if isinstance(node, nodes.If | nodes.With):
            for branch in (node, *getattr(node, "elif_", ())):
                branch.body = list(_with_borders(branch.body))
            if isinstance(node, nodes.If):
                node.else_ = list(_with_borders(node.else_))
        yield node
        if isinstance(node, nodes.For) and not node.recursive:
            node.body = [border(), *node.body]
            yield border()


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _answer(request: bytes) -> tuple[str, Any]:
    rounds: list[list[str]] = [[]]
    room = CHARACTERS + CHARACTERS_A_BYTE * len(request)
    try:
        source, variables = pickle.loads(request)
        for text in _compiled(source).generate(variables):
            rounds.append([]) if text == BORDER else rounds[-1].append(text)
            if (room := room - len(text)) < 0:
                return "refused", "is past the limit on its output"
        return "rendered", list(map("".join, rounds))
    except jinja2.TemplateSyntaxError as error:
        return "refused", f"is wrong in line {error.lineno} ({error.message})"
    except MemoryError:
        return "refused", "is past the limit on its memory"
    except Exception as error:  # A template can raise nearly anything.
        return "failed", str(error)[:1000] or type(error).__name__


def _serve() -> None:
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while request := pickle.load(sys.stdin.buffer):
            memory = MEMORY + MEMORY_A_BYTE * len(request)
            resource.setrlimit(resource.RLIMIT_DATA, (min(memory, most % 2**64), most))
            signal.setitimer(signal.ITIMER_PROF, SECONDS + SECONDS_A_BYTE * len(request))  # Fatal.
            answer = _answer(request)
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # An orderly exit would try to flush a pipe that is gone.


if __name__ == "__main__":
    _serve()
