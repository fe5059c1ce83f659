"""Ends the benchmarks at a set time, as on a machine that is rented by the minute."""

import multiprocessing
import signal

_has_passed = False


def begin(minutes: float) -> None:
    signal.signal(signal.SIGALRM, _end)
    signal.setitimer(signal.ITIMER_REAL, 60 * minutes)


def has_passed() -> bool:
    return _has_passed


def _end(*_: object) -> None:
    global _has_passed
    _has_passed = True
    for worker in multiprocessing.active_children():
        worker.kill()
    raise TimeoutError("out of time")
