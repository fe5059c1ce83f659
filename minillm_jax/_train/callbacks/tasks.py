"""Scores lm-evaluation-harness's tasks as a run goes."""

from collections.abc import Callable
from typing import Any

from minillm_jax._base.errors import log
from minillm_jax._inference.tasks import Tasks, as_metrics
from minillm_jax._train.events import Callback, Event


class TaskScores(Callback):
    def __init__(
        self, tasks: Tasks, harnessed: Callable[[Any], Any], is_due: Callable[[int], bool]
    ) -> None:
        self._tasks, self._harnessed, self._is_due = tasks, harnessed, is_due

    def __call__(self, event: Event) -> None:
        if self._is_due(event.step) and event.metrics:  # Those raise if the run diverged.
            event.log(scores := as_metrics(self._tasks.score(self._harnessed(event.model))))
            each = (f"{name.removeprefix('eval/')} {value:.4g}" for name, value in scores.items())
            log.info("Step %d: %s.", event.step, ", ".join(each))
