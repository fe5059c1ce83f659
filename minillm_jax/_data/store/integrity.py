"""Whether a store still holds the bytes that were written, at a cost that its size does not set."""

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import UInt32

from minillm_jax._base.errors import HostFault, InputError
from minillm_jax._data.store.column import Column
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import cache_folder, is_local, read_range, to_json, write_whole
from minillm_jax._io.transfer import version_of

BLOCK_BYTES = 2**16
CHECKED_AT_EACH_START = 2**26  # Bytes of each file.
PAGE_BYTES = 2**18  # Of checksums, which cover 4 GiB.


def block_checksums(path: Path) -> UInt32[np.ndarray, " blocks"]:
    with path.open("rb") as file:
        return np.fromiter(map(zlib.crc32, iter(lambda: file.read(BLOCK_BYTES), b"")), "<u4")


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def changed(path: object) -> InputError:
    return HostFault(
        f"{path} has changed since it was prepared, and no longer matches its checksum; copy the "
        "store again, or prepare it anew."
    )


def read_exactly(path: epath.Path, start: int, end: int) -> bytes:
    content = read_range(path, start, end)
    if len(content) != end - start:
        raise changed(path)
    return content


def stored_checksums(path: epath.Path, size: int) -> Column:
    """As they were when the store was opened, so that another store in its place is noticed."""
    if is_local(path) or size <= PAGE_BYTES:
        return Column.of(np.frombuffer(read_exactly(path, 0, size), "<u4"))
    version = version_of(path)

    @functools.lru_cache(1024)
    def page(number: int) -> bytes:
        content = read_exactly(path, number * PAGE_BYTES, min((number + 1) * PAGE_BYTES, size))
        if version_of(path) != version:
            raise changed(path)
        return content

    def read(start: int, end: int) -> bytes:
        pages = range(start // PAGE_BYTES, -(-end // PAGE_BYTES))
        return b"".join(map(page, pages))[start % PAGE_BYTES :][: end - start]

    return Column.of_bytes(read, size, "<u4")


class CheckedFile:
    """Checks a stretch each time that it is read."""

    def __init__(self, path: epath.Path, size: int, checksums: Column) -> None:
        self._path, self._size, self._checksums = path, size, checksums

    def read(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        first, last = start // BLOCK_BYTES, blocks_in(end)
        content = read_exactly(self._path, first * BLOCK_BYTES, min(last * BLOCK_BYTES, self._size))
        view = memoryview(content)
        found = [zlib.crc32(view[at : at + BLOCK_BYTES]) for at in range(0, len(view), BLOCK_BYTES)]
        if found != self._checksums[first:last].tolist():
            raise changed(self._path)
        return content[start - first * BLOCK_BYTES : end - first * BLOCK_BYTES]

    def check_at_the_start(self) -> None:
        """All of a small file, or of one that has been written to. Of others, an even sample."""
        count, most = len(self._checksums), CHECKED_AT_EACH_START // BLOCK_BYTES
        note = Note([Path(self._path)]) if count > most else None
        sample = np.linspace(0, count - 1, most, dtype=np.int64).tolist()
        for block in sample if note and not note.is_outdated else range(count):
            self.read(block * BLOCK_BYTES, block * BLOCK_BYTES + 1)
        if note:
            note.keep(True)


class Note:
    """What this machine has found out about some files, for as long as nothing writes to them."""

    def __init__(self, paths: Sequence[Path]) -> None:
        name = hashlib.sha256(to_json([os.path.realpath(path) for path in paths])).hexdigest()[:32]
        self._file = cache_folder() / "checked" / f"{name}.json"
        stats = [path.stat() for path in paths]
        self._stamp = [[s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in stats]
        kept: dict[str, Any] = {}
        with contextlib.suppress(OSError, InputError):
            kept = read_json(self._file) if self._file.is_file() else {}
        self.is_outdated = kept.get("stamp", self._stamp) != self._stamp
        self.value = None if self.is_outdated else kept.get("value")

    def keep(self, value: Any) -> None:
        if value != self.value:
            with contextlib.suppress(OSError):  # Without a cache, the work is done again.
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self._file, to_json({"stamp": self._stamp, "value": value}))


def found_once(paths: Sequence[Path], read_everything: Callable[[], Any]) -> Any:
    """For files without checksums of their blocks. A large one is read again only if it changes."""
    if sum(path.stat().st_size for path in paths) <= CHECKED_AT_EACH_START:
        return read_everything()
    note = Note(paths)
    value = read_everything() if note.value is None else note.value
    note.keep(value)
    return value
