"""A store while it is being written. What a kill leaves of it, the same command goes on from."""

import contextlib
import dataclasses
import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from etils import epath

from minillm_jax._base.errors import HostFault, InputError, require, validated
from minillm_jax._data.report import Report
from minillm_jax._data.store.encode import Entry
from minillm_jax._data.store.store import ANSWERS, CHECKED, INDEX, MASK, TOKENS
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import (
    LOCK,
    cache_folder,
    children,
    is_local,
    locked,
    sync,
    to_json,
    write_whole,
)

PROGRESS = "progress.json"
SECONDS_BETWEEN_COMMITS = 5.0


@dataclass
class Progress:
    plan: str
    """The digest of the files and the settings."""
    position: tuple[int, int] = (0, 0)
    """How many files are done, and how many rows or pieces of the next."""
    sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CHECKED, 0))
    part_entries: dict[int, int] = field(default_factory=dict)
    tokens: int = 0
    n_bytes: int = 0
    largest_id: int = 0
    shortest: int = 0
    longest: int = 0
    unfinished: int = 0
    """The tokens so far of a document that goes on."""
    masks_a_target: bool = False
    report: Report = field(default_factory=Report)


class Draft:
    def __init__(self, folder: Path, plan: str) -> None:
        self.folder, self.progress = folder, Progress(plan)
        self._committed_at = time.monotonic()
        with contextlib.suppress(InputError, FileNotFoundError):
            found = validated(Progress, read_json(folder / PROGRESS), PROGRESS)
            sizes = found.sizes.items()
            if found.plan == plan and all((folder / x).stat().st_size >= n for x, n in sizes):
                self.progress = found
        if not self.is_resumed:  # Its files may be linked into a store, and so are not emptied.
            for name in set(children(folder)) - {LOCK}:
                (folder / name).unlink()
            self._append({**dict.fromkeys(CHECKED, b""), INDEX: bytes(16)})
        for name, size in self.progress.sizes.items():
            os.truncate(folder / name, size)

    @property
    def is_resumed(self) -> bool:
        return self.progress.position != (0, 0)

    def add(self, entries: Sequence[Entry], part: int, dtype: str) -> None:
        if not entries:
            return
        done, ids = self.progress, np.concatenate([entry.ids for entry in entries])
        amounts = np.array([(len(entry.ids), entry.n_bytes) for entry in entries], "<i8")
        totals = np.cumsum(amounts, axis=0) + (done.tokens, done.n_bytes)  # noqa: RUF005
        masks = [entry.learnt for entry in entries if entry.learnt is not None]
        firsts = [mask[1:].argmax() + 1 if mask[1:].any() else 0 for mask in masks]
        self._append(
            {
                TOKENS: ids.astype(dtype).tobytes(),
                MASK: b"".join(mask.tobytes() for mask in masks),
                INDEX: totals.tobytes(),
                ANSWERS: np.array(firsts, "<u4").tobytes(),
            }
        )
        done.tokens, done.n_bytes = totals[-1].tolist()
        done.part_entries[part] = done.part_entries.get(part, 0) + len(entries)
        done.largest_id = max(done.largest_id, int(ids.max(initial=0)))
        done.masks_a_target |= not all(mask[1:].all() for mask in masks)
        for entry in entries:
            done.unfinished += len(entry.ids)
            if entry.ends_a_record:
                length, done.unfinished = done.unfinished, 0
                done.shortest = min(done.shortest or length, length)
                done.longest = max(done.longest, length)

    def reach(self, position: tuple[int, int], report: Report) -> None:
        self.progress.position = position
        self.progress.report.add(report)
        if time.monotonic() - self._committed_at > SECONDS_BETWEEN_COMMITS:
            self.commit()

    def commit(self) -> None:
        for name in CHECKED:
            sync(self.folder / name)
        write_whole(self.folder / PROGRESS, to_json(dataclasses.asdict(self.progress)))
        self._committed_at = time.monotonic()

    @property
    def has_committed(self) -> bool:
        return (self.folder / PROGRESS).exists()

    def _append(self, contents: dict[str, bytes]) -> None:
        for name, content in contents.items():
            with (self.folder / name).open("ab") as file:
                file.write(content)
            self.progress.sizes[name] += len(content)


@contextlib.contextmanager
def drafted(out: epath.Path, plan: str) -> Iterator[Draft]:
    """It is kept only if there is work in it, and something other than the input stopped it."""
    folder = _folder_for(out)
    folder.mkdir(parents=True, exist_ok=True)
    ours = {PROGRESS, *CHECKED, *SIDECAR_NAMES}
    strange = set(children(folder)) - {LOCK, *ours, *(f".{name}.writing" for name in ours)}
    require(not strange, f"{folder} is in the way, and is not ours; move it.")
    with locked(folder, f"Another command is writing {out}; wait for it to end."):
        keep = False
        try:
            yield Draft(folder, plan)
        except BaseException as error:
            is_bad_input = isinstance(error, InputError) and not isinstance(error, HostFault)
            keep = (folder / PROGRESS).exists() and not is_bad_input
            raise
        finally:
            if not keep:
                shutil.rmtree(folder)


def _folder_for(out: epath.Path) -> Path:
    short = hashlib.sha256(os.fsencode(out)).hexdigest()[:16]
    if not is_local(out):
        return cache_folder() / "drafts" / short
    real = Path(out).resolve()
    return real.parent / f".{real.name if len(os.fsencode(real.name)) < 200 else short}.draft"
