"""The one rule for whether a destination may be replaced: only if we could have written it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from etils import epath

from minillm_jax._base.errors import InputError, require
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import (
    LOCK,
    PathLike,
    children,
    exists,
    files_under,
    holds,
    is_local,
    kind_of,
    locked,
    require_writable_path,
)
from minillm_jax._io.transfer import INCOMPLETE, incomplete_mark

RUN_RECORD = "run.json"
PARTS_OF_A_RUN = ("checkpoints", "damaged", "tokens", "sets", "learning_dynamics")


@dataclass(frozen=True, kw_only=True)
class Output:
    """A kind of thing that a command writes."""

    noun: str
    is_one: Callable[[epath.Path], bool]
    """Judges a file or a folder by its contents."""
    could_write: Callable[[epath.Path, str], bool]
    """Whether such a folder can have a file of this relative path."""
    folders: Sequence[str] = ("checkpoints",)
    """Those that it can have at its top."""


@dataclass(frozen=True)
class Destination:
    path: epath.Path
    output: Output
    force: bool = False
    reads: Sequence[PathLike] = ()
    """Everything that the command reads."""
    for_its_run: bool = False
    """A trainer may write inside its own run."""
    beside: Sequence[str] = ()
    """The names of the files next to it that are read with it, and so are replaced with it."""

    def require_free(self) -> None:
        """Called before the work, and again before anything is replaced."""
        path, other = self.path, "choose another path"
        require_writable_path(path)
        require(
            not holds(path, *self.reads),
            f"{path} is or holds the source, which writing there would destroy; {other}.",
        )
        require(
            not holds(path, Path.cwd()),
            f"{path} is or holds the working folder; choose a path inside it.",
        )
        require(
            self.for_its_run or not _is_part_of_a_run(path), f"{path} belongs to a run; {other}."
        )
        kind = kind_of(path)
        if kind is None or (kind == "folder" and not children(path)):
            return
        interrupted = exists(incomplete_mark(path, kind == "folder"))
        require(
            self.force or interrupted,
            f"{path} already exists; {other}"
            + ("." if self.for_its_run else ", or pass --force to replace it."),
        )
        refusal = f"--force replaces only a {self.output.noun} with nothing else in it; {other}."
        if kind == "folder":
            self._require_only_ours(refusal)
        require(
            interrupted or self.output.is_one(path),
            f"{path} is not a {self.output.noun}. {refusal}",
        )

    def _require_only_ours(self, refusal: str) -> None:
        path = self.path
        if exists(path / LOCK):
            with locked(path, f"A trainer is running in {path}; choose another path."):
                pass
        for file in files_under(path):
            name = str(file.relative_to(path))
            is_ours = name in (LOCK, INCOMPLETE) or self.output.could_write(path, name)
            is_link = is_local(file) and Path(file).is_symlink()
            require(is_ours and not is_link, f"{path} holds {name}. {refusal}")
        for name in (
            children(path) if is_local(path) else ()
        ):  # An empty folder has no file to tell.
            require(
                name in self.output.folders or kind_of(path / name) == "file",
                f"{path} holds {name}. {refusal}",
            )


def _is_part_of_a_run(path: epath.Path) -> bool:
    real = epath.Path(os.path.realpath(path)) if is_local(path) else path
    parts = (
        part
        for part in (real, *real.parents)
        # A folder called base may be the user's own.
        if part.name in PARTS_OF_A_RUN or (part.name == "base" and exists(part / "checkpoint.json"))
    )
    return any(str(part.parent) != "gs://" and _is_run(part.parent) for part in parts)


def _is_run(folder: epath.Path) -> bool:
    try:
        return {"format_version", "model"} <= read_json(folder / RUN_RECORD).keys()
    except (InputError, FileNotFoundError, NotADirectoryError):
        return False
