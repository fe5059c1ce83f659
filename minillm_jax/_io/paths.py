"""Paths on a disk or in a bucket, asked about strictly: a fault is never taken for "not there"."""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import fsspec
from etils import epath

from minillm_jax._base.errors import InputError, is_storage_fault, require
from minillm_jax._io.claim import claimed, require_still_claimed

T = TypeVar("T")
PathLike = str | os.PathLike[str]

PAUSES = (0.5, 2.0, 5.0)
"""Seconds before each further try of a read that failed."""
LONGEST_PATH = {"disk": 3800, "bucket": 800}  # Bytes. The rest is for what goes inside a run.
LARGEST_TEXT = 2**24  # Bytes of a settings file or a template.
LOCK = ".lock"
LFS_POINTER = b"version https://git-lfs"


def is_local(path: PathLike) -> bool:
    return not re.match(r"[a-z][a-z0-9+]*://", os.fspath(path))


def locate(path: PathLike) -> epath.Path:
    """An absolute path, which Orbax needs, or a bucket's address."""
    if is_local(path):
        absolute = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        require(
            is_local(epath.Path(absolute)),
            f"{absolute} would be taken for a bucket; reach that folder through a link.",
        )
        return epath.Path(absolute)
    # TensorStore and the other hosts write behind gcsfs's back, so its listings must not be kept.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    try:
        return epath.Path(path)
    except KeyError:
        raise InputError(f"{path} is no address that we know; use a disk or gs://.") from None


def require_writable_path(path: epath.Path) -> None:
    """Refuses, before any work, a path under which we could write but not read back."""
    place = "disk" if is_local(path) else "bucket"
    require(
        len(os.fsencode(path)) <= LONGEST_PATH[place],
        f"The path {str(path)[:60]}... is past the {LONGEST_PATH[place]:,} bytes that leave room "
        f"for what goes inside it on a {place}; choose a shorter one.",
    )
    odd = (
        None
        if is_local(path)
        else re.search(r"[][*?#\\\x00-\x1f\ud800-\udfff]|/\.\.(/|$)", str(path))
    )
    require(
        not odd, f"{path} has {odd and odd[0]!r}, which a bucket's clients misread; leave it out."
    )


def holds(outer: PathLike, *paths: PathLike) -> bool:
    """Whether any of `paths` is `outer` or lies under it, as spelt or with links followed."""
    spelt, real = Path(locate(outer)), Path(os.path.realpath(Path(locate(outer))))
    inner = (Path(locate(path)) for path in paths)
    return any(
        path.is_relative_to(spelt) or Path(os.path.realpath(path)).is_relative_to(real)
        for path in inner
    )


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minillm-jax"


def bucket_of(path: PathLike) -> Any:
    """fsspec's file system, with the options that epath gives it."""
    protocol = os.fspath(path).partition("://")[0]
    if protocol == "gs":
        return fsspec.filesystem("gcs", finalize_on_close=True)
    try:
        return fsspec.filesystem(protocol)
    except (ImportError, ValueError) as error:
        raise InputError(f"{path} cannot be reached ({error}); use a disk or gs://.") from None


def require_place_for_a_run(path: PathLike) -> None:
    """TensorStore reads the checkpoints, and we ask it only for these two."""
    require(
        is_local(path) or os.fspath(path).startswith("gs://"),
        f"{path} cannot hold a run, which must be on a disk or at gs://; choose one of those.",
    )


def retried(read: Callable[[], T], is_passing: Callable[[Exception], bool] = is_storage_fault) -> T:
    for pause in PAUSES:
        try:
            return read()
        except Exception as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) or not is_passing(error):
                raise
        time.sleep(pause)
    return read()


def kind_of(path: PathLike) -> Literal["file", "folder"] | None:
    """None if there is nothing. epath says that too of what it could not ask about."""

    def is_folder() -> bool:
        if is_local(path):
            return stat.S_ISDIR(Path(path).stat().st_mode)
        return bucket_of(path).info(os.fspath(path))["type"] == "directory"

    try:
        return "folder" if retried(is_folder) else "file"
    except (FileNotFoundError, NotADirectoryError):
        _refuse_broken_link(path)
        return None


def exists(path: PathLike) -> bool:
    return kind_of(path) is not None


def children(folder: PathLike) -> list[str]:
    """The names in a folder, which need not exist."""

    def listing() -> list[str]:
        if is_local(folder):
            return [path.name for path in Path(folder).iterdir()]
        inside = os.fspath(folder).partition("://")[2].rstrip("/") + "/"
        # A folder that Google's console made is an object, and is listed inside itself.
        found = bucket_of(folder).ls(os.fspath(folder), detail=False)
        return [name.removeprefix(inside).rstrip("/") for name in found if name.startswith(inside)]

    try:
        return sorted(set(retried(listing)) - {""})
    except (FileNotFoundError, NotADirectoryError):
        _refuse_broken_link(folder)
        return []


def _refuse_broken_link(path: PathLike) -> None:
    require(
        not (is_local(path) and Path(path).is_symlink()) or Path(path).exists(),
        f"{path} is a link that leads nowhere, as when a disk is not mounted; mend or remove it.",
    )


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    """At any depth. A link is listed, and not followed."""
    if not is_local(folder):
        inside = str(folder).partition("://")[2].rstrip("/") + "/"
        for name in retried(lambda: bucket_of(folder).find(str(folder))):
            if name.startswith(inside) and not name.endswith("/"):
                yield folder / name.removeprefix(inside)
        return
    for name in children(folder):
        path = folder / name
        is_folder = not Path(path).is_symlink() and kind_of(path) == "folder"
        yield from files_under(path) if is_folder else [path]


def make_folder(folder: epath.Path) -> None:
    """A bucket needs none, and asking for one there needs rights to the bucket itself."""
    if is_local(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)


def remove(path: epath.Path) -> None:
    """A file or a folder, if it is there."""
    if is_local(path):
        if not Path(path).is_symlink() and kind_of(path) == "folder":
            shutil.rmtree(path)
        else:
            Path(path).unlink(missing_ok=True)
        return
    kind = kind_of(path)
    for file in [path] if kind == "file" else list(files_under(path)):
        require_still_claimed(file)
        with contextlib.suppress(FileNotFoundError):
            bucket_of(file).rm_file(str(file))  # `rm` would read the name as a pattern.
    if kind == "folder":
        for name in children(path):  # Only folders are left.
            remove(path / name)
        remove_if_empty(path)


def remove_if_empty(folder: epath.Path) -> None:
    """With a hierarchical namespace, a bucket's folders outlive their objects, as a disk's do."""
    if children(folder):
        return
    with contextlib.suppress(FileNotFoundError):
        if is_local(folder):
            Path(folder).rmdir()
        elif "/" in str(folder).partition("://")[2].strip("/"):  # Never the bucket itself.
            bucket_of(folder).rmdir(str(folder))


def read_bytes(path: epath.Path | Path) -> bytes:
    return retried(path.read_bytes)


def read_range(path: PathLike, start: int, end: int) -> bytes:
    """Less, if the file ends sooner."""

    def read() -> bytes:
        if not is_local(path):
            return bucket_of(path).cat_file(os.fspath(path), start=start, end=end)
        # A read fails with an error where a mapped page would kill the process.
        with open(path, "rb") as file:  # noqa: PTH123
            file.seek(start)
            return file.read(end - start)

    return retried(read) if start < end else b""


def size_of(path: PathLike) -> int:
    """0 if it is not there."""
    with contextlib.suppress(FileNotFoundError):
        if is_local(path):
            return retried(Path(path).stat).st_size
        return int(retried(lambda: bucket_of(path).info(os.fspath(path)))["size"])
    return 0


def write_whole(path: epath.Path | Path, content: bytes) -> None:
    """Readers see the old content or the new, also after a power cut."""
    if not is_local(path):
        require_still_claimed(path)
        path.write_bytes(content)
        return
    partial = Path(path.parent, f".{path.name}.writing")
    try:
        with open(partial, "wb", opener=_not_through_a_link) as file:
            file.write(content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    sync(path.parent)


def write_mark(path: epath.Path) -> None:
    """An empty file."""
    if is_local(path):
        open(path, "wb", opener=_not_through_a_link).close()
    else:
        write_whole(path, b"")


def _not_through_a_link(path: str, flags: int) -> int:
    """A link in someone else's run must not choose where we write."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def sync(path: PathLike, *, deep: bool = False) -> None:
    """Waits until a file, or the list of a folder's files, is on the disk."""
    if not is_local(path):
        return
    for inner in [*(Path(path).rglob("*") if deep and Path(path).is_dir() else ()), Path(path)]:
        descriptor = os.open(inner, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some cannot sync a folder.
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: PathLike, refusal: str | None) -> Iterator[None]:
    """Holds a folder against other processes. On a disk, with no `refusal`, it waits its turn."""
    if not is_local(folder):
        with claimed(os.fspath(folder).rstrip("/"), LOCK, refusal):
            yield
        return
    with open(Path(folder, LOCK), "a", opener=_not_through_a_link) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
        except BlockingIOError:
            raise InputError(refusal) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):  # It has no locks.
                raise
        yield


def refuse_lfs_pointer(start: bytes, where: object) -> None:
    require(
        not start.startswith(LFS_POINTER),
        f"{where} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository.",
    )


def read_text(path: PathLike, what: str) -> str:
    require(exists(locate(path)), f"There is no {what} at {path}; check the path.")
    with locate(path).open("rb") as file:
        content = file.read(LARGEST_TEXT + 1)
    require(
        len(content) <= LARGEST_TEXT,
        f"{path} is past the limit of {LARGEST_TEXT:,} bytes for a {what}; check the path.",
    )
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def to_json(value: Any) -> bytes:
    # A path that is not UTF-8 has lone surrogates, which come out as JSON's own escapes.
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")
