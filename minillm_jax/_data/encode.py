"""Records to token ids, in batches that keep the tokenizer's threads busy and memory flat."""

import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tokenizers

from minillm_jax._data.chat import ChatTemplate, Span
from minillm_jax._data.records import Completion, Conversation, Document, Located
from minillm_jax._data.store import Entries
from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, require

BATCH_CHARACTERS = 2**21
OVERLAP = 64
LONGEST_WORD = 2**20  # One with no end in this many characters is cut where a token ends.
WORD_END = re.compile(r"(?<=\w)\W")


class _Piece(NamedTuple):
    text: str
    n_bytes: int
    before: list[int]
    after: list[int]
    overlap_tokens: int = 0
    """Tokens at the start of `text` that the piece before has already given."""
    answers: list[Span] | None = None


def encode_rows(records: Iterable[Located]) -> Iterator[Entries]:
    for _, ids in records:
        assert isinstance(ids, np.ndarray)
        yield Entries(ids, None, [len(ids)], [0])


def encode_texts(
    records: Iterable[Located], tokenizer: Tokenizer, piece_size: int
) -> Iterator[Entries]:
    """Documents and examples. A long document becomes several entries of about `piece_size`."""
    require(
        tokenizer.eos_ids,
        "The tokenizer has no end-of-text token to put after each document; name it as "
        '{"eos_token": "..."} in a tokenizer_config.json beside the tokenizer.',
    )

    def encode(pieces: list[_Piece]) -> tuple[list[_Piece], list[tokenizers.Encoding]]:
        backend = tokenizer.backend
        with_offsets = pieces[0].answers is not None
        encoder = backend.encode_batch if with_offsets else backend.encode_batch_fast
        return pieces, encoder([piece.text for piece in pieces], add_special_tokens=False)

    with ThreadPoolExecutor(1) as pool:  # Reads and writes here while the tokenizer works there.
        running = None
        for batch in itertools.chain(_batched(_pieces(records, tokenizer, piece_size)), [[]]):
            done, running = running, pool.submit(encode, batch) if batch else None
            if done is not None:
                yield _entries(*done.result())


def _pieces(records: Iterable[Located], tokenizer: Tokenizer, size: int) -> Iterator[_Piece]:
    bos, eos, chat = tokenizer.bos_ids, tokenizer.eos_ids[:1], None
    for where, record in records:
        if isinstance(record, Document):
            yield from _cut(record.blocks, tokenizer, size, bos, eos)
        elif isinstance(record, Completion):
            text = record.prompt + record.answer
            answers = [(len(record.prompt), len(text))] if record.answer else []
            yield _Piece(text, len(record.answer.encode()), bos, eos, answers=answers)
        else:
            assert isinstance(record, Conversation)
            chat = chat or ChatTemplate(tokenizer)
            try:
                text, answers = chat.with_answers(*record)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            said = tokenizer.special_tokens.sub("", "".join(text[a:b] for a, b in answers))
            yield _Piece(text, len(said.encode()), [], [], answers=answers)


def _cut(
    blocks: Iterable[str], tokenizer: Tokenizer, size: int, bos: list[int], eos: list[int]
) -> Iterator[_Piece]:
    """Pieces whose tokens, joined, are those of the whole document.

    Each starts with the end of the piece before, since a tokenizer may treat a start specially.
    """
    text, overlap, repeated, begun = "", 0, 0, False
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > 2 * size and (
            boundary := _token_boundary(text, start + size, tokenizer)
        ):
            cut, shared = boundary
            n_bytes = len(text[start + overlap : cut].encode())
            yield _Piece(text[start:cut], n_bytes, [] if begun else bos, [], repeated)
            start, overlap, repeated, begun = cut - OVERLAP, OVERLAP, shared, True
        text = text[start:]
    if begun or text.strip():
        yield _Piece(text, len(text[overlap:].encode()), [] if begun else bos, eos, repeated)


def _token_boundary(text: str, first: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place where a token ends, and the tokens in the overlap before it. None asks for more."""
    word_ends = (match.start() for match in WORD_END.finditer(text, first, len(text) - OVERLAP))
    overdue = len(text) - first > LONGEST_WORD
    for cut in itertools.chain(itertools.islice(word_ends, 32), range(first, first + 32 * overdue)):
        before = tokenizer.encode(text[cut - OVERLAP : cut])
        if tokenizer.encode(text[cut - OVERLAP : cut + OVERLAP])[: len(before)] == before:
            return cut, len(before)
    require(
        not overdue,
        f"The tokenizer leaves no place to cut the text near {text[first : first + 40]!r}; "
        "split that document.",
    )
    return None


def _batched(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + OVERLAP  # Even an empty piece takes memory.
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _entries(pieces: list[_Piece], encodings: list[tokenizers.Encoding]) -> Entries:
    ids: list[int] = []
    mask: list[bool] = []
    lengths = []
    for piece, encoding in zip(pieces, encodings, strict=True):
        start = len(ids)
        ids += piece.before
        ids += encoding.ids[piece.overlap_tokens :] if piece.overlap_tokens else encoding.ids
        ids += piece.after
        lengths.append(len(ids) - start)
        if piece.answers is not None:
            mask += [False] * len(piece.before)
            # An offset leaves out a token's spaces, so a lone space has no width.
            mask += [
                any(left < end and begin < max(right, left + 1) for begin, end in piece.answers)
                for left, right in encoding.offsets
            ]
            mask += [bool(piece.answers)] * len(piece.after)
    masks = None if pieces[0].answers is None else np.array(mask, np.uint8)
    return Entries(np.array(ids, np.uint32), masks, lengths, [piece.n_bytes for piece in pieces])
