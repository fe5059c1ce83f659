"""One function run on every core, each in a process of its own.

`multiprocessing` would either fork JAX's threads or run the user's script again. These processes
import only what the function needs, and end when their input does, even after `kill -9`.
"""

import collections
import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from minillm_jax._base.errors import HostFault
from minillm_jax._base.hardware import cores

T = TypeVar("T")

FEWEST_JOBS = 6  # Fewer are done sooner than a process starts.


def on_every_core(
    function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
) -> Generator[T, None, None]:
    """The results in order. Only a few jobs are taken ahead, so memory stays flat."""
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, FEWEST_JOBS))
    if len(first) < FEWEST_JOBS or cores() == 1:
        yield from itertools.starmap(function, itertools.chain(first, jobs))
        return
    pickled, own, started = pickle.dumps(function), threading.local(), []

    def run(job: tuple[Any, ...]) -> T:
        try:
            if not hasattr(own, "process"):
                started.append(process := start_process(__name__))
                own.process = process
                own.process.stdin.write(pickled)
            pickle.dump(job, own.process.stdin)
            own.process.stdin.flush()
            result, error = pickle.load(own.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise HostFault(
                f"A tokenising process ended with code {own.process.wait()}, as when memory runs "
                "out. The same command goes on from there; `taskset` gives it fewer cores."
            ) from None
        if error:
            raise error
        return result

    pool, running = ThreadPoolExecutor(cores()), collections.deque[Future[T]]()
    try:
        for job in itertools.chain(first, jobs):
            running.append(pool.submit(run, job))
            if len(running) > 2 * cores():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        for process in started:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def start_process(module: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        | {"OPENBLAS_NUM_THREADS": "1"},
        process_group=0,  # Ctrl-C is for the parent.
    )


def _serve() -> None:
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        function = pickle.load(sys.stdin.buffer)
        while job := pickle.load(sys.stdin.buffer):
            answer: tuple[Any, Exception | None]
            try:
                answer = function(*job), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
    os._exit(0)  # An orderly exit would try to flush a pipe that is gone.


if __name__ == "__main__":
    _serve()
