"""Paths on a disk or in a bucket, and writes that never leave half a result."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from etils import epath

from minillm_jax._errors import InputError, log, require

PathLike = str | os.PathLike[str]


def is_local(path: PathLike) -> bool:
    return "://" not in os.fspath(path)


def locate(path: PathLike) -> epath.Path:
    """An absolute path, which Orbax needs, or a bucket's address."""
    if is_local(path):
        return epath.Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
    # TensorStore and the other hosts write behind gcsfs's back, so its listings must not be kept.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(path)


def holds(outer: PathLike, *paths: PathLike) -> bool:
    """Whether any of `paths` is `outer` or lies under it, once links are followed."""
    real = Path(locate(outer)).resolve()
    return any(Path(locate(path)).resolve().is_relative_to(real) for path in paths)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minillm-jax"


def refuse_lfs_pointer(start: bytes, where: object) -> None:
    require(
        not start.startswith(b"version https://git-lfs"),
        f"{where} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository.",
    )


def parse_json(content: bytes, where: object) -> dict[str, Any]:
    refuse_lfs_pointer(content, where)
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON ({error}); repair or replace it.") from None
    require(isinstance(value, dict), f"{where} must hold a JSON object, between {{ and }}.")
    return value


def read_text(path: PathLike, what: str) -> str:
    require(locate(path).exists(), f"There is no {what} at {path}; check the path.")
    try:
        return locate(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def read_json(path: epath.Path | Path) -> dict[str, Any]:
    return parse_json(path.read_bytes(), path)


def read_versioned(path: epath.Path | Path, newest: int) -> dict[str, Any]:
    record = read_json(path)
    require(
        record.get("format_version") in range(1, newest + 1),
        f"{path} has format version {record.get('format_version')!r}, and this release reads "
        f"up to {newest}; upgrade minillm-jax.",
    )
    return record


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def write_whole(path: epath.Path, content: bytes) -> None:
    """Readers see the old content or the new. A bucket promises that for any single write."""
    if not is_local(path):
        path.write_bytes(content)
        return
    partial = Path(f"{path}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def upload(folder: Path, destination: epath.Path) -> None:
    """Copy a folder's files, the deepest first, and last the JSON that says they are there."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda f: (-len(f.parts), f.name in ("run.json", "store.json"))):
        target = destination / file.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        epath.Path(file).copy(target, overwrite=True)


def local_copy(path: epath.Path) -> Path:
    """The path itself, or for a bucket a cached copy, which can be mapped into memory."""
    if is_local(path):
        return Path(path)
    files = [path] if not path.is_dir() else sorted(_files_under(path))
    version = [(str(file), (stat := file.stat()).length, stat.mtime) for file in files]
    copy = cache_folder() / "copies" / hashlib.sha256(to_json(version)).hexdigest()[:16] / path.name
    for file in files:
        target = copy / file.relative_to(path)
        if not target.exists():
            log.info("Copying %s to %s", file, target)
            with staged(locate(target), force=True) as partial:
                file.copy(partial)
    return copy


def _files_under(folder: epath.Path) -> Iterator[epath.Path]:
    for child in folder.iterdir():
        yield from _files_under(child) if child.is_dir() else [child]


def require_free(destination: epath.Path, force: bool) -> None:
    require(
        force
        or not destination.exists()
        or (destination.is_dir() and not any(destination.iterdir())),
        f"{destination} already exists; choose another path, or pass --force to replace it.",
    )


@contextlib.contextmanager
def staged(destination: epath.Path, *, force: bool = False) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, and move that into place on success.

    Files written next to the path land next to the destination.
    """
    require_free(destination, force)
    parent = destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    beside = parent if is_local(destination) else None
    with tempfile.TemporaryDirectory(prefix=f".{destination.name}.partial-", dir=beside) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new / destination.name
        written = sorted(new.iterdir(), key=lambda path: path.name == destination.name)
        for path in written:
            require_free(parent / path.name, force)
        if beside is None:
            if destination.is_dir():
                destination.rmtree()
            upload(new, parent)
            return
        for path in written:
            target = Path(parent, path.name)
            if target.is_dir() or (path.is_dir() and target.exists()):
                shutil.move(target, Path(scratch, "old"))  # A rename cannot replace a folder.
            path.replace(target)
