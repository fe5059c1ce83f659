"""Chat templates, rendered as transformers renders them, and where the assistant's turns lie."""

import datetime
import json
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, require

Messages = Sequence[Mapping[str, Any]]
Span = tuple[int, int]

PLACEHOLDER = "\ue000turn\ue001"  # Private-use characters, which no template adds or trims.


class _GenerationMarkers(jinja2.ext.Extension):
    """Accepts `{% generation %}` blocks. Turns are found the same way with or without them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.chat_template
        if source is None:
            raise InputError("The tokenizer has no chat template; give one with --chat-template.")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationMarkers, jinja2.ext.loopcontrols],
        )
        # Jinja's own tojson escapes HTML.
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **({"ensure_ascii": False} | options)
        )
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = datetime.datetime.now().strftime
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template, line {error.lineno}: {error.message}") from None
        self._tokenizer = tokenizer

    def render(self, messages: Messages, *, prompt: bool = False, tools: Any = None) -> str:
        """With `prompt`, the text ends where the assistant is about to speak."""
        try:
            return self._template.render(
                messages=messages,
                add_generation_prompt=prompt,
                tools=tools,
                documents=None,
                **self._tokenizer.named_tokens,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template fails on these messages ({error}).") from None

    def with_answers(
        self, messages: Messages, first: int = 0, tools: Any = None
    ) -> tuple[str, list[Span]]:
        """The text, and the span of each assistant turn from `first` on, end-of-turn included."""
        text = self.render(messages, tools=tools)
        turns = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        return text, [self._span(text, messages, turn, tools) for turn in turns]

    def end_of_turn_ids(self) -> list[int]:
        """The special token that closes an answer, if the template has one."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]
        found = self._tokenizer.special_tokens.search(self.render(turns).partition(PLACEHOLDER)[2])
        return self._tokenizer.encode(found[0])[-1:] if found else []

    def _span(self, text: str, messages: Messages, turn: int, tools: Any) -> Span:
        # Some templates rewrite a turn once others follow it, so rendering the first few messages
        # does not give the start of the text. Rendering all, with a placeholder, shows the place.
        marked = [*messages[:turn], {"role": "assistant", "content": PLACEHOLDER}]
        whole = self.render([*marked, *messages[turn + 1 :]], tools=tools)
        before, found, after = whole.partition(PLACEHOLDER)
        require(found, "The chat template leaves out an assistant turn; use one that shows all.")
        start = len(commonprefix([before, text]))
        prompt = self.render(messages[:turn], prompt=True, tools=tools) if turn else ""
        if (
            prompt
            and text.startswith(prompt)
            and prompt != self.render(messages[:turn], tools=tools)
        ):
            start = min(start, len(prompt))  # The model writes all that follows the prompt.
        end = len(text) - len(commonprefix([after[::-1], text[start:][::-1]]))
        closing = self.render(marked, tools=tools).partition(PLACEHOLDER)[2]
        closing = commonprefix([closing, text[end:]])
        end_of_turn = self._tokenizer.special_tokens.search(closing)
        return start, end + (end_of_turn.end() if end_of_turn else len(closing))


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
