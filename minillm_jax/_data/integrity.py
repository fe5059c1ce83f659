"""Whether a store still holds the bytes that were written, at a cost that its size does not set."""

import contextlib
import hashlib
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt32

from minillm_jax._errors import HostFault, InputError
from minillm_jax._files import cache_folder, read_json, to_json, write_whole

BLOCK_BYTES = 2**16
CHECKED_AT_EACH_START = 2**26  # Bytes of each file.


def block_checksums(path: Path) -> UInt32[np.ndarray, " blocks"]:
    with path.open("rb") as file:
        return np.fromiter(map(zlib.crc32, iter(lambda: file.read(BLOCK_BYTES), b"")), "<u4")


def blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def changed(path: Path) -> InputError:
    return HostFault(
        f"{path} has changed since it was prepared, and no longer matches its checksum; copy the "
        "store again, or prepare it anew."
    )


class CheckedFile:
    """Checks a stretch each time that it is about to be used."""

    def __init__(self, path: Path, checksums: UInt32[np.ndarray, " blocks"]) -> None:
        self._path, self._checksums = path, checksums
        # A read fails with an error where a mapped page would kill the process.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def check(self, start: int, end: int) -> None:
        self._check_blocks(range(start // BLOCK_BYTES, blocks_in(end)))

    def check_at_the_start(self) -> None:
        """All of a small file, or of one that has been written to. Of others, an even sample."""
        count, most = len(self._checksums), CHECKED_AT_EACH_START // BLOCK_BYTES
        if count <= most:
            self._check_blocks(range(count))
            return
        note = Note([self._path])
        sample = np.linspace(0, count - 1, most, dtype=np.int64).tolist()
        self._check_blocks(range(count) if note.is_outdated else sample)
        note.keep(True)

    def _check_blocks(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            content = os.pread(self._descriptor, BLOCK_BYTES, block * BLOCK_BYTES)
            if not content or zlib.crc32(content) != self._checksums[block]:
                raise changed(self._path)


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
