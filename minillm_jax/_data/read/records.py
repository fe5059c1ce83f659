"""What a row holds: a text, token ids, an example with answers to learn, or a pair of those."""

import itertools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, UInt32

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.fields import (
    FIELDS,
    MASKS,
    Columns,
    account_for,
    as_text,
    is_empty,
    structured,
    without_nulls,
)
from minillm_jax._data.read.messages import REASONING, Turn, read_tools, read_turns, text_of
from minillm_jax._data.read.pairs import shared_prompt
from minillm_jax._data.read.tables import Row
from minillm_jax._data.report import Report

Kind = Literal["text", "rows", "examples", "pairs"]
MASKED = ("examples", "pairs")

IGNORED_LABEL = -100
DESCRIPTIONS = {"text": "text", "rows": "input_ids", "examples": "a prompt or messages"}
DESCRIPTIONS["pairs"] = "chosen and rejected answers"
ANSWERS, PROMPTS = ("chosen", "rejected"), ("prompt", "conversations", "messages", "instruction")
PAIRS_PROMPTS = {"prompt", "conversations", "instruction"}


class Ids(NamedTuple):
    ids: UInt32[np.ndarray, " tokens"]
    learnt: Bool[np.ndarray, " tokens"]


class Completion(NamedTuple):
    prompt: str
    answer: str


class Conversation(NamedTuple):
    turns: list[Turn]
    learnt: list[bool]
    variables: dict[str, Any]
    """What the template gets besides the turns, such as `tools`."""
    is_alpaca: bool = False


class Pair(NamedTuple):
    chosen: Completion | Conversation
    rejected: Completion | Conversation
    prompt_turns: int = 0


Record = str | Ids | Completion | Conversation | Pair


def kind_of(record: Record) -> Kind:
    if isinstance(record, str):
        return "text"
    if isinstance(record, Pair):
        return "pairs"
    return "rows" if isinstance(record, Ids) else "examples"


def texts_of(record: Record) -> Iterator[str]:
    """Every part of it that may be rendered."""
    if isinstance(record, str | Completion):
        yield from [record] if isinstance(record, str) else record
    elif isinstance(record, Pair):
        yield from dict.fromkeys([*texts_of(record.chosen), *texts_of(record.rejected)])
    elif isinstance(record, Conversation):
        for turn in record.turns:
            yield text_of(turn)
            yield from (turn[x] for x in (REASONING[0], "name") if isinstance(turn.get(x), str))
        calls = [turn["tool_calls"] for turn in record.turns if "tool_calls" in turn]
        for value in (*calls, *record.variables.values()):
            yield json.dumps(value, ensure_ascii=False, default=str)


def record_in(row: Row, columns: Columns, report: Report) -> Record | None:
    """None for a text that is null."""
    try:
        return _Reading(row, columns, report).record()
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from None
    except RecursionError:
        raise InputError(f"{row.where}: the record is nested too deeply.") from None


class _Reading:
    """Each field is taken out as it is used, so what is left was not."""

    def __init__(self, row: Row, columns: Columns, report: Report) -> None:
        self._row, self._columns, self._report = row, columns, report
        fields, self._mapped = columns.renamed(row.fields(), FIELDS, report)
        self._left = dict(fields)

    def record(self) -> Record | None:
        record = self._form()()
        is_example = isinstance(record, Completion | Conversation | Pair)
        texts = texts_of(record) if record and is_example else None
        account_for(self._left, self._row.where, self._report, texts)
        return record

    def _form(self) -> Callable[[], Record | None]:
        forms: dict[tuple[str, ...], Callable[[], Record | None]] = {
            ANSWERS: self._pair,
            ("input_ids",): self._ids,
            ("messages",): lambda: self._conversation(*self._turns("messages")),
            ("prompt", "completion"): self._completion,
            ("text",): self._text,
            ("conversations",): lambda: self._conversation(*self._turns("conversations")),
            ("instruction", "output"): self._alpaca,
        }
        column = self._columns.text_only
        if column in self._left:
            return self._text
        there = [x for x in forms if not column and all(self._left.get(n) is not None for n in x)]
        if not all(isinstance(self._left.get(name), str | list | dict) for name in ANSWERS):
            there = [names for names in there if names != ANSWERS]  # They may be flags or counts.
        # Beside a pair, a mapped prompt is the pair's.
        mapped = self._mapped - (PAIRS_PROMPTS if ANSWERS in there else set())
        chosen = [names for names in there if mapped.intersection(names)]
        filled = [names for names in there if any(self._left[name] != "" for name in names)]
        if there:
            return forms[(chosen or filled or there)[0]]
        if "text" in self._left and not column and not self._left.keys() & set(FIELDS[1:]):
            return self._text
        null = [name for name, value in self._left.items() if value is None]
        raise InputError(
            f"there is no {column or 'text'!r} among the fields {list(self._left)!r:.300}"
            + (f", of which {null!r:.100} are null" if null else "")
            + ". A record has text, input_ids, messages, conversations, prompt and completion, "
            "instruction and output, or chosen and rejected. Map other names with --columns "
            "prompt=question "
            "completion=answer, or for the chat template instruction=question output=answer; or "
            "name a text with --text-column."
        )

    def _take(self, name: str) -> Any:
        value = self._left.pop(name, None)
        return None if is_empty(value) else value

    def _text(self) -> str | None:
        column = self._columns.text_only or "text"
        if (text := self._left.pop(column)) is None:
            self._report.note(f"A record whose {column} is null is skipped.", self._row.where)
            return None
        return as_text(text, column)

    def _completion(self) -> Completion | Conversation:
        pair = [self._left[name] for name in ("prompt", "completion")]
        if not isinstance(pair[0], list) and not all(map(_spells_messages, pair)):
            return Completion(*(as_text(self._left.pop(x), x) for x in ("prompt", "completion")))
        require(
            not isinstance(pair[1], str) or pair[1].lstrip().startswith("["),
            "prompt and completion must both be strings, or both be lists of messages.",
        )
        (asked, _), (answers, learnt) = self._turns("prompt"), self._turns("completion")
        return self._conversation(asked + answers, [False] * len(asked) + learnt)

    def _pair(self) -> Pair:
        field = next((x for x in PROMPTS if not is_empty(self._left.get(x))), None)
        if field == "instruction":
            answers = [self._left.pop(name) for name in ANSWERS]
            shared, both = self._left, []
            for answer in answers:
                self._left = shared | {"output": answer}
                both.append(self._alpaca())
            return Pair(both[0], both[1], len(both[0].turns) - 1)
        if any(_are_messages(self._left.get(name)) for name in (*ANSWERS, *PROMPTS)):
            return self._pair_of_conversations(field)
        texts = [as_text(self._left.pop(name), name) for name in ANSWERS]
        prompt = as_text(self._left.pop(field), field) if field else shared_prompt(*texts)
        start = 0 if field else len(prompt)
        return Pair(Completion(prompt, texts[0][start:]), Completion(prompt, texts[1][start:]))

    def _pair_of_conversations(self, field: str | None) -> Pair:
        chosen, rejected = (self._as_turns(name, "assistant") for name in ANSWERS)
        is_stated = field == "prompt" and _are_messages(self._left[field])
        if field and (
            chosen[0]["role"] == "assistant" or (is_stated and self._peek(field)[0] != chosen[0])
        ):
            asked = self._as_turns(field, "user")
        else:  # Each is the whole conversation.
            same = itertools.takewhile(bool, map(operator.eq, chosen[:-1], rejected[:-1]))
            asked = chosen[: len(list(same))]
            require(asked, "chosen and rejected begin differently, and there is no prompt.")
            for name in [x for x in PROMPTS if _are_messages(self._left.get(x))]:
                if self._peek(name) in (asked, chosen):  # It only repeats them.
                    del self._left[name]
            chosen, rejected = chosen[len(asked) :], rejected[len(asked) :]
        start = self._conversation(asked, [False] * len(asked))
        first, second = (
            Conversation(start.turns + x, start.learnt + [True] * len(x), start.variables)
            for x in (chosen, rejected)
        )
        return Pair(first, second, len(start.turns))

    def _as_turns(self, field: str, role: str) -> list[Turn]:
        """A text is one turn of that role."""
        value = self._left[field]
        if not _are_messages(value):
            value = {"role": role, "content": as_text(value, field)}
        self._left[field] = [value] if isinstance(value, dict) else value
        return self._turns(field)[0]

    def _peek(self, field: str) -> list[Turn]:
        value = self._left[field]
        turns = self._as_turns(field, "user")
        self._left[field] = value
        return turns

    def _alpaca(self) -> Conversation:
        asked = [as_text(self._take(name) or "", name) for name in ("instruction", "input")]
        history = structured(self._take("history") or [], "history")
        require(
            isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history),
            "history must be a list of [instruction, output] pairs.",
        )
        pairs = [*history, ["\n\n".join(filter(None, asked)), self._left.pop("output")]]
        turns = [
            {"role": role, "content": as_text(text, name)}
            for pair in pairs
            for role, name, text in zip(
                ("user", "assistant"), ("history", "output"), pair, strict=True
            )
        ]
        return self._conversation(turns, [False, True] * len(pairs))._replace(is_alpaca=True)

    def _turns(self, field: str) -> tuple[list[Turn], list[bool]]:
        value = self._unpadded(self._left.pop(field), field)
        return read_turns(value, field, self._columns, self._row.where, self._report)

    def _conversation(self, turns: list[Turn], learnt: list[bool]) -> Conversation:
        if turns[0]["role"] != "system" and (system := self._take("system")):
            turns = [{"role": "system", "content": as_text(system, "system")}, *turns]
            learnt = [False, *learnt]
        options = structured(self._take("chat_template_kwargs") or {}, "chat_template_kwargs")
        require(isinstance(options, dict), "chat_template_kwargs must be an object.")
        variables = dict(self._unpadded(options, "chat_template_kwargs"))
        for name in ("tools", "documents"):
            if (value := self._left.pop(name, None)) not in (None, ""):
                variables[name] = read_tools(self._unpadded(value, name), name)
        if not variables.get("tools") and (functions := self._take("functions")):
            listed = read_tools(self._unpadded(functions, "functions"), "functions")
            variables["tools"] = [{"type": "function", "function": x} for x in listed]
        return Conversation(turns, learnt, variables)

    def _unpadded(self, value: Any, field: str) -> Any:
        if not self._row.has_every_field:
            return value
        cleaned = without_nulls(value)
        arguments = _arguments_in(value, field)
        if arguments != _arguments_in(cleaned, field) or _has_whole_floats(arguments):
            self._report.note(
                "Nulls in tools and their arguments are dropped, since Arrow and Parquet add them "
                "for absent keys. They may also have reordered keys, or made 1.0 of 1. To keep "
                "tools and arguments as they were, store them as JSON strings.",
                self._row.where,
            )
        return cleaned

    def _ids(self) -> Ids:
        ids = self._numbers("input_ids", None)
        require(ids.dtype.kind == "i" or not ids.size, "input_ids must be a list of whole numbers.")
        real, learnt = slice(None), np.ones(len(ids), bool)
        if self._left.get("attention_mask") not in (None, ""):
            places = np.flatnonzero(self._switches("attention_mask", len(ids)))
            real = slice(places[0], places[-1] + 1) if places.size else slice(0)
            require(
                len(ids[real]) == len(places),
                "attention_mask must have 0 only for padding at the ends; to leave a token out of "
                "the loss, use labels or loss_mask.",
            )
        for name in MASKS:
            if self._left.get(name) not in (None, ""):
                learnt &= self._switches(name, len(ids))
        if _is_list(self._left.get("labels")):
            labels = self._numbers("labels", len(ids))
            learnt &= labels != IGNORED_LABEL
            # The first token is never a target, so its label does not matter.
            require(
                ((labels == ids) | (labels == IGNORED_LABEL))[real][1:].all(),
                f"labels differ from input_ids. Each must be the id at its own place, not shifted, "
                f"or {IGNORED_LABEL} for one that is not learnt.",
            )
        for extreme in (ids[real].min(initial=0), ids[real].max(initial=0)):
            require(0 <= extreme < 2**31, f"the token id {extreme} is outside any vocabulary.")
        return Ids(ids[real].astype(np.uint32), learnt[real])

    def _numbers(self, name: str, length: int | None) -> np.ndarray:
        values = structured(self._left.pop(name), name)
        types = set(map(type, values)) if isinstance(values, list) else {str}
        require(
            types <= ({int, bool, float} if length is not None else {int}),
            f"{name} must be a list of whole numbers.",
        )
        require(
            length in (None, len(values)),
            f"{name} has {len(values)} values, and input_ids {length}.",
        )
        return np.array(values)

    def _switches(self, name: str, length: int) -> Bool[np.ndarray, " tokens"]:
        values = self._numbers(name, length)
        require(((values == 0) | (values == 1)).all(), f"{name} must be a list of 0 and 1.")
        return values == 1


def _are_messages(value: Any) -> bool:
    return (isinstance(value, list | dict) and bool(value)) or _spells_messages(value)


def _spells_messages(value: Any) -> bool:
    """As a cell of a CSV file does."""
    return isinstance(value, str) and value.startswith(('[{"role"', "[{'role'", '[{"content"'))


def _arguments_in(value: Any, field: str) -> Any:
    """The parts of a field in which a null would be rendered."""
    if field in ("tools", "functions"):
        return value
    turns = [x for x in value if isinstance(x, dict)] if isinstance(value, list) else []
    calls = [call for x in turns for call in x.get("tool_calls") or () if isinstance(call, dict)]
    return [f.get("arguments") for x in calls if isinstance(f := x.get("function") or x, dict)]


def _has_whole_floats(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_whole_floats, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and value.is_integer()


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
