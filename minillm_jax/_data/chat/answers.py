"""Where each answer lies in a rendered conversation, from two renderings of it.

Templates rewrite a turn once others follow it, so the first few messages do not render to the
start of the text. Instead the whole is rendered again with a placeholder for every answer. That
shows what the template puts around each, in the same round of the same loop.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.chat.template import ChatTemplate, Messages, TemplateFailed
from minillm_jax._data.read.messages import functions_of
from minillm_jax._data.text.tokenizer import Tokenizer

Span = tuple[int, int]

# Private-use characters, which no template adds or trims. `tojson` may escape them.
PLACEHOLDER = re.compile(r"(?:\ue000|\\ue000)turn-(\d+)(?:\ue001|\\ue001)")
QUESTION = {"role": "user", "content": "?"}


class _Frame(NamedTuple):
    """What the template puts around every answer."""

    header: str
    """What it adds to a prompt. The model writes all that follows."""
    ending: str
    """What follows the last answer."""


def placeholder(turn: int) -> str:
    return f"\ue000turn-{turn}\ue001"


class AnswerFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._frames: dict[str, _Frame] = {}

    def __call__(
        self, turns: Messages, variables: Mapping[str, Any]
    ) -> tuple[str, dict[int, Span]]:
        """The text, and the span of each assistant turn with its end-of-turn token."""
        rounds = self.template.rounds(turns, variables)
        text, answers = (
            "".join(rounds),
            [i for i, x in enumerate(turns) if x["role"] == "assistant"],
        )
        if not answers:
            return text, {}
        frame = self._frame(turns[: answers[0]], variables)
        marked = self._marked(turns, variables, frame)
        if len(marked) != len(rounds):
            rounds, marked = [text], ["".join(marked)]
        spans, at = dict[int, Span](), 0
        for real, outline in zip(rounds, marked, strict=True):
            spans |= dict(self._spans_in(text, (at, at := at + len(real)), outline, frame))
        require(
            len(spans) == len(answers),
            "The chat template leaves out an assistant turn; use one that shows all.",
        )
        return text, spans

    def _frame(self, opening: Messages, variables: Mapping[str, Any]) -> _Frame:
        options = {name: bool(x) if isinstance(x, list) else x for name, x in variables.items()}
        key = repr((options, [turn["role"] for turn in opening]))
        if key not in self._frames:
            render, header, ending = self.template.render, "", ""
            with contextlib.suppress(TemplateFailed):
                answer = {"role": "assistant", "content": placeholder(0)}
                ending = render([*opening, answer], variables).partition(placeholder(0))[2]
                plain, prompt = (render(opening, variables, x) for x in (False, True))
                header = prompt[len(commonprefix([plain, prompt])) :]
            self._frames[key] = _Frame(header, ending)
        return self._frames[key]

    def _marked(self, turns: Messages, variables: Mapping[str, Any], frame: _Frame) -> list[str]:
        def marked(keep_calls: bool) -> list[Mapping[str, Any]]:
            return [
                _stand_in(turn, placeholder(at), keep_calls)
                if turn["role"] == "assistant"
                else turn
                for at, turn in enumerate(turns)
            ]

        with contextlib.suppress(TemplateFailed):
            return self.template.rounds(marked(keep_calls=False), variables)
        # It wants a call before each result. So only a call's name and arguments can stand for
        # it, and all the rest of that round belongs to the call as well.
        calls = {at for at, turn in enumerate(turns) if "tool_calls" in turn}
        rounds = self.template.rounds(marked(keep_calls=True), variables)
        return [
            frame.header + found[0] + frame.ending
            if (found := PLACEHOLDER.search(text)) and int(found[1]) in calls
            else text
            for text in _first_marks_only(rounds)
        ]

    def _spans_in(
        self, text: str, place: Span, outline: str, frame: _Frame
    ) -> Iterator[tuple[int, Span]]:
        """Yields the answers of one round, which mostly has one answer or none."""
        (at, last), (before, *parts) = place, PLACEHOLDER.split(outline)
        answers = [(int(turn), after) for turn, after in zip(parts[::2], parts[1::2], strict=True)]
        # An answer that is rendered twice runs from its first place to its last.
        answers = list(dict(answers).items())
        for number, (turn, after) in enumerate(answers, 1):
            start = at + len(commonprefix([before, text[at : min(at + len(before), last)]]))
            if frame.header and (found := text.rfind(frame.header, at, start)) >= 0:
                start = found + len(frame.header)
            if number == len(answers):
                yield turn, (start, self._end(text, start, last, after, frame))
                return
            at, before = text.find(after, start, last), after
            if at < 0:
                raise InputError(
                    "The answers cannot be told from the other turns, since the chat template "
                    "words those by what was answered; give it a loop with a round for each turn."
                )
            closing = self._end_of_turn(commonprefix([after, frame.ending]))
            yield turn, (start, at + (self._with_eos(closing) if closing else 0))

    def _end(self, text: str, start: int, last: int, after: str, frame: _Frame) -> int:
        """`after` is what follows the placeholder, up to the round's end at `last`."""
        if closing := self._end_of_turn(after):
            if text.endswith(tail := after[self._with_eos(closing) :], start, last):
                return last - len(tail)
            tokens = self.template.tokenizer.added_tokens.finditer(text, start, last)
            return max((token.end() for token in tokens), default=last)
        # The turn is closed by the next round or after the loop, or by no token at all.
        end = last - len(after) if text.endswith(after, start, last) else last
        shared = commonprefix([frame.ending, text[end : end + len(frame.ending)]])
        closing = self._end_of_turn(shared)
        return end + (closing.end() if closing else len(shared))

    def _with_eos(self, closing: re.Match[str]) -> int:
        """Where a turn ends that is closed by some tokens in a row, of which the last is EOS."""
        words, token = self.template.tokenizer, closing
        while words.backend.token_to_id(token[0]) not in words.eos_ids:
            if (following := words.added_tokens.match(closing.string, token.end())) is None:
                return closing.end()
            token = following
        return token.end()

    def _end_of_turn(self, closing: str) -> re.Match[str] | None:
        return _end_of_turn(self.template.tokenizer, closing)


def end_of_turn_ids(tokenizer: Tokenizer) -> list[int]:
    """The token that closes an answer, if the template has one."""
    turns = [QUESTION, {"role": "assistant", "content": placeholder(0)}]
    try:
        text, spans = AnswerFinder(ChatTemplate(tokenizer))(turns, {})
    except InputError:
        return []
    found = _end_of_turn(tokenizer, text[: spans[1][1]].partition(placeholder(0))[2])
    return tokenizer.encode(found[0])[-1:] if found else []


def _end_of_turn(tokenizer: Tokenizer, closing: str) -> re.Match[str] | None:
    return tokenizer.special_tokens.search(closing) or tokenizer.added_tokens.search(closing)


def _first_marks_only(rounds: list[str]) -> Iterator[str]:
    """A tool's result may repeat the name of the call."""
    seen: set[str] = set()
    for text in rounds:
        yield PLACEHOLDER.sub(lambda found: "" if found[1] in seen else found[0], text)
        seen.update(PLACEHOLDER.findall(text))


def _stand_in(turn: Mapping[str, Any], mark: str, keep_calls: bool) -> Mapping[str, Any]:
    if keep_calls and "tool_calls" in turn:
        function, arguments = functions_of(dict(turn))[0], {"mark": mark}
        spelt = isinstance(function.get("arguments"), str) and json.dumps(arguments)
        function = function | {"name": mark, "arguments": spelt or arguments}
        call = turn["tool_calls"][0]
        return {
            **turn,
            "tool_calls": [call | ({"function": function} if "function" in call else function)],
        }
    kept = {name: x for name, x in turn.items() if name in ("role", "name")}
    is_parts = isinstance(turn.get("content"), list)
    return kept | {"content": [{"type": "text", "text": mark}] if is_parts else mark}
