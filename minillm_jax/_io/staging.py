"""Writes an output out of sight and then puts it in place, so that no fault leaves a mixture.

On a disk the work is done in `.NAME.partial` beside the destination:

    new/NAME      the output, and next to it any files that go beside it
    old/          what those files were, from just before they change until NAME has been replaced
    previous      the folder that is being replaced, where two cannot be exchanged in one step

Whatever a kill leaves there, the next write to that destination puts right.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from minillm_jax._base.errors import InputError, require
from minillm_jax._io.destination import Destination
from minillm_jax._io.paths import (
    LOCK,
    children,
    exists,
    files_under,
    holds,
    is_local,
    kind_of,
    locked,
    read_bytes,
    remove,
    sync,
    write_whole,
)
from minillm_jax._io.transfer import incomplete_mark, upload

HEADERS = ("run.json", "store.json", "config.json")
"""The files by which other programs take a folder to be whole."""
WEIGHTS_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors")
AT_WORKING_FOLDER, RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(destination: Destination) -> Iterator[Path]:
    """Yield a path at which to write a file or folder, and move that into place on success.

    Files written next to the path land next to the destination.
    """
    if not is_local(destination.path):
        destination.require_free()
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, destination.path.name)
            _upload(Path(folder, destination.path.name), destination)
        return
    target = Path(destination.path)
    if target.is_dir():  # Through a link, the folder is replaced and the link stays.
        target = target.resolve()
    if not exists(_scratch(target)):
        destination.require_free()
    with _claimed(target) as scratch:
        destination.require_free()
        new = scratch / "new" / target.name
        new.parent.mkdir()
        yield new
        sync(new.parent, deep=True)
        destination.require_free()
        _put_beside(_changed_beside(new, destination), target, scratch)
        _replace(new, target, scratch)
        sync(target.parent)


def folder_of_files_beside(file: Path) -> Path:
    """Its own folder, unless a kill has left the files that belong to it in another."""
    scratch = _scratch(file)
    return scratch / "old" if _is_half_done(file, scratch) else file.parent


def _scratch(target: Path) -> Path:
    name = target.name
    if len(os.fsencode(name)) > 200:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    return target.parent / f".{name}.partial"


@contextlib.contextmanager
def _claimed(target: Path) -> Iterator[Path]:
    scratch = _scratch(target)
    scratch.mkdir(parents=True, exist_ok=True)
    strange = set(children(scratch)) - {LOCK, "new", "old", "spare", "previous"}
    require(not strange, f"{scratch} is in the way, and is not ours; move it.")
    try:
        with locked(scratch, f"Another command is writing {target}; wait for it to end."):
            _put_right(target, scratch)
            try:
                yield scratch
            finally:
                _put_right(target, scratch)
                (scratch / LOCK).unlink()
    finally:
        with contextlib.suppress(OSError):  # It is not empty while another command has it.
            scratch.rmdir()


def _is_half_done(target: Path, scratch: Path) -> bool:
    return exists(scratch / "old") and exists(scratch / "new" / target.name)


def _put_right(target: Path, scratch: Path) -> None:
    """Undoes a replacement that is half done, and then empties the scratch folder."""
    if exists(scratch / "previous") and not exists(target):
        (scratch / "previous").rename(target)
    if _is_half_done(target, scratch):
        removed = {x for x in children(scratch / "old") if not exists(target.parent / x)}
        for name in {*children(scratch / "new"), *removed} - {target.name}:
            if exists(scratch / "old" / name):
                write_whole(target.parent / name, read_bytes(scratch / "old" / name))
            else:
                (target.parent / name).unlink(missing_ok=True)
    remove(epath.Path(scratch / "spare"))
    if exists(scratch / "old"):  # In one step, since a part of it would be taken for the whole.
        (scratch / "old").rename(scratch / "spare")
    for name in ("spare", "previous", "new"):
        remove(epath.Path(scratch / name))


def _changed_beside(new: Path, destination: Destination) -> list[Path]:
    """The files that go beside the output and differ there. One that does not exist is to go."""
    changed, path = [], destination.path
    replacing = exists(path) or exists(incomplete_mark(path, is_folder=False))
    for file in sorted(
        {*new.parent.iterdir(), *(new.parent / x for x in destination.beside)} - {new}
    ):
        there = path.parent / file.name
        content = read_bytes(there) if exists(there) else None
        if content == (file.read_bytes() if file.exists() else None):
            continue
        require(
            content is None
            or (destination.force and replacing and not holds(there, *destination.reads)),
            f"{there} already exists, and is not part of an output that --force replaces; move "
            "it, or choose another path.",
        )
        changed.append(file)
    others = [path.with_suffix(x) for x in WEIGHTS_ENDINGS if changed and x != path.suffix]
    for other in (x for x in others if exists(x) and not holds(x, *destination.reads)):
        raise InputError(f"{path} would change the tokenizer of {other}; choose another name.")
    return changed


def _put_beside(files: list[Path], target: Path, scratch: Path) -> None:
    if not files:
        return
    (scratch / "spare").mkdir()
    for name in children(target.parent):
        small = name.startswith(f"{target.stem}.") and name.endswith(_SIDE_ENDINGS)
        if small and kind_of(target.parent / name) == "file":
            shutil.copyfile(target.parent / name, scratch / "spare" / name)
    sync(scratch / "spare", deep=True)
    (scratch / "spare").rename(scratch / "old")
    sync(scratch)
    for file in files:
        if file.exists():
            write_whole(target.parent / file.name, file.read_bytes())
        else:
            (target.parent / file.name).unlink()


_SIDE_ENDINGS = (".json", ".jinja", ".model", ".txt")


def _replace(new: Path, target: Path, scratch: Path) -> None:
    if not exists(target) or (new.is_file() and target.is_file()):
        new.replace(target)
    elif not exchange(new, target):  # A rename cannot replace a folder.
        target.rename(scratch / "previous")
        new.rename(target)
    else:
        new.rename(scratch / "previous")


def exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step. False where the system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    here = AT_WORKING_FOLDER
    if rename(here, os.fsencode(first), here, os.fsencode(second), RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def _upload(new: Path, destination: Destination) -> None:
    """A bucket cannot rename, so the output is marked as incomplete while it changes."""
    destination.require_free()
    path, beside = destination.path, _changed_beside(new, destination)
    old = [path] if kind_of(path) == "file" else list(files_under(path))
    marks = {incomplete_mark(path, is_folder) for is_folder in (new.is_dir(), old != [path])}
    marks = marks if old else {incomplete_mark(path, new.is_dir())}
    for mark in marks:
        write_whole(mark, b"")
    for file in sorted(set(old) - marks, key=lambda file: file.name not in HEADERS):
        remove(file)
    inside = [file for file in new.rglob("*") if file.is_file()] if new.is_dir() else [new]
    for file in beside + sorted(inside, key=lambda file: file.name in HEADERS):
        place = path.parent / str(file.relative_to(new.parent))
        upload(file, place) if file.exists() else remove(place)
    for mark in marks:
        remove(mark)
