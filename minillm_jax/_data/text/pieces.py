"""A long text cut into pieces whose tokens, joined, are those of the whole."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from minillm_jax._base.errors import require
from minillm_jax._data.text.tokenizer import Tokenizer

OVERLAP = 64
SMALLEST_PIECE, LARGEST_PIECE = 4 * OVERLAP, 2**15
LONGEST_WORD = 2**20  # One with no end in this many characters is cut where a token ends.
LONGEST_WHOLE = 2**18
WORD_END = re.compile(r"(?<=\w)\W")


class Piece(NamedTuple):
    """Each starts with the end of the one before, since a tokenizer may treat a start specially."""

    where: str
    text: str
    is_first: bool = True
    is_last: bool = True
    repeated_tokens: int = 0

    @property
    def size(self) -> int:
        return len(self.text)


def cut(where: str, blocks: Iterable[str], tokenizer: Tokenizer, size: int) -> Iterator[Piece]:
    text, repeated, is_first = "", 0, True
    for block in blocks:
        text += block
        start = 0
        while len(text) - start > 2 * size and (
            boundary := _token_boundary(text, start + size, tokenizer)
        ):
            end, shared = boundary
            yield Piece(where, text[start:end], is_first, False, repeated)
            start, repeated, is_first = end - OVERLAP, shared, False
        text = text[start:]
    yield Piece(where, text, is_first, True, repeated)


def located_ids(
    text: str, tokenizer: Tokenizer
) -> tuple[UInt32[np.ndarray, " tokens"], Int[np.ndarray, "tokens 2"]]:
    """With each token's span. The library takes 200 bytes a character, so it gets pieces."""
    ids, offsets, start = [], [], 0
    is_long = len(text) > LONGEST_WHOLE
    for piece in cut("", [text], tokenizer, LARGEST_PIECE) if is_long else [Piece("", text)]:
        encoding, own = tokenizer.encoding(piece.text), slice(piece.repeated_tokens, None)
        ids.append(np.array(encoding.ids[own], np.uint32))
        offsets.append(start + np.array(encoding.offsets[own], np.int32).reshape(-1, 2))
        start += len(piece.text) - OVERLAP
    return np.concatenate(ids), np.concatenate(offsets)


def _token_boundary(text: str, first: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A place where a token ends, and the tokens in the overlap before it. None asks for more."""
    last = min(len(text) - OVERLAP, first + 2 * LONGEST_WORD)
    word_ends = (match.start() for match in WORD_END.finditer(text, first, last))
    overdue = len(text) - first > LONGEST_WORD
    for end in itertools.chain(itertools.islice(word_ends, 32), range(first, first + 32 * overdue)):
        before = tokenizer.encode(text[end - OVERLAP : end])
        if tokenizer.encode(text[end - OVERLAP : end + OVERLAP])[: len(before)] == before:
            return end, len(before)
    require(
        not overdue,
        f"The tokenizer leaves no place to cut the text near {text[first : first + 40]!r}; "
        "split that document.",
    )
    return None
