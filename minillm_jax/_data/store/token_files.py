"""The token files of nanoGPT, llm.c, datatrove and Megatron, read in place."""

import dataclasses
import functools
import hashlib
import math
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from etils import epath

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.files import digest
from minillm_jax._data.store import integrity
from minillm_jax._data.store.column import Column
from minillm_jax._data.store.integrity import found_once, read_exactly
from minillm_jax._data.store.store import Split, Store, joined_splits
from minillm_jax._data.store.token_width import Width, dtype_of
from minillm_jax._io.paths import exists, is_local, read_range, size_of
from minillm_jax._io.transfer import local_copy

LLMC_DTYPES = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}
"""By the number that starts an llm.c file."""
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype, sequences and documents.
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SAMPLES, SAMPLE_TOKENS = 16, 2**12
AT_ONCE = 32


def open_token_files(
    train: Sequence[epath.Path], validation: Sequence[epath.Path], fraction: float, width: Width
) -> Store:
    """`fraction` is held out of datatrove's and Megatron's, if they have no validation files."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        splits = list(pool.map(functools.partial(_read, width), [*train, *validation]))
        columns = [split.tokens for split in splits]
        is_small = 2 * sum(map(len, columns)) <= integrity.CHECKED_AT_EACH_START
        stretches = [x for tokens in columns for x in _sample(tokens, len(splits), is_small)]
        sample = list(pool.map(lambda stretch: stretch[:], stretches))
    whole, held_out = joined_splits(splits[: len(train)]), joined_splits(splits[len(train) :])
    if whole is None or len(whole.tokens) < 2:
        raise InputError(f"{train[0]} is empty: it has no tokens to learn.")
    kept = math.floor(len(whole.tokens) * (1 - fraction))
    if held_out is None and 1 < kept < len(whole.tokens) - 1 and not is_bare(train[0]):
        held_out = _part(whole, kept, len(whole.tokens))
        whole = dataclasses.replace(_part(whole, 0, kept), files=whole.files)
    total = hashlib.sha256(str(list(map(len, columns))).encode())
    for ids in sample:
        total.update(ids.astype("<i8").tobytes())
    largest = max(int(ids.max(initial=0)) for ids in sample)
    return Store(whole, held_out, None, largest, f"{total.hexdigest()[:32]}-{len(whole.tokens)}")


def open_nanogpt(train: epath.Path, validation: epath.Path | None, width: Width) -> Store:
    """On a disk, all of it is read once for its fingerprint."""
    paths = [path for path in (train, validation) if path]

    def read_whole() -> Store:
        splits, copies = [_bare(path, width) for path in paths], list(map(local_copy, paths))
        if splits[0].tokens[:1].itemsize > 2 and not has_llmc_header(train):
            return open_token_files(paths[:1], paths[1:], 0, width)
        largest, fingerprint = found_once(
            copies, lambda: [max(map(_largest, splits)), f"{digest(copies[:1])[:32]}-0"]
        )
        return Store(splits[0], splits[1] if validation else None, None, largest, fingerprint)

    if is_local(train) or size_of(train) <= integrity.CHECKED_AT_EACH_START:
        return read_whole()
    sampled = open_token_files(paths[:1], paths[1:], 0, width)
    return dataclasses.replace(sampled, as_opened_earlier=read_whole)


def is_bare(path: epath.Path) -> bool:
    return path.suffix == ".bin" and not exists(path.with_suffix(".idx"))


def has_llmc_header(path: epath.Path) -> bool:
    return read_range(path, 0, 4) in LLMC_DTYPES


def _read(width: Width, path: epath.Path) -> Split:
    if path.suffix == ".ds":
        return _datatrove(path)
    return _bare(path, width) if is_bare(path) else _megatron(path)


def _column(path: epath.Path, size: int, dtype: str) -> Column:
    return Column.of_bytes(functools.partial(read_exactly, path), size, dtype)


def _bare(path: epath.Path, width: Width) -> Split:
    size, magic = size_of(path), read_range(path, 0, 4)
    require(size > 2 and size % 2 == 0, f"{path} is empty or cut short: it has {size} bytes.")
    dtype = LLMC_DTYPES.get(magic) or dtype_of(path, size, width)
    require(size % np.dtype(dtype).itemsize == 0, f"{path} is cut short: it has {size} bytes.")
    tokens = _column(path, size, dtype)
    if magic in LLMC_DTYPES:  # Its header has 1,024 bytes.
        tokens = tokens.part(1024 // np.dtype(dtype).itemsize, len(tokens))
        [count] = struct.unpack("<i", read_exactly(path, 8, 12))
        require(len(tokens) >= count, f"{path} is cut short; copy it again.")
    return Split.of_text(tokens, is_remote=not is_local(path))


def _megatron(path: epath.Path) -> Split:
    index = path.with_suffix(".idx")
    start = read_range(index, 0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, count, _ = MEGATRON_HEADER.unpack(start)
    require(
        (magic, version) == (b"MMIDIDX\0\0", 1) and code in MEGATRON_DTYPES,
        f"{index} is not the index of token ids that Megatron's mmap format has; write it again.",
    )
    dtype, size, expected = MEGATRON_DTYPES[code], size_of(path), 0
    if count:  # The lengths are int32, and then come the offsets as int64.
        lengths_end = MEGATRON_HEADER.size + 4 * count
        require(size_of(index) >= lengths_end + 8 * count, f"{index} is cut short; copy it again.")
        [length] = struct.unpack("<i", read_exactly(index, lengths_end - 4, lengths_end))
        last = lengths_end + 8 * (count - 1)
        [offset] = struct.unpack("<q", read_exactly(index, last, last + 8))
        expected = offset + length * np.dtype(dtype).itemsize
    require(
        size == expected, f"{path} has {size:,} bytes, and its index {expected:,}; copy both again."
    )
    return Split.of_text(_column(path, size, dtype), is_remote=not is_local(path))


def _datatrove(path: epath.Path) -> Split:
    index, metadata, loss = (epath.Path(f"{path}.{x}") for x in ("index", "metadata", "loss"))
    size, index_size, widths = size_of(path), size_of(index), [2, 4]
    if exists(metadata):  # "TOKENIZER|BYTES", and then the number of tokens.
        first, stated, *_ = [
            *read_range(metadata, 0, 4096).decode(errors="replace").split("\n"),
            "",
        ]
        widths = [x for x in widths if first.strip().endswith(f"|{x}")] or widths
        count = int(stated) if stated.strip().isdigit() else -1
    else:
        require(
            index_size >= 8 or not size,
            f"{path} has neither its .index nor its .metadata beside it, so the size of its tokens "
            "is not known; copy those too.",
        )
        count = int.from_bytes(read_range(index, max(index_size - 8, 0), index_size), "little")
    width = next((x for x in widths if x * count == size), None)
    require(width, f"{path} has {size:,} bytes, which are not its {count:,} tokens; copy it again.")
    mask = _column(loss, count, "u1") if exists(loss) else None
    require(mask is None or size_of(loss) == count, f"{loss} is cut short; copy it again.")
    return Split.of_text(_column(path, size, f"<u{width}"), mask, is_remote=not is_local(path))


def _sample(tokens: Column, files: int, whole: bool) -> list[Column]:
    """Stretches that are evenly spread, with the start and the end."""
    if whole or len(tokens) <= SAMPLE_TOKENS:
        return [tokens]
    starts = np.linspace(0, len(tokens) - SAMPLE_TOKENS, max(SAMPLES // files, 2), dtype=np.int64)
    return [tokens.part(at, at + SAMPLE_TOKENS) for at in starts.tolist()]


def _largest(split: Split) -> int:
    return max(
        int(split.tokens[at : at + 2**24].max()) for at in range(0, len(split.tokens), 2**24)
    )


def _part(split: Split, first: int, last: int) -> Split:
    mask = split.mask and split.mask.part(first, last)
    return Split.of_text(split.tokens.part(first, last), mask, is_remote=split.is_remote)
