"""The token store: tokens on a disk or in a bucket, with the last of them held out."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from etils import epath

from minillm_jax._base.errors import HostFault, InputError, require, validated
from minillm_jax._data.read.records import MASKED, Kind
from minillm_jax._data.report import Report
from minillm_jax._data.store import integrity
from minillm_jax._data.store.column import Column, joined
from minillm_jax._data.store.integrity import (
    CheckedFile,
    blocks_in,
    changed,
    read_exactly,
)
from minillm_jax._data.store.migrations import lacks, whole_fingerprint
from minillm_jax._data.text.same_ids import difference, difference_from_files
from minillm_jax._data.text.tokenizer import TOKENIZER, Sidecars, Tokenizer, read_sidecars
from minillm_jax._io.documents import read_versioned
from minillm_jax._io.paths import exists, is_local, size_of, to_json
from minillm_jax._io.transfer import INCOMPLETE

FORMAT_VERSION = 3
HEADER = "store.json"
CHECKSUMS = "checksums.bin"
TOKENS, MASK, INDEX, ANSWERS = CHECKED = ("tokens.bin", "mask.bin", "index.bin", "answers.bin")
MOST_COUNTED = 2**26  # Tokens that are read to say how many a model cannot embed.


@dataclass(frozen=True, kw_only=True)
class Header:
    kind: Kind
    dtype: Literal["uint16", "uint32"]
    tokens: int
    entries: int
    train_entries: int
    largest_id: int
    fingerprint: str
    """A digest of everything that decides the batches."""
    sources: str
    """The digest of the files that the store was made from."""
    made_by_a_run: bool = False
    """Whether `train` wrote it, and so may write it again."""
    shortest: int = 0
    longest: int = 0
    """The tokens of a record. 0 where they are not known."""
    plan: str = ""
    """For a shard, the digest of the command that all the shards come from."""
    report: Report = field(default_factory=Report)

    def __post_init__(self) -> None:
        least = 0 if self.plan else 1
        require(least <= self.train_entries <= self.entries, "train_entries is outside the entries")

    def checksum(self, version: int = FORMAT_VERSION) -> int:
        values = {
            name: x for name, x in dataclasses.asdict(self).items() if not lacks(version, name)
        }
        return zlib.crc32(to_json(values))

    def sizes(self, version: int) -> dict[str, int]:
        """The size of each file in bytes."""
        masked = self.kind in MASKED
        sizes = {TOKENS: self.tokens * np.dtype(self.dtype).itemsize, MASK: masked * self.tokens}
        sizes |= {INDEX: 16 * (self.entries + 1)}
        sizes |= {} if lacks(version, ANSWERS) else {ANSWERS: masked * 4 * self.entries}
        blocks = sum(map(blocks_in, sizes.values()))
        return sizes | ({} if lacks(version, CHECKSUMS) else {CHECKSUMS: 4 * (1 + blocks)})


@dataclass(frozen=True)
class Split:
    kind: Kind
    tokens: Column
    mask: Column | None
    """1 on the tokens to be learnt. None when all are."""
    bounds: Column
    """Where each row or example starts, and the last ends. A text is one."""
    n_bytes: int = 0
    """The size of the text behind the tokens to be learnt. 0 when the text is not known."""
    first_answers: Column | None = None
    """The place in each example of its first target to learn, or 0. None if it is not stored."""
    shortest: int = 0
    longest: int = 0
    is_remote: bool = False
    files: tuple[Column, ...] = ()
    """The tokens of each file, if it is joined from several."""

    @classmethod
    def of_text(cls, tokens: Column, mask: Column | None = None, **more: Any) -> "Split":
        return cls("text", tokens, mask, Column.of(np.array([0, len(tokens)])), **more)

    def embedded_in(self, rows: int, name: str) -> "Split":
        """Another tool's files do not state their largest id, so each read is checked."""

        def checked(ids: np.ndarray) -> np.ndarray:
            for id_ in (ids.min(initial=0), ids.max(initial=0)):
                if not 0 <= id_ < rows:
                    raise HostFault(outside_the_vocabulary(name, int(id_), rows))
            return ids

        return dataclasses.replace(self, tokens=self.tokens.map(checked))


def joined_splits(splits: Sequence[Split]) -> Split | None:
    """Rows of ids are examples too, if any of them has a mask."""
    splits = [split for split in splits if len(split.tokens)]
    if len(splits) < 2:
        return next(iter(splits), None)

    def all_of(columns: list[Column | None], sizes: list[int]) -> Column | None:
        ones = [Column.of(np.broadcast_to(np.uint8(1), size)) for size in sizes]
        whole = [one if x is None else x for x, one in zip(columns, ones, strict=True)]
        return joined(whole) if any(x is not None for x in columns) else None

    tokens, sizes = joined([x.tokens for x in splits]), [len(x.tokens) for x in splits]
    mask = all_of([x.mask for x in splits], sizes)
    shared: dict[str, Any] = {
        "n_bytes": sum(x.n_bytes for x in splits),
        "is_remote": splits[0].is_remote,
        "files": tuple(x.tokens for x in splits),
    }
    if (kind := splits[0].kind) == "text":
        return Split.of_text(tokens, mask, **shared)
    ends = [
        x.bounds.part(1, len(x.bounds)).map(functools.partial(np.add, before))
        for x, before in zip(splits, np.cumsum([0, *sizes]), strict=False)
    ]
    return Split(
        "examples" if mask is not None and kind == "rows" else kind,
        tokens,
        mask,
        bounds=joined([Column.of(np.zeros(1, np.int64)), *ends]),
        first_answers=all_of([x.first_answers for x in splits], list(map(len, ends))),
        shortest=min(x.shortest for x in splits),
        longest=max(x.longest for x in splits),
        **shared,
    )


@dataclass(frozen=True)
class Store:
    train: Split
    validation: Split | None
    tokenizer: Tokenizer | None
    largest_id: int
    fingerprint: str
    header: Header | None = None
    """None for another tool's files."""
    as_opened_earlier: Callable[[], "Store"] | None = None
    """For a run that began when such files were held out or fingerprinted in another way."""

    def require_tokenizer(
        self, tokenizer: Tokenizer | None, sidecars: Sidecars, is_trained: bool
    ) -> None:
        """`tokenizer` is the model's, or the one that the user has vouched for."""
        if self.tokenizer is None:
            return
        own, where = self.tokenizer, self.tokenizer.where
        if (
            part := difference(tokenizer, own)
            if tokenizer
            else difference_from_files(own, sidecars)
        ):
            raise InputError(
                f"{where} was prepared with another tokenizer than the model's, by its {part}; "
                "prepare it again with --tokenizer naming the model's."
            )
        require(
            tokenizer or not (is_trained and self.tokenizer.was_trained_here),
            f"The model has no tokenizer, and that of {where} was trained by minillm, so the model "
            "may never have seen its ids. Prepare it with the model's, or if this is the model's, "
            f"give --tokenizer {where}.",
        )

    def require_fits(
        self, vocab_size: int, tokenizer: Tokenizer | None, chat_template: str | None, name: str
    ) -> None:
        """`chat_template` is the file that the flag names."""
        if self.tokenizer and self.train.kind in MASKED:
            require(
                self.tokenizer.with_chat_template(chat_template).chat_templates
                == self.tokenizer.chat_templates,
                f"{self.tokenizer.where} was prepared with another chat template than "
                f"{chat_template}; prepare it again with --chat-template.",
            )
        if self.largest_id < vocab_size:
            return
        if (words := tokenizer or self.tokenizer) and self.largest_id < words.vocab_size:
            ids = joined([x.tokens for x in (self.train, self.validation) if x])
            whole, ids_read = len(ids) <= MOST_COUNTED, ids[:MOST_COUNTED]
            what = name if whole else f"The start of {name}"
            words.require_embedded(ids_read[ids_read >= vocab_size].tolist(), vocab_size, what)
        raise InputError(outside_the_vocabulary(name, self.largest_id, vocab_size))


def outside_the_vocabulary(name: str, id_: int, rows: int) -> str:
    return (
        f"{name} has the token id {id_}, outside the model's vocabulary of {rows}; make the ids "
        "with the model's tokenizer, or for a new model raise --vocab-size."
    )


def read_header(folder: epath.Path | Path) -> tuple[Header, int]:
    """With its format version."""
    values = read_versioned(folder / HEADER, FORMAT_VERSION)
    return validated(Header, values, folder / HEADER), values["format_version"]


def whole_header(folder: epath.Path) -> Header | None:
    """None unless a store has been written there to its end."""
    is_whole = exists(folder / HEADER) and not exists(folder / INCOMPLETE)
    return read_header(folder)[0] if is_whole else None


def open_store(folder: epath.Path, is_a_shard: bool = False) -> Store:
    """A shard is checked only as it is read, and its tokenizer is left for the caller to open."""
    header, version = read_header(folder)
    sizes = header.sizes(version)
    for name, size in sizes.items():
        if size and size_of(folder / name) != size:
            raise InputError(
                f"{folder / name} is missing or cut short; copy the store again, or prepare it."
            )
    if CHECKSUMS in sizes:
        readers = _checked(folder, header, version, is_local(folder) and not is_a_shard)
    else:
        readers = {name: functools.partial(read_exactly, folder / name) for name in sizes}
    dtypes = {TOKENS: header.dtype, MASK: "u1", INDEX: "(2,)<i8", ANSWERS: "<u4"}
    columns = {
        name: Column.of_bytes(read, sizes[name], dtypes[name])
        for name, read in readers.items()
        if sizes[name] or name == TOKENS
    }
    middle = header.train_entries
    places = [columns[INDEX][at : at + 1][0].tolist() for at in (0, middle, header.entries)]
    if CHECKSUMS not in sizes:
        _check_whole(folder, header, [tokens for tokens, _ in places])

    def split(first: int, last: int, before: list[int], after: list[int]) -> Split:
        tokens, mask = (x and x.part(before[0], after[0]) for x in map(columns.get, (TOKENS, MASK)))
        shared: dict[str, Any] = {
            "n_bytes": after[1] - before[1],
            "is_remote": not is_local(folder),
        }
        shared |= {"shortest": header.shortest, "longest": header.longest}
        assert tokens is not None
        if header.kind == "text":  # It is read straight across its entries.
            return Split.of_text(tokens, **shared)
        bounds = columns[INDEX].part(first, last + 1).map(lambda pairs: pairs[:, 0] - before[0])
        answers = columns[ANSWERS].part(first, last) if ANSWERS in columns else None
        return Split(header.kind, tokens, mask, bounds, first_answers=answers, **shared)

    return Store(
        split(0, middle, *places[:2]),
        split(middle, header.entries, *places[1:]) if middle < header.entries else None,
        None if is_a_shard else tokenizer_in(folder),
        header.largest_id,
        header.fingerprint,
        header,
    )


def tokenizer_in(folder: epath.Path) -> Tokenizer | None:
    files = read_sidecars(folder)
    return Tokenizer(files, folder) if TOKENIZER in files else None


def deciding_files(kind: Kind) -> list[str]:
    """The files that a fingerprint is made from."""
    return [TOKENS, MASK] if kind == "text" else [TOKENS, MASK, INDEX]


def _checked(
    folder: epath.Path, header: Header, version: int, at_the_start: bool
) -> dict[str, Callable[[int, int], bytes]]:
    sizes = header.sizes(version)
    checksums, at = integrity.stored_checksums(folder / CHECKSUMS, sizes.pop(CHECKSUMS)), 1
    if checksums[:1][0] != header.checksum(version):
        raise changed(folder / HEADER)
    readers: dict[str, Callable[[int, int], bytes]] = {}
    for name, size in sizes.items():
        file = CheckedFile(folder / name, size, checksums.part(at, at := at + blocks_in(size)))
        if at_the_start:
            file.check_at_the_start()
        readers[name] = file.read
    return readers


def _check_whole(folder: epath.Path, header: Header, places: list[int]) -> None:
    found = whole_fingerprint(folder, deciding_files(header.kind), header.sizes(1)[TOKENS])
    found = found or header.fingerprint[:32]
    if f"{found}-{places[1]}" != header.fingerprint or (places[0], places[2]) != (0, header.tokens):
        raise changed(folder)
