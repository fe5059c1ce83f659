"""One archive with all that a host needs: this package as it is, the user's files, and the job."""

import io
import json
import os
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from minillm_jax._launch import host
from minillm_jax._launch.files import PACKAGES

ENTRY_POINT = b"#!/usr/bin/env python\nfrom minillm_jax._cli.main import main\nmain()\n"


@dataclass(frozen=True, kw_only=True)
class Work:
    command: Sequence[str]
    files: Mapping[Path, Path]
    install: Sequence[str]
    """Further arguments of `pip install`."""
    secrets: Mapping[str, str]
    """Variables of the environment. They go in a file, as anyone can read a command line."""


def write_archive(work: Work, launch: str, path: Path) -> None:
    """The files keep their places around the working folder, so relative paths need no change."""
    root = Path(os.path.commonpath([Path.cwd(), *(file.parent for file in work.files)]))
    folder = Path.cwd().relative_to(root)
    job = {"launch": launch, "command": work.command, "folder": str(folder)}
    job["install"] = [x.replace("{folder}", str(host.WORK / folder), 1) for x in work.install]
    made = {
        "job.json": (json.dumps(job).encode(), 0o600),
        "secrets.json": (json.dumps(dict(work.secrets)).encode(), 0o600),
        "bin/minillm": (ENTRY_POINT, 0o755),
    }
    path.touch(0o600)
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in PACKAGES:
            source = Path(__file__).parents[2] / name
            archive.add(source, host.JOB / "source" / name, filter=_without_bytecode)
        for place, file in work.files.items():
            archive.add(file, host.WORK / place.relative_to(root))
        for name, (content, mode) in made.items():
            entry = tarfile.TarInfo(str(host.JOB / name))
            entry.size, entry.mode, entry.mtime = len(content), mode, int(path.stat().st_mtime)
            archive.addfile(entry, io.BytesIO(content))


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.mode |= 0o200  # An installed package may be read-only, and the next launch replaces it.
    return None if "__pycache__" in entry.name else entry
