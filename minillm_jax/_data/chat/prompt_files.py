"""A file of prompts: a text with one on each line, or a table with `prompt` or `messages`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.chat.prompts import conversation_ids, prompt_ids
from minillm_jax._data.read.fields import Columns, as_text, is_empty, without_nulls
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.locations import find
from minillm_jax._data.read.messages import read_tools, read_turns
from minillm_jax._data.read.tables import Row, read_rows
from minillm_jax._data.report import Report
from minillm_jax._data.text.tokenizer import Tokenizer

ADDED = ("generated", "stopped")
"""The fields that `generate` adds to each record."""


class Prompt(NamedTuple):
    record: dict[str, Any]
    ids: list[int]
    is_chat: bool


def read_prompts(name: str, words: Tokenizer, chat: bool, system: str | None) -> list[Prompt]:
    files, prompts = list(find(name).files.values()), []
    require(len(files) == 1, f"{name} must be one file of prompts; check the path.")
    for row in _rows(files[0]):
        try:
            prompts.append(_prompt(row, words, chat, system))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
    require(prompts, f"{name} has no prompts.")
    require(
        len({x.is_chat for x in prompts}) == 1, f"{name} has both texts and messages; give --chat."
    )
    return prompts


def _rows(file: DataFile) -> Iterator[Row]:
    if file.is_a_table:
        return read_rows(file)
    lines = ((number, line.removesuffix("\n")) for number, line in file.lines() if line.strip())
    return (Row(f"{file.name}, line {n}", {"prompt": line}, len(line)) for n, line in lines)


def _prompt(row: Row, words: Tokenizer, chat: bool, system: str | None) -> Prompt:
    record = row.fields()
    require(
        not record.keys() & ADDED, f"the output has the fields {' and '.join(ADDED)}; rename yours."
    )
    known = without_nulls(record) if row.has_every_field else record
    fields = [name for name in ("prompt", "messages") if not is_empty(known.get(name))]
    require(
        len(fields) == 1, f"a record needs a prompt or messages, and has {list(record)!r:.200}."
    )
    [field], own = (
        fields,
        None if is_empty(known.get("system")) else as_text(known["system"], "system"),
    )
    if field == "prompt" and not isinstance(known[field], list):
        require(chat or not own, "a system message needs --chat.")
        return Prompt(
            record, prompt_ids(as_text(known[field], field), words, chat, own or system), chat
        )
    turns, _ = read_turns(known[field], field, Columns(), row.where, Report())
    require(turns[-1]["role"] != "assistant", "the messages end with the answer; take that away.")
    tools = {} if is_empty(known.get("tools")) else {"tools": read_tools(known["tools"], "tools")}
    system = None if turns[0]["role"] == "system" else own or system
    return Prompt(record, conversation_ids(turns, words, system, tools), True)
