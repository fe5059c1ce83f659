"""A conversation to its text and its answers, with a notice for whatever does not get there."""

import json
import re
from collections.abc import Iterator
from typing import Any

from minillm_jax._data.chat.answers import AnswerFinder, Span, placeholder
from minillm_jax._data.chat.template import ChatTemplate, TemplateFailed
from minillm_jax._data.chat.tool_results import own_parts
from minillm_jax._data.read.fields import DESCRIPTIVE, is_empty, structured
from minillm_jax._data.read.messages import REASONING, TOOLS, Turn, functions_of, has_parts, text_of
from minillm_jax._data.read.records import Conversation
from minillm_jax._data.report import Report
from minillm_jax._data.text.tokenizer import Tokenizer

WORD = re.compile(r"\w+")
MARKUP = re.compile(r"</?think(ing)?>")


class Conversations:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._finders: dict[bool, AnswerFinder] = {}
        self._takes_parts: dict[tuple[bool, str], bool] = {}

    def __call__(self, record: Conversation, where: str, report: Report) -> tuple[str, list[Span]]:
        finder, turns = self._prepared(record)
        text, spans = finder(turns, record.variables)
        for part in _left_out(turns, record.variables, finder.template, text, spans):
            report.note(f"The chat template leaves out {part}.", where)
        learnt = [at for at in spans if record.learnt[at]]
        return text, [x for at in learnt for x in own_parts(finder, turns, at, text, spans[at])]

    def prompt(self, record: Conversation, length: int) -> str:
        """Its first turns, up to where the assistant speaks."""
        finder, turns = self._prepared(record)
        return finder.template.render(turns[:length], record.variables, prompt=True)

    def _prepared(self, record: Conversation) -> tuple[AnswerFinder, list[Turn]]:
        with_tools = record.variables.get("tools") is not None
        if with_tools not in self._finders:
            self._finders[with_tools] = AnswerFinder(ChatTemplate(self._tokenizer, with_tools))
        finder = self._finders[with_tools]
        turns = self._with_content_it_takes(record, with_tools)
        return finder, _with_arguments_it_takes(turns, record.variables, finder.template)

    def _with_content_it_takes(self, record: Conversation, with_tools: bool) -> list[Turn]:
        """Parts are joined for a template that would print the list."""
        joined = [x | {"content": text_of(x)} if has_parts(x) else x for x in record.turns]
        turns, marks = list(joined), [placeholder(0), placeholder(1)]
        for at, turn in enumerate(record.turns):
            if not has_parts(turn):
                continue
            if (key := (with_tools, turn["role"])) not in self._takes_parts:
                trial = turn | {"content": [{"type": "text", "text": mark} for mark in marks]}
                try:
                    render = self._finders[with_tools].template.render
                    text = render([*joined[:at], trial, *joined[at + 1 :]], record.variables)
                except TemplateFailed:
                    text = ""
                between = text.partition(marks[0])[2].partition(marks[1])
                self._takes_parts[key] = bool(between[1]) and "type" not in between[0]
            turns[at] = turn if self._takes_parts[key] else joined[at]
        return turns


def _with_arguments_it_takes(
    turns: list[Turn], variables: dict[str, Any], template: ChatTemplate
) -> list[Turn]:
    """OpenAI keeps them as a JSON string, which most templates would encode a second time."""
    given = [function.get("arguments") for turn in turns for function in functions_of(turn)]
    spelt = max((x for x in given if isinstance(x, str)), key=len, default=None)
    if spelt is None:
        return turns
    try:
        text = template.render(turns, variables)
    except TemplateFailed:
        text = ""
    if spelt and spelt in text and json.dumps(spelt, ensure_ascii=False) not in text:
        return turns

    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        if call.get("function"):
            return call | {"function": parsed(call["function"])}
        if not isinstance(call.get("arguments"), str):
            return call
        return call | {"arguments": structured(call["arguments"] or "{}", "a call's arguments")}

    return [
        turn | {"tool_calls": list(map(parsed, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _left_out(
    turns: list[Turn],
    variables: dict[str, Any],
    template: ChatTemplate,
    text: str,
    spans: dict[int, Span],
) -> list[str]:
    lost, start, upcoming = [], 0, iter([*spans.values(), (len(text), len(text))])
    answer = next(upcoming)
    for at, turn in enumerate(turns):
        is_answer = at in spans
        own = text[slice(*answer) if is_answer else slice(start, answer[0])]
        for part, value in _parts(turn, template):
            # A template may move what is not an answer, as some do a system message.
            in_place = is_answer and not part.startswith("a message's")
            if (
                part not in lost
                and not _shows(own, value)
                and (in_place or not _shows(text, value))
            ):
                lost.append(part)
        if is_answer:
            start, answer = answer[1], next(upcoming)
    for name, value in variables.items():
        if name == "tools":
            value = [(tool.get("function") or tool).get("name") for tool in value or ()]
        if not (_shows(text, value) if name in ("tools", "documents") else name in template.source):
            lost.append(f"the record's {name}")
    return lost


def _parts(turn: Turn, template: ChatTemplate) -> Iterator[tuple[str, Any]]:
    content = turn.get("content", "")
    texts = [part["text"] for part in content] if has_parts(turn) else [text_of(turn)]
    if any(map(MARKUP.search, texts)):
        yield "reasoning between <think> tags", [MARKUP.sub(" ", x) for x in texts]
    else:
        yield f"some of the content of a turn of the role {turn['role']}", texts
    yield "an answer's reasoning", [turn[name] for name in REASONING if name in turn]
    yield "a tool call", [[x.get("name"), x.get("arguments")] for x in functions_of(turn)]
    for name in turn.keys() - {"role", "content", "tool_calls", *REASONING}:
        is_named = re.search(rf"""[.'"]{re.escape(name)}\b""", template.source)
        names_a_tool = name == "name" and turn["role"] in TOOLS
        if is_empty(turn[name]) or DESCRIPTIVE.fullmatch(name) or names_a_tool:
            continue
        if not is_named or isinstance(turn[name], str):
            yield f"a message's {name!r:.40}", turn[name] if is_named else placeholder(0)


def _shows(text: str, value: Any) -> bool:
    """Whether every string in `value` is there, be it trimmed, escaped or set out anew."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return all(_shows(text, item) for item in items)
    if not isinstance(value, str) or value.strip() in text:
        return True
    if any(json.dumps(value.strip(), ensure_ascii=x)[1:-1] in text for x in (False, True)):
        return True
    at = 0
    for word in WORD.findall(value) or [value]:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
