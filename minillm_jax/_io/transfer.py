"""Copies between a bucket and the disk."""

import functools
import hashlib
import secrets
import shutil
from pathlib import Path
from typing import Any

from etils import epath

from minillm_jax._base.errors import log, require
from minillm_jax._io.claim import require_still_claimed
from minillm_jax._io.paths import (
    bucket_of,
    cache_folder,
    exists,
    files_under,
    is_local,
    kind_of,
    locked,
    retried,
    to_json,
)

INCOMPLETE = ".incomplete"
"""Ends the name of an object that marks an output in a bucket for as long as it is written."""


def incomplete_mark(output: epath.Path, is_folder: bool) -> epath.Path:
    return output / INCOMPLETE if is_folder else output.parent / f".{output.name}{INCOMPLETE}"


def require_complete(path: epath.Path) -> None:
    """Refuses an unfinished output, or a file in one. A copy that was made of it keeps the mark."""
    marks = [path / INCOMPLETE]
    if kind_of(path) == "file":
        marks = [path.parent / INCOMPLETE, incomplete_mark(path, is_folder=False)]
    require(
        not any(map(exists, marks)),
        f"{path} is incomplete: its writing was interrupted, or is going on. Write it again.",
    )


def upload(file: Path | epath.Path, target: epath.Path) -> None:
    require_still_claimed(target)
    # gcsfs's `put_file` sends a small file in a form that can lose a last byte of "\r".
    with file.open("rb") as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def local_copy(path: epath.Path) -> Path:
    """The path itself, or for a bucket a cached copy, which can be mapped into memory."""
    if is_local(path):
        return Path(path)
    files = sorted(files_under(path)) if kind_of(path) == "folder" else [path]
    version = [(str(file), version_of(file)) for file in files]
    copy = cache_folder() / "copies" / hashlib.sha256(to_json(version)).hexdigest()[:16] / path.name
    if files != [path]:
        copy.mkdir(parents=True, exist_ok=True)
    for file in files:
        target = copy / file.relative_to(path)
        require(
            ".." not in target.relative_to(copy).parts, f"{file} has .. in its name; rename it."
        )
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with locked(copy.parent, refusal=None):  # A node's tasks then share one download.
                _download(file, target, copy.parent / f".{secrets.token_hex(8)}.partial")
    return copy


def _download(file: epath.Path, target: Path, partial: Path) -> None:
    if target.exists():
        return
    log.info("Copying %s to %s", file, target)
    try:
        retried(functools.partial(bucket_of(file).get_file, str(file), str(partial)))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def version_of(file: epath.Path) -> str:
    return version_in(retried(lambda: bucket_of(file).info(str(file))))


def version_in(facts: dict[str, Any]) -> str:
    """It changes with each write, even one of the same size within the same second."""
    return str(
        [facts.get(key) for key in ("size", "generation", "etag", "ETag", "crc32c", "mtime")]
    )
