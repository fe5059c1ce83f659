"""What a record holds: text, token ids, or an example with answers to learn."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from minillm_jax._data.chat import Messages
from minillm_jax._data.files import has_rows, read_blocks, read_rows
from minillm_jax._errors import InputError, require

Kind = Literal["text", "rows", "examples"]
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class Document(NamedTuple):
    blocks: Iterable[str]


class Completion(NamedTuple):
    prompt: str
    answer: str


class Conversation(NamedTuple):
    messages: Messages
    first_answer: int = 0
    tools: Any = None


Record = Document | np.ndarray | Completion | Conversation
Located = tuple[str, Record]

_DESCRIPTIONS = {"text": "text", "rows": "input_ids", "examples": "a prompt or messages"}


def kind_of(record: Record) -> Kind:
    if isinstance(record, Document):
        return "text"
    return "rows" if isinstance(record, np.ndarray) else "examples"


def read_records(files: Sequence[Path], text_column: str | None) -> Iterator[Located]:
    """Each record with where it stands. All must be of one kind."""
    require(
        text_column is None or any(map(has_rows, files)),
        f"--text-column picks a field of JSON Lines or Parquet, but {files[0]} is plain text; "
        "save a table in one of those forms.",
    )
    first: tuple[str, Kind] | None = None
    for path in files:
        for where, record in _records_in(path, text_column):
            first = first or (where, kind_of(record))
            if kind_of(record) != first[1]:
                raise InputError(
                    f"{where} holds {_DESCRIPTIONS[kind_of(record)]}, but {first[0]} holds "
                    f"{_DESCRIPTIONS[first[1]]}; name files of one kind."
                )
            yield where, record


def texts_of(record: Record) -> Iterable[str]:
    if isinstance(record, Conversation):
        return [message.get("content") or "" for message in record.messages]
    return record.blocks if isinstance(record, Document) else [str(text) for text in record]


def _records_in(path: Path, text_column: str | None) -> Iterator[Located]:
    if not has_rows(path):
        yield str(path), Document(read_blocks(path))
        return
    for where, row in read_rows(path, text_column):
        try:
            yield where, _record(row, text_column)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def _record(row: dict[str, Any], text_column: str | None) -> Record:
    if text_column is None:
        if row.get("input_ids") is not None:
            return _unpadded(_token_ids(row["input_ids"]), row)
        if row.get("messages") is not None:
            return Conversation(_messages(row["messages"]), 0, row.get("tools"))
        if "prompt" in row and "completion" in row:
            if not isinstance(row["prompt"], list):
                return Completion(
                    _text(row["prompt"], "prompt"), _text(row["completion"], "completion")
                )
            asked, answered = _messages(row["prompt"]), _messages(row["completion"])
            return Conversation([*asked, *answered], len(asked), row.get("tools"))
    column = text_column or "text"
    if column not in row:
        raise InputError(
            f"there is no {column!r} among the fields {list(row)}. A record has text, input_ids, "
            "messages, or prompt and completion; name another text field with --text-column."
        )
    return Document([_text(row[column], column)])


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{field} is {value!r:.40}, not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{field} holds half of a surrogate pair, which is not text.") from None
    return value


def _token_ids(ids: Any) -> np.ndarray:
    require(
        isinstance(ids, list) and set(map(type, ids)) <= {int},
        "input_ids must be a list of whole numbers.",
    )
    for extreme in (min(ids, default=0), max(ids, default=0)):
        require(0 <= extreme < 2**31, f"the token id {extreme} is outside any vocabulary.")
    return np.array(ids, np.uint32)


def _unpadded(ids: np.ndarray, row: dict[str, Any]) -> np.ndarray:
    """Hugging Face's rows can come with padding, and with labels of their own."""
    mask, labels, real = row.get("attention_mask"), row.get("labels"), slice(None)
    if mask is not None:
        require(
            isinstance(mask, list) and set(map(type, mask)) <= {int, bool},
            "attention_mask must be a list of 0 and 1.",
        )
        start, count = (mask.index(1), mask.count(1)) if 1 in mask else (0, 0)
        require(
            len(mask) == len(ids) and all(mask[start : start + count]) and set(mask) <= {0, 1},
            "attention_mask must be as long as input_ids, with 0 only for padding at the ends.",
        )
        real = slice(start, start + count)
    # The first token is never a target, so its label does not matter.
    require(
        not isinstance(labels, list) or labels[real][1:] == ids[real][1:].tolist(),
        "labels differ from input_ids, but all of a row is learnt; remove them, or to learn only "
        "answers give prompt and completion, or messages.",
    )
    return ids[real]


def _messages(value: Any) -> Messages:
    require(
        isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value),
        'messages must be a list such as [{"role": "user", "content": "Hello"}].',
    )
    # Parquet gives every message every field, with null for those that it lacks.
    turns = [{key: field for key, field in turn.items() if field is not None} for turn in value]
    for turn in turns:
        require(turn.get("role") in ROLES, f"the role {turn.get('role')!r} is not one of {ROLES}.")
        _text(turn.get("content", "" if "tool_calls" in turn else None), "a message's content")
    return turns
