"""A chunk of rows and pieces of text to token ids. It needs nothing else, so any core can do it."""

import functools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt32

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.chat.answers import Span, end_of_turn_ids
from minillm_jax._data.chat.conversations import Conversations
from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.pairs import joined_pair
from minillm_jax._data.read.records import (
    DESCRIPTIONS,
    Completion,
    Conversation,
    Ids,
    Kind,
    Pair,
    kind_of,
    record_in,
)
from minillm_jax._data.read.tables import Row
from minillm_jax._data.report import Report
from minillm_jax._data.text.coverage import Coverage
from minillm_jax._data.text.pieces import OVERLAP, Piece, cut, located_ids
from minillm_jax._data.text.tokenizer import Tokenizer


class Entry(NamedTuple):
    """A document or a piece of one, a row, or an example."""

    ids: UInt32[np.ndarray, " tokens"]
    learnt: Bool[np.ndarray, " tokens"] | None = None
    n_bytes: int = 0
    """The size of the text that its learnt tokens hold."""
    ends_a_record: bool = True


class _Example(NamedTuple):
    where: str
    text: str
    answers: list[Span]
    is_chat: bool


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer | None
    columns: Columns
    kind: Kind
    first_place: str
    """That of the record that set the kind."""

    def __call__(self, units: Sequence[Row | Piece], piece_size: int) -> tuple[list[Entry], Report]:
        report = Report()
        items = [item for unit in units for item in self._read(unit, piece_size, report)]
        entries = [item for item in items if isinstance(item, Entry)]
        entries += [self._example(x, report) for x in items if isinstance(x, _Example)]
        pieces = [item for item in items if isinstance(item, Piece)]
        entries += [self._document(x, self._ids_of(x), report) for x in pieces]
        return entries, report

    @property
    def _words(self) -> Tokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    @functools.cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self._words)

    @functools.cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self._words)

    @functools.cached_property
    def _stops(self) -> list[int]:
        return self._words.eos_ids + end_of_turn_ids(self._words)

    def _read(
        self, unit: Row | Piece, piece_size: int, report: Report
    ) -> Iterator[Entry | Piece | _Example]:
        record = unit.text if isinstance(unit, Piece) else record_in(unit, self.columns, report)
        report.count("records", not isinstance(unit, Piece) or unit.is_first)
        if record is None:
            return report.count("skipped (empty)")
        if kind_of(record) != self.kind:
            raise InputError(
                f"{unit.where} holds {DESCRIPTIONS[kind_of(record)]}, but {self.first_place} holds "
                f"{DESCRIPTIONS[self.kind]}; name files of one kind. Only train mixes kinds, with "
                "--data-weights."
            )
        if isinstance(record, str):
            whole = (
                [unit]
                if isinstance(unit, Piece)
                else cut(unit.where, [record], self._words, piece_size)
            )
            for piece in whole:
                if piece.is_first and piece.is_last and not piece.text.strip():
                    return report.count("skipped (empty)")
                yield piece
        elif isinstance(record, Pair):
            yield from self._pair(record, unit.where, report)
        elif not isinstance(record, Ids):
            yield self._rendered(record, unit.where, report)
        elif len(record.ids) > 1:
            yield Entry(*record)
        else:
            report.count("skipped (under two tokens)")

    def _pair(self, pair: Pair, where: str, report: Report) -> Iterator[Entry]:
        chosen, rejected = (self._rendered(x, where, report) for x in (pair.chosen, pair.rejected))
        texts, first = [chosen.text, rejected.text], pair.chosen
        if isinstance(first, Conversation) and not chosen.is_chat:
            first = _without_a_template(first)
        is_text = isinstance(first, Completion)
        try:
            if isinstance(first, Completion):
                prompt = first.prompt
            else:
                prompt = self._conversations.prompt(first, pair.prompt_turns)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        asked, *whole = (self._located(text, where)[0].tolist() for text in (prompt, *texts))
        for text, ids in zip(texts, whole, strict=True):
            report.lose(self._coverage.lost(text, ids))
            ids += self._eos_after(text) if is_text else []
        if is_text:
            asked, *whole = map(self._words.with_bos, [asked, *whole])
        if texts[0] == texts[1]:
            report.note("A chosen answer equals its rejected one, and so teaches nothing.", where)
        if joined := joined_pair(asked, *whole):
            yield Entry(*joined)
        else:
            report.count("skipped (an answer has no token)")

    def _rendered(self, record: Completion | Conversation, where: str, report: Report) -> _Example:
        if isinstance(record, Conversation) and record.is_alpaca and not self._words.chat_templates:
            report.note(
                "There is no chat template, so an instruction is put between '### Instruction:' "
                "and '### Response:' lines; see --chat-template.",
                where,
            )
            record = _without_a_template(record)
        if isinstance(record, Completion):
            text = record.prompt + record.answer
            answers = [(len(record.prompt), len(text))] if record.answer else []
            return _Example(where, text, answers, is_chat=False)
        try:
            return _Example(where, *self._conversations(record, where, report), is_chat=True)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _ids_of(self, piece: Piece) -> list[int]:
        try:
            [encoding] = self._words.backend.encode_batch_fast([piece.text], False, False)
        except Exception:  # The library raises nothing narrower, and does not say for what.
            self._located(piece.text, piece.where)
            raise
        return encoding.ids

    def _located(self, text: str, where: str) -> tuple[np.ndarray, np.ndarray]:
        try:
            return located_ids(text, self._words)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def _document(self, piece: Piece, ids: list[int], report: Report) -> Entry:
        own = piece.text if piece.is_first else piece.text[OVERLAP:]
        ids = ids[piece.repeated_tokens :]
        n_bytes = self._bytes_held(own, ids, report)
        ids = self._words.with_bos(ids) if piece.is_first else ids
        ids += self._eos_after(piece.text) if piece.is_last else []
        return Entry(np.array(ids, np.uint32), None, n_bytes, piece.is_last)

    def _example(self, example: _Example, report: Report) -> Entry:
        ids, offsets = self._located(example.text, example.where)
        learnt, bos = _overlapping(offsets, example.answers), self._words.bos_ids
        before = [] if example.is_chat or ids[: len(bos)].tolist() == bos else bos
        after = [] if example.is_chat else self._eos_after(example.text)
        lost = self._coverage.lost(example.text, ids)
        report.lose(lost)
        scored = _text_of(example.text, offsets, learnt, first_is_scored=bool(before))
        n_bytes = self._bytes_held(scored, ids, Report()) if lost else self._bytes_in(scored)
        all_ids = np.concatenate([before, ids, after], dtype=np.uint32, casting="unsafe")
        ends = np.full(len(after), bool(example.answers))
        learnt = np.concatenate([np.zeros(len(before), bool), learnt, ends])
        if example.is_chat:
            all_ids, learnt = self._without_doubles(all_ids, learnt, example.where, report)
            last = all_ids[learnt & ~np.append(learnt[1:], False)].tolist()
            if not all(id_ in self._stops or id_ in self._words.added for id_ in last):
                report.note(
                    "An answer ends with no end-of-turn token of the tokenizer's, so the model "
                    "cannot learn to stop there; end the template's turns with a special token.",
                    example.where,
                )
        if not learnt[1:].any():
            report.note("An example has no answer to learn.", example.where)
        return Entry(all_ids, learnt, n_bytes)

    def _without_doubles(
        self, ids: np.ndarray, learnt: np.ndarray, where: str, report: Report
    ) -> tuple[np.ndarray, np.ndarray]:
        """A message may spell out a token that the template adds too."""
        again = np.append(False, ids[1:] == ids[:-1])[: len(ids)]
        doubled = again & learnt & np.roll(learnt, 1) & np.isin(ids, self._stops)
        bos = self._words.backend.token_to_id(self._words.named_tokens.get("bos_token", ""))
        doubled[1:2] |= again[1:2] & (ids[1:2] == bos)
        if doubled.any():
            report.note("A BOS or end-of-turn token that came twice is kept once.", where)
        return ids[~doubled], learnt[~doubled]

    def _eos_after(self, text: str) -> list[int]:
        """Unless the text has spelt it out."""
        require(
            self._words.eos_ids,
            "The tokenizer has no end-of-text token to put after each document; name it as "
            '{"eos_token": "..."} in a tokenizer_config.json beside the tokenizer.',
        )
        eos = self._words.added.get(self._words.eos_ids[0])
        can_be_spelt = eos and not self._words.backend.encode_special_tokens
        is_spelt = eos and can_be_spelt and text.rstrip().endswith(eos.content)
        return [] if is_spelt else self._words.eos_ids[:1]

    def _bytes_held(self, text: str, ids: Container[int], report: Report) -> int:
        lost = self._coverage.lost(text, ids)
        report.lose(lost)
        return self._bytes_in(text) - sum(len(x.encode()) * times for x, times in lost.items())

    def _bytes_in(self, text: str) -> int:
        """A special token's spelling is no text."""
        return len(self._words.special_tokens.sub("", text).encode())


def _without_a_template(record: Conversation) -> Completion:
    headings = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}
    require(
        sum(record.learnt) == 1 and not record.variables,
        "A record with history or tools needs a chat template; give one with --chat-template.",
    )
    asked = "".join(f"{headings[x['role']]}{x['content']}\n\n" for x in record.turns[:-1])
    return Completion(asked + headings["assistant"], record.turns[-1]["content"])


def _overlapping(offsets: np.ndarray, spans: Sequence[Span]) -> Bool[np.ndarray, " tokens"]:
    begins, ends = np.array([*sorted(x for x in spans if x[0] < x[1]), (2**62, 2**62)]).T
    left, right = offsets.T
    # An offset leaves out a token's spaces, so a lone space has no width.
    return begins[np.searchsorted(ends, left, "right")] < np.maximum(right, left + 1)


def _text_of(text: str, offsets: np.ndarray, learnt: np.ndarray, first_is_scored: bool) -> str:
    """That of the learnt tokens, each of which starts where the one before it ends."""
    scored = learnt.copy()
    scored[:1] &= first_is_scored
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
    ends = np.append(0, offsets[:, 1])
    return "".join(text[ends[first] : ends[last]] for first, last in edges)
