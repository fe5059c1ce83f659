"""Standard output and error, whose reader may go away at any time."""

import contextlib
import os
import re
import select
import sys
from collections.abc import Iterator
from typing import TextIO

from minillm_jax._base.errors import printable

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_has_lost_its_reader = False


def echo(*lines: object) -> None:
    """Prints results, which may quote anyone's files."""
    print(*(printable(str(line), keep="\n") for line in lines), sep="\n")


def echo_text(text: str) -> None:
    """A model's text. A pipe gets it as it is, and a terminal without control characters."""
    shown = CONTROLS.sub(lambda x: printable(x[0]), text) if sys.stdout.isatty() else text
    print(shown, end="", flush=True)


def tell(text: str) -> None:
    with logging_to(sys.stderr):
        print(printable(text, keep="\n"), file=sys.stderr)


@contextlib.contextmanager
def logging_to(stream: TextIO) -> Iterator[None]:
    """A log that cannot be written raises nothing, so that a run can still be saved."""
    try:
        yield
    except OSError:
        silence_if_closed(stream)


def silence_if_closed(stream: TextIO) -> bool:
    """Whether it is a pipe that no one reads. What is written to it from now on is dropped."""
    global _has_lost_its_reader
    with contextlib.suppress(OSError, ValueError):  # It may be no real file.
        (poller := select.poll()).register(stream, select.POLLERR | select.POLLHUP)
        if poller.poll(0):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            _has_lost_its_reader = True
            return True
    return False


def take_lost_reader() -> bool:
    """Whether a pipe has been found closed since this was last asked."""
    global _has_lost_its_reader
    lost, _has_lost_its_reader = _has_lost_its_reader, False
    return lost
