"""Progress bars on standard error, shown when the `minillm` logger is at level INFO."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from minillm_jax._base.errors import log
from minillm_jax._base.terminal import logging_to

SECONDS_BETWEEN_LINES = 10

Advance = Callable[..., None]


class _Log:
    """Standard error. Given the real one, rich would exit the program on a closed pipe."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def write(self, text: str) -> None:
        with logging_to(self._stream):
            self._stream.write(text)
            self._stream.flush()

    def flush(self) -> None:
        """Each write has done that."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def progress(title: str, total: float | None, done: float = 0) -> Iterator[Advance]:
    """Yield `advance(amount, note="")`. A log file gets a line now and then instead of a bar."""
    console = Console(file=_Log())  # type: ignore[arg-type]
    shown = log.isEnabledFor(logging.INFO)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not shown,
    )
    task = bar.add_task(title, total=total, completed=int(done), note="")
    last_line = time.monotonic()

    def advance(amount: float, note: str = "") -> None:
        nonlocal last_line
        bar.update(task, advance=amount, note=note)
        due = time.monotonic() - last_line > SECONDS_BETWEEN_LINES
        if shown and due and not console.is_terminal:
            console.print(bar.get_renderable())
            last_line = time.monotonic()

    with bar:
        yield advance
