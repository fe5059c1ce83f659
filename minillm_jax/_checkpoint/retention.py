"""Which checkpoints a run keeps. The folder is read once, so a save costs the same however many."""

import contextlib
import math
from pathlib import Path

from minillm_jax._checkpoint.checkpoint import Checkpoint, DamagedCheckpoint
from minillm_jax._checkpoint.run_folder import KEPT, RunFolder
from minillm_jax._io.paths import exists, is_local


class Retention:
    def __init__(self, run: RunFolder, until: int) -> None:
        self._run, self._val_losses = run, run.val_losses(until)
        self._open = set(run.numbered())
        """The folders that may yet have to be cleared."""

    @property
    def best_loss(self) -> float:
        return min((x for x in self._val_losses.values() if x is not None), default=math.inf)

    def add(self, step: int, val_loss: float | None) -> None:
        self._val_losses[step] = val_loss
        self._open.add(step)

    def prune(self, keep: int) -> None:
        """Leaves the `keep` newest, the best, and those that are marked as kept or are links."""
        steps, run = sorted(self._val_losses), self._run
        scored = [(loss, step) for step, loss in self._val_losses.items() if loss is not None]
        for step in sorted(self._open - {*steps[-keep:], min(scored)[1] if scored else None}):
            folder, is_on_disk = run.checkpoint_path(step), run.is_on_disk(step)
            if is_on_disk and step > max(steps, default=-1):
                continue
            self._open.remove(step)
            if is_local(folder) and Path(folder).is_symlink():
                continue
            if is_on_disk and not self._is_whole(step):
                run.set_aside(step)
            elif not (is_on_disk and exists(folder / KEPT)):
                run.clear(step)

    def _is_whole(self, step: int) -> bool:
        with contextlib.suppress(DamagedCheckpoint):
            return bool(Checkpoint(self._run.checkpoint_path(step)))
        return False
