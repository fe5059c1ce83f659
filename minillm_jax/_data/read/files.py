"""One data file: its form, and its text, whatever it is compressed with."""

import bz2
import codecs
import contextlib
import functools
import gzip
import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

from minillm_jax._base.errors import InputError, require
from minillm_jax._io.paths import refuse_lfs_pointer

Form = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "binary"]

FORMS: dict[str, Form] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jl", ".jsonlines", ".ldjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".pdf", ".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".br"), "binary"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".docx", ".png", ".jpg", ".wav", ".mp3"), "binary"),
    ".csv": "csv",
    ".txt": "text",
}
SHARD_NUMBER = re.compile(r"[._-](part[._-]?)?\d+([_-]of[_-]\d+)?$")
BLOCK_CHARACTERS = 2**20
HEAD_BYTES = 2**13
LONGEST_RECORD = 2**27  # Characters.


def _open_zstd(path: Path) -> Any:
    import pyarrow  # Slow to import.

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), _open_zstd),
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    ".bz2": bz2.open,
}


@dataclass(frozen=True, eq=False)
class DataFile:
    name: str
    """Its path or address."""
    size: int
    version: str
    """Changes when the file does."""
    identity: object
    """The same for every path that leads to the file."""
    fetch: Callable[[], Path]

    @functools.cached_property
    def path(self) -> Path:
        """On this machine. A file from elsewhere is copied when it is first wanted."""
        return self.fetch()

    @functools.cached_property
    def _endings(self) -> tuple[str, str]:
        """That of its form, and that of its compression."""
        name, compression = PurePosixPath(SHARD_NUMBER.sub("", self.name.lower())), ""
        if name.suffix in OPENERS:
            name, compression = PurePosixPath(SHARD_NUMBER.sub("", name.stem)), name.suffix
        return name.suffix, compression

    @property
    def stated_form(self) -> Form | None:
        return FORMS.get(self._endings[0])

    @property
    def is_named_a_table(self) -> bool:
        return self.stated_form not in (None, "text", "binary")

    @property
    def is_a_table(self) -> bool:
        return self.form not in ("text", "binary")

    @functools.cached_property
    def form(self) -> Form:
        """By its name or, where that does not say, by how it starts."""
        if self.stated_form:
            return self.stated_form
        with self.open() as file:
            head = file.read(HEAD_BYTES)
        if head.startswith(b"PAR1") and b"\0" in head:
            return "parquet"
        if b"\0" in head:
            return "binary"
        return "json" if self.starts_as_json(head) else "text"

    def starts_as_json(self, head: bytes) -> bool:
        """Whether it starts with a line that is a JSON object, or with an array of objects."""
        start = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if start.startswith(b"{"):
            first = next(line for _, line in self.lines() if line.strip())
            with contextlib.suppress(ValueError, RecursionError):
                return bool(json.loads(first))
        return bool(re.match(rb'\[\s*\{\s*"', start))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as file:
            refuse_lfs_pointer(file.read(64), self.name)
            if not self._endings[1]:
                file.seek(0)
                yield file
                return
        try:
            with OPENERS[self._endings[1]](self.path) as unpacked:
                yield unpacked
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                raise
            raise InputError(
                f"{self.name} is not a whole {self._endings[1]} file ({error}); copy it again."
            ) from None

    @contextlib.contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        with self.open() as file:
            # Bad bytes are let through here so that `require_text` can name their line.
            yield io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline)

    def lines(self, newline: str | None = None) -> Iterator[tuple[int, str]]:
        """With their numbers."""
        with self.open_text(newline) as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD + 1), ""), 1):
                if len(line) > LONGEST_RECORD:
                    raise InputError(too_long(f"{self.name}, line {number}"))
                self.require_text(line, number)
                yield number, line

    def require_text(self, text: str, line: int) -> None:
        try:
            text.encode()
            bad = text.find("\0")
        except UnicodeEncodeError as error:
            bad = error.start
        if bad >= 0:
            line += text.count("\n", 0, bad)
            raise InputError(
                f"{self.name}, line {line}: this is not UTF-8 text; save the file as UTF-8."
            )

    def blocks(self) -> Iterator[str]:
        """A text of any size, a block at a time."""
        require(
            self.form != "binary",
            f"{self.name} is not UTF-8 text, JSON, CSV, Parquet or Arrow. Unpack an archive, give "
            "a compressed file its ending (.gz, .zst, .xz or .bz2), and export anything else.",
        )
        with self.open_text() as file:
            line = 1
            while block := file.read(BLOCK_CHARACTERS):
                self.require_text(block, line)
                line += block.count("\n")
                yield block


def too_long(where: str) -> str:
    return (
        f"{where}: a record is past the limit of {LONGEST_RECORD:,} characters. Save one record a "
        "line, or a long text as a .txt file."
    )


def digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
