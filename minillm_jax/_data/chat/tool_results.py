"""Keeps a tool's result out of the loss, where a template sets it inside the turn that called."""

import contextlib
import functools
from os.path import commonprefix
from typing import Any, NamedTuple

from minillm_jax._base.errors import InputError
from minillm_jax._data.chat.answers import QUESTION, AnswerFinder, Span
from minillm_jax._data.read.messages import Turn, text_of

RESULT, CONTENT = "result\ue002", "content\ue002"
CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}


class _Nesting(NamedTuple):
    opener: str | None
    """The token at which the results begin."""
    ends_the_call: bool
    """Whether the model writes that token itself, to ask for them."""
    content_follows: bool


def own_parts(
    finder: AnswerFinder, turns: list[Turn], at: int, text: str, span: Span
) -> list[Span]:
    """The parts of the answer `turns[at]` that the model itself writes."""
    has_results = "tool_calls" in turns[at] and any(
        x["role"] == "tool" for x in turns[at + 1 : at + 2]
    )
    if not has_results or (nesting := _nesting(finder)) is None:
        return [span]
    (start, end), opener = span, nesting.opener
    if opener is None or (cut := text.find(opener, start, end)) < 0:
        raise InputError(
            "The chat template puts a tool's result inside the answer, with no token before it, so "
            "the result would be learnt; use a template that sets it apart."
        )
    parts, content = (
        [(start, cut + len(opener) * nesting.ends_the_call)],
        text_of(turns[at]).strip(),
    )
    if content and nesting.content_follows and (resumed := text.rfind(content, cut, end)) >= 0:
        parts.append((resumed, end))
    return parts


@functools.lru_cache(8)
def _nesting(finder: AnswerFinder) -> _Nesting | None:
    def answer(content: str, *more: dict[str, Any]) -> str:
        call = {"role": "assistant", "content": content, "tool_calls": [CALL]}
        text, spans = finder([QUESTION, call, *more], {})
        return text[slice(*spans[1])]

    result = {"role": "tool", "name": "f", "tool_call_id": CALL["id"], "content": RESULT}
    answered = ""
    with contextlib.suppress(InputError):
        answered = answer("", result)
    if RESULT not in answered:
        return None
    alone, tokens = answer(""), finder.template.tokenizer.added_tokens
    follows = CONTENT in answer(CONTENT, result).partition(RESULT)[2]
    before = [*tokens.finditer(answered, 0, answered.find(RESULT))]
    if closing := [token for token in before if answered[: token.end()] == alone]:
        return _Nesting(closing[0][0], True, follows)
    shared = len(commonprefix([alone, answered]))
    return _Nesting(next((x[0] for x in before if x.end() > shared), None), False, follows)
