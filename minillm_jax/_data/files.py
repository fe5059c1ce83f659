"""The user's data files, read as a stream of records."""

import contextlib
import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from minillm_jax._copies import local_copy
from minillm_jax._errors import InputError, import_extra, log, require
from minillm_jax._files import exists, locate, refuse_lfs_pointer

JSON_LINES = (".jsonl", ".ndjson", ".json")
FIELDS = ("input_ids", "attention_mask", "labels", "messages", "prompt", "completion", "tools")
BLOCK_CHARACTERS = 2**20

Row = tuple[str, dict[str, Any]]
"""Where a record stands, and its fields."""


def find_files(sources: Sequence[str]) -> list[Path]:
    """The files named, and those under the folders named, in an order that is the same anywhere."""
    files = []
    for source in sources:
        require(exists(locate(source)), f"There is no data at {source}; check the path.")
        path = local_copy(locate(source))
        found = sorted(_walk(path)) if path.is_dir() else [path]
        if path.is_dir() and (skipped := [file for file in found if _is_binary(file)]):
            log.warning(
                "Files left out as not UTF-8 text: %d, such as %s.", len(skipped), skipped[0]
            )
            found = sorted(set(found) - set(skipped))
        require(found, f"{source} is empty: it has no text, JSON Lines or Parquet files.")
        files += found
    return files


def digest(files: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def has_rows(path: Path) -> bool:
    return _suffix(path) in (*JSON_LINES, ".parquet")


def read_rows(path: Path, text_column: str | None) -> Iterator[Row]:
    if _suffix(path) == ".parquet":
        return _parquet_rows(path, (text_column or "text", *FIELDS))
    return _json_rows(path)


def read_blocks(path: Path) -> Iterator[str]:
    """A text file of any size, a block at a time."""
    with _open_text(path) as file:
        line = 1
        while block := file.read(BLOCK_CHARACTERS):
            _require_text(block, path, line)
            line += block.count("\n")
            yield block


def _walk(folder: Path) -> Iterator[Path]:
    if (folder / "run.json").exists() or (folder / "store.json").exists():
        return  # Our own output, written among the data.
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _walk(path) if path.is_dir() else [path]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_binary(path: Path) -> bool:
    if has_rows(path) or path.suffix.lower() in (".gz", ".txt"):
        return False  # These are meant as data, so a fault in one is an error.
    with path.open("rb") as file:
        return b"\0" in file.read(8192)


@contextlib.contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Bad bytes are let through here so that `_require_text` can name their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file ({error}); copy it again.") from None


def _require_text(text: str, path: Path, line: int) -> None:
    try:
        content, bad = text.encode(), text.find("\0")
    except UnicodeEncodeError as error:
        content, bad = b"", error.start
    if line == 1:
        refuse_lfs_pointer(content, path)
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise InputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8.")


def _json_rows(path: Path) -> Iterator[Row]:
    with _open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            _require_text(line, path, number)
            where = f"{path}, line {number}"
            try:
                row = json.loads(line.removeprefix("\ufeff"))  # Joined files keep their marks.
            except ValueError as error:
                row = getattr(error, "msg", error)
            if not isinstance(row, dict):
                cause = f" ({row})" if isinstance(row, str) else ""
                raise InputError(f"{where}: not a JSON object{cause}; write one object a line.")
            yield where, row


def _parquet_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {path}")
    with path.open("rb") as raw:
        refuse_lfs_pointer(raw.read(64), path)
    try:
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        columns = [name for name in file.schema_arrow.names if name in wanted] or None
        rows = (
            row for batch in file.iter_batches(256, columns=columns) for row in batch.to_pylist()
        )
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}); copy it again.") from None
