"""A split cut into the sequences that a model reads."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from minillm_jax._base.errors import log, require
from minillm_jax._data.read.pairs import halves
from minillm_jax._data.read.records import MASKED
from minillm_jax._data.store.store import Split, Store
from minillm_jax._data.text.tokenizer import Tokenizer

Span = tuple[int, int]
"""A stretch of tokens. All but its last are inputs, and all but its first are targets."""

MOST_ROWS_READ = 2**16  # Of more rows, each length is read only when the row is wanted.


class Stretch(NamedTuple):
    """One window of a text, one row, or one of the examples of a packed sequence."""

    ids: Int[np.ndarray, " tokens"]
    mask: Int[np.ndarray, " tokens"] | None


class Sequences:
    """For training, text drops its last short window, and what is too long is truncated.

    With `whole`, for scoring, every target is in exactly one sequence. With `in_order`, packing
    moves no example ahead of another. With an `eos`, each document of a text or a row is a stretch.
    """

    def __init__(
        self,
        split: Split,
        seq_len: int,
        *,
        whole: bool = False,
        pack: bool = True,
        in_order: bool = False,
        eos: int | None = None,
    ) -> None:
        self.split, self.seq_len = split, seq_len
        self._eos = None if split.kind in MASKED else eos
        self.packed = (pack and split.kind == "examples") or self._eos is not None
        self.group = 2 if split.kind == "pairs" else 1
        """How many neighbouring sequences belong together."""
        self.losses: dict[str, int] = {}
        """What training does not see, where that has been counted."""
        self.lost_share = 0.0
        """The share of the examples or pairs that have nothing left to learn or to compare."""
        self._rows: Sequence[Sequence[Span]] | np.ndarray | None = None
        rows, fits = len(split.bounds) - 1, split.longest <= seq_len + 1
        if split.kind == "text":
            self._count = (len(split.tokens) - 1 + whole * (seq_len - 1)) // seq_len
            self.losses["tokens after the last sequence"] = (len(split.tokens) - 1) % seq_len
        elif (
            split.kind == "rows"
            and split.shortest
            and rows > MOST_ROWS_READ
            and (fits or not whole)
        ):
            self._count = rows
            if not fits:
                log.warning(
                    "Rows have up to %d tokens, and are truncated to %d.", split.longest, seq_len
                )
        else:
            in_windows = whole and self.group == 1
            spans = _windows(split.bounds[:], seq_len) if in_windows else self._truncated()
            packer, packs = _pack_in_order if in_order else _pack, pack and split.kind == "examples"
            self._rows = packer(spans.tolist(), seq_len) if packs else spans[:, None]
            self._count = len(self._rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> list[Stretch]:
        """An index past the end gives nothing, which is a row of padding."""
        tokens, mask = self.split.tokens, self.split.mask
        whole = [
            Stretch(tokens[a:b], None if mask is None else mask[a:b]) for a, b in self._spans(index)
        ]
        return whole if self._eos is None else [x for y in whole for x in _documents(y, self._eos)]

    def _spans(self, index: int) -> Iterable[Span]:
        split, most = self.split, self.seq_len + 1
        if index >= len(self):
            return []
        if self._rows is not None:
            return self._rows[index]
        if split.kind == "text":
            start, end = index * self.seq_len, len(split.tokens)
        elif split.shortest == split.longest:
            start, end = index * split.longest, (index + 1) * split.longest
        else:
            start, end = split.bounds[index : index + 2].tolist()
        return [(start, min(start + most, end))]

    def _truncated(self) -> Int[np.ndarray, "spans 2"]:
        split, bounds = self.split, bounds_of(self.split)
        starts, ends = bounds[:-1], bounds[1:]
        spans = np.stack([starts, np.minimum(ends, starts + self.seq_len + 1)], axis=1)
        firsts = first_answers(split).repeat(self.group)
        useful = (firsts > 0) & (firsts < spans[:, 1] - starts)
        truncated, useless = int((spans[:, 1] < ends).sum()), int((~useful).sum())
        self.losses = {"truncated": truncated, "tokens cut off": int((ends - spans[:, 1]).sum())}
        self.losses["with nothing to learn"] = useless
        lost = (firsts > 0) & ~useful
        if split.kind == "pairs":
            equal = _are_equal(split, spans.reshape(-1, 2, 2)).repeat(2) & useful
            lost, self.losses["equal to their pair's other answer"] = lost | equal, int(equal.sum())
            if equal.any():
                log.warning("%d pairs are equal as far as they are read.", equal.sum() // 2)
        self.lost_share = float(lost.mean()) if lost.size else 0.0
        if truncated or useless:
            log.warning(
                "Of %d %s, %d were truncated to %d tokens, and %d had nothing to train on.",
                len(spans),
                "answers" if self.group > 1 else split.kind,
                truncated,
                self.seq_len,
                useless,
            )
        return spans[useful]


def document_end(stores: Sequence[Store], tokenizer: Tokenizer | None, can_pack: bool) -> int:
    """The token at which `--separate-documents` parts them."""
    texts = [store for store in stores if store.train.kind not in MASKED]
    require(texts, "Examples are always kept apart; leave out --separate-documents.")
    require(can_pack, "This module cannot keep documents apart; leave out --separate-documents.")
    ends = {id_ for x in texts if (words := x.tokenizer or tokenizer) for id_ in words.eos_ids[:1]}
    require(len(ends) == 1, "--separate-documents needs one EOS to part them at; give --tokenizer.")
    return ends.pop()


def _documents(stretch: Stretch, eos: int) -> list[Stretch]:
    """The targets stay the same, so each EOS still predicts how the next document begins."""
    ids, mask = stretch
    starts = [0, *(np.flatnonzero(ids[:-2] == eos) + 1).tolist(), len(ids) - 1]
    return [
        Stretch(ids[a : b + 1], None if mask is None else mask[a : b + 1])
        for a, b in itertools.pairwise(starts)
    ]


def _are_equal(split: Split, pairs: Int[np.ndarray, "pairs 2 2"]) -> Bool[np.ndarray, " pairs"]:
    equal = np.diff(pairs[:, 0])[:, 0] == np.diff(pairs[:, 1])[:, 0]
    for at in np.flatnonzero(equal):
        chosen, rejected = (split.tokens[start:end] for start, end in pairs[at].tolist())
        equal[at] = np.array_equal(chosen, rejected)
    return equal


def bounds_of(split: Split) -> Int[np.ndarray, " sequences+1"]:
    return halves(split.mask[:]) if split.mask and split.kind == "pairs" else split.bounds[:]


def first_answers(split: Split) -> Int[np.ndarray, " entries"]:
    """The place in each entry of its first target to learn, or 0."""
    if split.first_answers is not None:
        return split.first_answers[:]
    if split.mask is None or split.kind == "text":
        return np.ones(len(split.bounds) - 1, np.int64)
    mask, bounds = split.mask[:], split.bounds[:].tolist()  # Format 2 does not store them.
    targets = (mask[start + 1 : end] for start, end in itertools.pairwise(bounds))
    return np.array([x.argmax() + 1 if x.any() else 0 for x in targets], np.int64)


def _windows(bounds: np.ndarray, seq_len: int) -> Int[np.ndarray, "spans 2"]:
    if long := int((np.diff(bounds) > seq_len + 1).sum()):
        log.warning(
            "%d of the records to score are longer than %d tokens, and are read in windows that do "
            "not see each other; see --seq-len.",
            long,
            seq_len,
        )
    spans = [
        (at, min(at + seq_len + 1, end))
        for start, end in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
        for at in range(start, end - 1, seq_len)
    ]
    return np.array(spans, np.int64).reshape(-1, 2)


def _pack(spans: list[Span], seq_len: int) -> list[list[Span]]:
    """Longest first, each goes into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    rooms: list[int] = []
    with_room: dict[int, list[list[Span]]] = defaultdict(list)
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        size = end - start - 1
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            rows.append([])
            room, row = seq_len, rows[-1]
        else:
            room, row = rooms[at], with_room[rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        row.append((start, end))
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(row)
    return rows


def _pack_in_order(spans: list[Span], seq_len: int) -> list[list[Span]]:
    rows: list[list[Span]] = []
    room = 0
    for start, end in spans:
        if end - start - 1 > room:
            rows.append([])
            room = seq_len
        rows[-1].append((start, end))
        room -= end - start - 1
    return rows
