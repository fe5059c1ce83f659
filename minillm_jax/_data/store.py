"""The token store: tokens on disk, mapped into memory, with the last of them held out."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Int, UInt8

from minillm_jax._data.files import digest
from minillm_jax._data.integrity import CheckedFile, block_checksums, blocks_in, changed, found_once
from minillm_jax._data.records import Kind
from minillm_jax._data.tokenizer import TOKENIZER, Tokenizer, read_companions, write_companions
from minillm_jax._errors import InputError, require, validated
from minillm_jax._files import read_versioned, to_json

FORMAT_VERSION = 2
HEADER = "store.json"
CHECKSUMS = "checksums.bin"
CHECKED = ("tokens.bin", "mask.bin", "index.bin")
LLMC_MAGIC = (20240520).to_bytes(4, "little")


class Entries(NamedTuple):
    """Consecutive documents, pieces of a document, rows or examples."""

    tokens: Int[np.ndarray, " tokens"]
    mask: UInt8[np.ndarray, " tokens"] | None
    lengths: Sequence[int]
    n_bytes: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Header:
    kind: Kind
    dtype: Literal["uint16", "uint32"]
    tokens: int
    entries: int
    train_entries: int
    largest_id: int
    fingerprint: str
    """Of everything that decides the batches."""
    sources: str
    """The digest of the files that the store was made from."""
    made_by_a_run: bool = False
    """Whether `train` wrote it, and so may write it again."""

    def __post_init__(self) -> None:
        require(0 < self.train_entries <= self.entries, "train_entries is outside the entries")

    def checksum(self) -> int:
        return zlib.crc32(to_json(dataclasses.asdict(self)))


@dataclass(frozen=True)
class Split:
    kind: Kind
    tokens: Int[np.ndarray, " tokens"]
    mask: UInt8[np.ndarray, " tokens"] | None
    """1 on the tokens to be learnt. None when all are."""
    bounds: Int[np.ndarray, " entries+1"]
    n_bytes: int
    """Of the text behind the tokens to be learnt. 0 when the text is not known."""
    check: Callable[[int, int], None] = lambda start, end: None
    """Raises unless this stretch of the tokens is as it was written."""


@dataclass(frozen=True)
class Store:
    train: Split
    validation: Split | None
    tokenizer: Tokenizer | None
    largest_id: int
    fingerprint: str
    sources: str = ""

    def require_fits(
        self, vocab_size: int, tokenizer: Tokenizer | None, chat_template: str | None
    ) -> None:
        """`chat_template` is the file that the flag names."""
        if self.tokenizer and self.train.kind == "examples":
            require(
                self.tokenizer.with_chat_template(chat_template).chat_template
                == self.tokenizer.chat_template,
                f"The data was prepared with another chat template than {chat_template}; prepare "
                "it again with --chat-template.",
            )
        require(
            not (tokenizer and self.tokenizer) or tokenizer.same_ids_as(self.tokenizer),
            "The data was prepared with another tokenizer than the model's; prepare it again "
            "with --tokenizer naming the model's.",
        )
        require(
            self.largest_id < vocab_size,
            f"The data has the token id {self.largest_id}, outside the model's vocabulary of "
            f"{vocab_size}; use the model's tokenizer, or for a new model raise --vocab-size.",
        )


def write_store(
    folder: Path,
    kind: Kind,
    batches: Iterable[Entries],
    tokenizer: Tokenizer | None,
    validation_fraction: float,
    sources: str,
    made_by_a_run: bool = False,
) -> None:
    folder.mkdir()
    narrow = kind != "rows" and tokenizer is not None and tokenizer.vocab_size <= 2**16
    dtype: Literal["uint16", "uint32"] = "uint16" if narrow else "uint32"
    totals, largest = np.zeros((1, 2), np.int64), 0
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "mask.bin").open("wb") as mask,
        (folder / "index.bin").open("wb") as index,
    ):
        index.write(totals.tobytes())
        for batch in batches:
            tokens.write(batch.tokens.astype(dtype).tobytes())
            mask.write(b"" if batch.mask is None else batch.mask.tobytes())
            totals = totals[-1] + np.cumsum([batch.lengths, batch.n_bytes], axis=1).T
            index.write(totals.tobytes())
            largest = max(largest, int(batch.tokens.max(initial=0)))
    n_tokens = int(totals[-1, 0])
    require(n_tokens > 1, "The data is empty: there is nothing in it to learn or to score.")
    ends = _mapped(folder / "index.bin", "int64")[2::2]
    train_entries = len(ends)
    if validation_fraction:  # At least one entry on each side, if there are two.
        fitting = np.searchsorted(ends, math.floor(n_tokens * (1 - validation_fraction)), "right")
        train_entries = max(1, int(fitting))
    header = Header(
        kind=kind,
        dtype=dtype,
        tokens=n_tokens,
        entries=len(ends),
        train_entries=train_entries,
        largest_id=largest,
        fingerprint=_fingerprint(_deciding(folder, kind), int(ends[train_entries - 1])),
        sources=sources,
        made_by_a_run=made_by_a_run,
    )
    checksums = [
        np.array([header.checksum()]),
        *(block_checksums(folder / name) for name in CHECKED),
    ]
    (folder / CHECKSUMS).write_bytes(np.concatenate(checksums).astype("<u4").tobytes())
    write_companions(folder, tokenizer.files if tokenizer else {})
    record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(header)}
    (folder / HEADER).write_bytes(to_json(record))


def read_header(folder: epath.Path | Path) -> tuple[Header, int]:
    """With its format version."""
    values = read_versioned(folder / HEADER, FORMAT_VERSION)
    return validated(Header, values, folder / HEADER), values["format_version"]


def open_store(folder: Path) -> Store:
    header, version = read_header(folder)
    tokens = _mapped(folder / "tokens.bin", header.dtype, header.tokens)
    index = _mapped(folder / "index.bin", "int64", 2 * header.entries + 2).reshape(-1, 2)
    masked = header.kind == "examples"
    mask = _mapped(folder / "mask.bin", "uint8", header.tokens) if masked else None
    check_tokens = (
        _checked(folder, header) if version > 1 else _checked_whole(folder, header, index)
    )

    def split(first: int, last: int) -> Split:
        (start, bytes_before), (end, bytes_after) = index[first], index[last]
        # Text is read straight across its entries.
        bounds = (
            index[[first, last] if header.kind == "text" else slice(first, last + 1), 0] - start
        )
        part = None if mask is None else mask[start:end]

        def check(first: int, last: int) -> None:
            check_tokens(*((int(start) + at) * tokens.itemsize for at in (first, last)))

        n_bytes = int(bytes_after - bytes_before)
        return Split(header.kind, tokens[start:end], part, bounds, n_bytes, check)

    files = read_companions(folder)
    held_out = header.train_entries < header.entries
    return Store(
        split(0, header.train_entries),
        split(header.train_entries, header.entries) if held_out else None,
        Tokenizer(files, folder) if TOKENIZER in files else None,
        header.largest_id,
        header.fingerprint,
        header.sources,
    )


def open_nanogpt(train: Path, validation: Path | None) -> Store:
    """Bare uint16 tokens, read in place."""

    def split(path: Path) -> Split:
        size = path.stat().st_size
        require(size > 2 and size % 2 == 0, f"{path} is empty or cut short: it has {size} bytes.")
        tokens = _mapped(path, "uint16")
        if tokens[:2].tobytes() == LLMC_MAGIC:
            tokens = tokens[512:]  # llm.c's files begin with a header of 1,024 bytes.
        require(
            tokens[1:4096:2].any() or not tokens[:4096].any() or len(tokens) < 32,
            f"Every second token of {path} is 0, so it holds wider integers; save it as uint16.",
        )
        return Split("text", tokens, None, np.array([0, len(tokens)]), 0)

    splits = [split(path) for path in (train, validation) if path]
    largest, fingerprint = found_once(
        [path for path in (train, validation) if path],
        lambda: [max(int(part.tokens.max()) for part in splits), _fingerprint([train], 0)],
    )
    return Store(splits[0], splits[1] if validation else None, None, largest, fingerprint)


def _checked(folder: Path, header: Header) -> Callable[[int, int], None]:
    """Returns the check for a stretch of the bytes of the tokens."""
    counts = [blocks_in((folder / name).stat().st_size) for name in CHECKED]
    own, *sums, _ = np.split(
        _mapped(folder / CHECKSUMS, "<u4", 1 + sum(counts)), np.cumsum([1, *counts])
    )
    if own[0] != header.checksum():
        raise changed(folder / HEADER)
    tokens, mask, index = (
        CheckedFile(folder / name, x) for name, x in zip(CHECKED, sums, strict=True)
    )
    for file in (tokens, mask, index):
        file.check_at_the_start()
    # What is read at the start is checked then. Text needs only the ends of its two splits.
    ends = (0, header.train_entries, header.entries)
    for first, last in (
        [(at, at) for at in ends] if header.kind == "text" else [(0, header.entries)]
    ):
        index.check(16 * first, 16 * (last + 1))
    mask.check(0, header.tokens if header.kind == "examples" else 0)
    return tokens.check


def _checked_whole(folder: Path, header: Header, index: np.ndarray) -> Callable[[int, int], None]:
    """Format 1 has only the fingerprint of everything."""
    files = _deciding(folder, header.kind)
    found = f"{found_once(files, lambda: digest(files))[:32]}-{index[header.train_entries, 0]}"
    if found != header.fingerprint or (index[0, 0], index[-1, 0]) != (0, header.tokens):
        raise changed(folder)
    return lambda start, end: None


def _deciding(folder: Path, kind: Kind) -> list[Path]:
    return [folder / name for name in CHECKED if name != "index.bin" or kind != "text"]


def _mapped(path: Path, dtype: str, length: int | None = None) -> np.ndarray:
    size = path.stat().st_size if path.exists() else 0
    if length is not None and size != length * np.dtype(dtype).itemsize:
        raise InputError(
            f"{path} is missing or cut short; copy the store again, or prepare it anew."
        )
    return np.memmap(path, dtype, mode="r")


def _fingerprint(paths: Sequence[Path], train_tokens: int) -> str:
    return f"{digest(paths)[:32]}-{train_tokens}"
