"""Sends a run's metrics and samples to Weights & Biases."""

import contextlib
import signal
import sys
from collections.abc import Callable
from typing import Any

from etils import epath

from minillm_jax._base.errors import CheckFailed, HostFault, import_extra
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._io.paths import cache_folder, is_local
from minillm_jax._train import hosts
from minillm_jax._train.events import Callback, Event


def import_wandb() -> Any:
    return import_extra("wandb", "wandb", "--wandb")


class Tracker(Callback):
    """It logs each step during the next, so that the devices never wait for it."""

    def __init__(self, project: str, run: epath.Path, record: RunRecord) -> None:
        entity, _, project = project.rpartition("/")
        self._options = {"entity": entity or None, "project": project, "name": run.name}
        self._folder, self._record = run if is_local(run) else cache_folder(), record
        self._session: Any = None
        self._first_unlogged_step = 0
        self._waiting: Event | None = None
        self._callers_error = sys.exception()  # If `train` is called from an except clause.

    def on_start(self, step: int, model: Callable[[], Any]) -> None:
        wandb, record = import_wandb(), self._record
        with hosts.all_or_fail():
            if not hosts.is_first():
                return
            try:
                self._session = wandb.init(
                    id=record.id,
                    resume="allow",
                    reinit="create_new",  # Or it would hand us a run that the caller has begun.
                    dir=str(self._folder),
                    **self._options,
                )
            except wandb.Error as error:
                raise HostFault(
                    f"Weights & Biases did not start ({error}). Run `wandb login`, set "
                    "WANDB_MODE=offline, or give --wandb '' to do without."
                ) from None
            self._session.config.update(record.settings, allow_val_change=True)
            self._first_unlogged_step = self._session.step

    def __call__(self, event: Event) -> None:
        self._send()
        self._waiting = event

    def on_end(self) -> None:
        with contextlib.suppress(CheckFailed):  # The step that diverged has no metrics.
            self._send()
        if not self._session:
            return
        ending = None if sys.exception() is self._callers_error else sys.exception()
        if isinstance(ending, SystemExit) and ending.code == 128 + signal.SIGTERM:
            self._session.mark_preempting()
        self._session.finish(exit_code=int(ending is not None))

    def _send(self) -> None:
        event, self._waiting = self._waiting, None
        # After a kill, it has some of the steps that are taken again.
        if event is None or self._session is None or event.step < self._first_unlogged_step:
            return
        row: dict[str, Any] = {name: x for name, x in event.metrics.items() if name != "step"}
        if event.samples:
            rows = [[event.step, *sample] for sample in event.samples]
            row["samples"] = import_wandb().Table(["step", "prompt", "text"], rows)
        self._session.log(row, step=event.step, commit=True)
