"""The files that a path, a pattern or a Hub address stands for."""

import atexit
import functools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fsspec.utils import glob_translate

from minillm_jax._base.errors import require
from minillm_jax._data.read.files import DataFile
from minillm_jax._io.hub import DATA_SETS, data_set_files
from minillm_jax._io.paths import bucket_of, children, is_local, kind_of, locate, retried
from minillm_jax._io.transfer import local_copy, version_in

WILDCARD = re.compile(r"[*?[]")


class Found(NamedTuple):
    files: dict[PurePosixPath, DataFile]
    """By their paths inside the folder, in order."""
    is_one_file: bool = False
    is_pattern: bool = False
    passed: tuple[str, ...] = ()
    """Hidden files and folders."""
    linked: tuple[str, ...] = ()
    """Folders that another path has led to already."""


def find(source: str) -> Found:
    """Nothing, if there is nothing. A path that exists is never a pattern."""
    if source.startswith(DATA_SETS):
        return _on_the_hub(source)
    path = str(locate(source))
    kind = None if WILDCARD.search(path) and not is_local(path) else kind_of(path)
    if kind == "file":
        return Found({PurePosixPath(Path(path).name): _file(path)}, is_one_file=True)
    if kind == "folder":
        return _under(path)
    parts = path.split("/")
    fixed = next((at for at in range(len(parts)) if _is_pattern(parts[: at + 1])), None)
    if fixed is None:
        return Found({})
    deepest = None if "**" in path else len(parts) - fixed
    return _under("/".join(parts[:fixed]) or "/", "/".join(parts[fixed:]), deepest)


def _is_pattern(parts: list[str]) -> bool:
    path = "/".join(parts)
    return bool(WILDCARD.search(parts[-1])) and not (is_local(path) and os.path.lexists(path))


def _under(folder: str, pattern: str | None = None, deepest: int | None = None) -> Found:
    hidden: list[str] = []
    linked: list[str] = []
    if not is_local(folder):
        inside = folder.partition("://")[2].rstrip("/") + "/"
        listed = retried(lambda: bucket_of(folder).find(folder, detail=True))
        files = {
            name.removeprefix(inside): _in_a_bucket(f"{folder}/{name.removeprefix(inside)}", facts)
            for name, facts in listed.items()
            if name.startswith(inside) and not name.endswith("/")
        }
        return _chosen(files, pattern)
    seen = {os.path.realpath(folder)}
    # Where a pattern has a fixed depth, folders that cannot match it are not walked.
    steps = (
        [re.compile(glob_translate(x)) for x in pattern.split("/")] if pattern and deepest else []
    )

    def walk(parts: tuple[str, ...]) -> Iterator[tuple[str, DataFile]]:
        here = Path(folder, *parts)
        for name in sorted(children(here), key=lambda name: (here / name).is_symlink()):
            if len(parts) < len(steps) and not steps[len(parts)].match(name):
                continue
            if name.startswith("."):
                hidden.append(str(here / name))
            elif kind_of(here / name) == "file":
                yield "/".join((*parts, name)), _file(str(here / name))
            elif (real := os.path.realpath(here / name)) in seen:
                linked.append(str(here / name))
            else:
                seen.add(real)
                yield from walk((*parts, name))

    found = _chosen(dict(walk(())), pattern)
    return found._replace(passed=() if pattern else tuple(hidden), linked=tuple(linked))


def _chosen(files: dict[str, DataFile], pattern: str | None) -> Found:
    """A pattern that matches a folder takes all of it."""
    paths = sorted(map(PurePosixPath, files), key=_natural_order)
    if pattern:
        matches = re.compile(glob_translate(pattern)).match
        paths = [path for path in paths if any(matches(str(x)) for x in (path, *path.parents[:-1]))]
    hidden = {path for path in paths if any(part.startswith(".") for part in path.parts)}
    return Found(
        {path: files[str(path)] for path in paths if path not in hidden},
        is_pattern=bool(pattern),
        passed=tuple(files[str(path)].name for path in sorted(hidden)),
    )


def _natural_order(path: PurePosixPath) -> list[tuple[str, str]]:
    """`part-2` comes before `part-10`."""
    return [(re.sub(r"[0-9]+", lambda x: x[0].zfill(24), part), part) for part in path.parts]


def _file(path: str) -> DataFile:
    if not is_local(path):
        return _in_a_bucket(path, retried(lambda: bucket_of(path).info(path)))
    facts = Path(path).stat()
    identity, copy = (facts.st_dev, facts.st_ino or os.path.realpath(path)), Path(path)
    if not stat.S_ISREG(facts.st_mode):
        facts = (copy := _kept(path, identity)).stat()
    return DataFile(path, facts.st_size, str(facts.st_mtime_ns), identity, lambda: copy)


@functools.cache
def _kept(pipe: str, identity: object) -> Path:
    """A pipe can be read only once."""
    require(
        Path(pipe).is_fifo() or pipe in (os.devnull, "/dev/stdin"),
        f"{pipe} is a device or a socket, not a file.",
    )
    with tempfile.NamedTemporaryFile(delete=False) as copy, Path(pipe).open("rb") as source:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        shutil.copyfileobj(source, copy)
    return Path(copy.name)


def _in_a_bucket(address: str, facts: dict) -> DataFile:
    size, version = int(facts["size"]), version_in(facts)
    return DataFile(address, size, version, address, lambda: local_copy(locate(address)))


def _on_the_hub(source: str) -> Found:
    root, inside, listed = data_set_files(source)
    files = {
        name: DataFile(f"{root}/{name}", size, version, f"{root}/{name}", fetch)
        for name, (size, version, fetch) in listed.items()
    }
    if inside in files:
        return Found({PurePosixPath(inside): files[inside]}, is_one_file=True)
    parts = inside.split("/") if inside else []
    fixed = next((at for at, part in enumerate(parts) if WILDCARD.search(part)), len(parts))
    folder = "".join(f"{part}/" for part in parts[:fixed])
    under = {name.removeprefix(folder): x for name, x in files.items() if name.startswith(folder)}
    return _chosen(under, "/".join(parts[fixed:]) or None)
