"""Chat templates, rendered as transformers renders them."""

import datetime
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, require

Messages = Sequence[Mapping[str, Any]]

BORDER = f"border-{secrets.token_hex(8)}"


class TemplateFailed(InputError):
    """On these messages. It may take others."""


class _GenerationMarkers(jinja2.ext.Extension):
    """Accepts `{% generation %}` blocks. Answers are found the same way with or without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, with_tools: bool = False) -> None:
        named, self.tokenizer = tokenizer.chat_templates, tokenizer
        require(named, "The tokenizer has no chat template; give one with --chat-template.")
        name = "tool_use" if with_tools and "tool_use" in named else "default"
        require(
            name in named,
            f"The tokenizer's chat templates ({', '.join(named)}) have no default; give one with "
            "--chat-template.",
        )
        self.source = named[name]
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationMarkers, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = datetime.datetime.now().strftime
        try:
            tree = environment.parse(self.source)
            tree.body = list(_with_borders(tree.body))
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template, line {error.lineno}: {error.message}") from None

    def render(self, messages: Messages, variables: Mapping[str, Any], prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant is about to speak."""
        return "".join(self.rounds(messages, variables, prompt))

    def rounds(
        self, messages: Messages, variables: Mapping[str, Any], prompt: bool = False
    ) -> list[str]:
        """The text, cut before each round of an outermost loop, and after each such loop."""
        known = {"tools": None, "documents": None, **self.tokenizer.named_tokens, **variables}
        rounds: list[list[str]] = [[]]
        try:
            for text in self._template.generate(
                known | {"messages": messages, "add_generation_prompt": prompt}
            ):
                rounds.append([]) if text == BORDER else rounds[-1].append(text)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise TemplateFailed(f"The chat template fails on these messages ({error}).") from None
        return list(map("".join, rounds))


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
