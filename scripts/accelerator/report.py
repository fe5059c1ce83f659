"""The report's file, and the processes whose results go into it."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from minillm_jax._base.errors import cause_of

T = TypeVar("T")
TITLE = "# minillm-jax on this machine"
OUT_OF_TIME = "not finished: out of time"


class Report:
    """Each line is in the file at once, so whatever ends the check loses nothing."""

    def __init__(self, path: Path, minutes: float) -> None:
        self._file, self._end = path.open("w", buffering=1), time.monotonic() + 60 * minutes - 5
        self._title, self.failed = "", False

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._file.write(f"{text}\n")

    def row(self, *cells: str) -> None:
        self.say(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")

    def table(self, title: str, header: Sequence[str]) -> None:
        """Begins it, unless it is the one under way."""
        if title != self._title:
            self._title = title
            self.say(f"\n## {title}\n")
            self.row(*header)
            self.row(*["---"] * len(header))

    def each_of(self, work: Callable[[], Iterable[T]]) -> Iterator[T | str]:
        """Its results as they come, and then why it broke off, if it did.

        It runs in a fresh process, which has the device to itself and may crash.
        """
        if time.monotonic() >= self._end:
            yield OUT_OF_TIME
            return
        results, to_us = multiprocessing.Pipe(duplex=False)
        worker = multiprocessing.get_context("spawn").Process(target=_send, args=(work, to_us))
        worker.start()
        to_us.close()
        try:
            while is_in_time := results.poll(max(self._end - time.monotonic(), 0)):
                if (result := results.recv()) is None:
                    break
                yield result
            yield from [] if is_in_time else [OUT_OF_TIME]
        except EOFError:
            worker.join()
            yield f"failed: its process ended with code {worker.exitcode}"
        finally:
            worker.kill()
            worker.join()


def _send(work: Callable[[], Iterable[Any]], results: Connection) -> None:
    try:
        for result in work():
            results.send(result)
    except Exception as error:
        results.send(f"failed: {cause_of(error)[:300]}")
    results.send(None)
