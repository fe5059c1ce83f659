"""The records of a JSON file that is not JSON Lines, read one at a time."""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.files import LONGEST_RECORD, DataFile, too_long

FILLED = re.compile(r"[^\s\ufeff]")
LONGEST_TOKEN = 16  # A fault this near the end may be a number or a word that is cut short.


class Value(NamedTuple):
    content: Any
    size: int
    is_in_an_array: bool


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = collections.Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name!r} is there twice")
    return fields


def json_values(file: DataFile) -> Iterator[Value]:
    """The items of its arrays, and its other values whole."""
    reader = _Reader(file)
    while reader.peek():
        if not reader.take("["):
            yield Value(*reader.value(), False)
        elif not reader.take("]"):
            yield Value(*reader.value(), True)
            while reader.take(","):
                yield Value(*reader.value(), True)
            if not reader.take("]"):
                raise reader.fault("Expecting ',' delimiter")


class _Reader:
    def __init__(self, file: DataFile) -> None:
        self._name, self._blocks = file.name, file.blocks()
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=without_repeats)

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while not (found := FILLED.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> tuple[Any, int]:
        """With its size."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if (is_open or len(self._text) - error.pos < LONGEST_TOKEN) and self._read_more():
                    continue
                raise self.fault(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self.fault(error) from None
            size, self._at = end - self._at, end
            return value, size

    def fault(self, cause: object, at: int | None = None) -> InputError:
        return InputError(f"{self._place(at)}: not a JSON object or array ({cause}).")

    def _place(self, at: int | None = None) -> str:
        line = self._line + self._text.count("\n", 0, self._at if at is None else at)
        return f"{self._name}, line {line}"

    def _read_more(self) -> bool:
        """As much again as is left, so that a long value is parsed only a few times."""
        left, more, size = len(self._text) - self._at, [], 0
        require(left <= LONGEST_RECORD, too_long(self._place()))
        for block in self._blocks:
            more.append(block)
            if (size := size + len(block)) > min(left, LONGEST_RECORD - left):
                break
        if more:
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)
