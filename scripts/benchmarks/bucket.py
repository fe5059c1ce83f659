"""Training from a slow bucket against training from a disk, as the store grows."""

import contextlib
import functools
import importlib
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from scripts.benchmarks.commands import minillm, write_corpus
from scripts.benchmarks.race import alone, process, table
from scripts.benchmarks.training import Work

LATENCY = 0.05  # Seconds, added to each request.
MEGABYTES = (50, 500)  # Of text.


class Run(NamedTuple):
    to_first_batch: float
    step: float
    reading: float
    """The part of each step that goes to getting its batch."""


def compare(work: Work, rounds: int, pause: float | None = None) -> None:
    """With a `pause`, a stand-in for an accelerator takes each step in that time."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        sys.exit("A bucket's client must not reach a cloud: scripts/offline scripts/benchmark ...")
    rows = []
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder, process() as server:
            text, store = write_corpus(Path(folder), megabytes), Path(folder, "store")
            minillm("prepare", text, "--vocab-size", work.config.vocab_size, "--out", store)
            bucket = server.submit(_serve, store).result()
            places = {"disk": (str(store), {}), "bucket": ("gs://bucket/store", bucket)}
            turn = [(_train, work, *x, pause) for x in places.values()]
            turns = [[alone(*x) for x in turn] for _ in range(rounds)]
            size = (store / "tokens.bin").stat().st_size
        for at, place in enumerate(places):
            run = Run(*np.median([turn[at] for turn in turns], axis=0))
            ratios = [turn[0].step / turn[at].step for turn in turns]
            spread = f"{statistics.median(ratios):.1%} ({min(ratios):.1%}-{max(ratios):.1%})"
            rows.append(
                [
                    *(f"{size / 1e6:.0f} MB", place, f"{run.to_first_batch:.1f} s"),
                    *(f"{work.tokens / run.step:,.0f}", spread if at else ""),
                    f"{run.reading / run.step:.2%}",
                ]
            )
    header = ["store", "on a", "to the first batch", "tokens/s", "of the disk's (range)", "reading"]
    steps = f"Training {work}" + (
        f", on a stand-in whose steps take {pause * 1e3:.0f} ms" if pause else ""
    )
    table(f"{steps}, with {LATENCY * 1e3:.0f} ms added to each request", header, rows)


def _serve(store: Path) -> dict[str, str]:
    """Goes on serving for as long as its process lives."""
    emulator = importlib.import_module("tests.storage.emulator").shared_emulator()
    for file in store.iterdir():
        emulator.put(f"store/{file.name}", file.read_bytes())
    # It would copy a whole object for each range, on the cores that train.
    emulator.storage.get_file = functools.cache(emulator.storage.get_file)
    emulator.latency = LATENCY
    return emulator.environment()


class _Result:
    def __init__(self, due: float) -> None:
        self.due = due

    def is_ready(self) -> bool:
        return time.perf_counter() >= self.due

    def __float__(self) -> float:
        time.sleep(max(self.due - time.perf_counter(), 0))
        return 0.0


class _Device:
    """Takes one step after another in the background, and none of the host's cores."""

    def __init__(self, pause: float) -> None:
        self._pause, self._due = pause, 0.0

    def __call__(self, state: Any, *_: Any) -> Any:
        from minillm_jax._train.step import StepResult

        self._due = max(self._due, time.perf_counter()) + self._pause
        return state, StepResult._make([_Result(self._due), 0.0, {}])


def _train(work: Work, data: str, environment: dict[str, str], pause: float | None) -> Run:
    os.environ.update(environment)
    import fsspec

    from minillm_jax import train
    from minillm_jax._data.batches.batch import on_devices

    fsspec.config.conf["gcs"] = {"token": "anon"}
    times = []

    def timed_batch(*arguments: Any) -> Any:
        asked, batch = time.perf_counter(), on_devices(*arguments)
        times.append((asked, time.perf_counter()))
        return batch

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
        if pause:
            device = _Device(pause)
            patches.enter_context(
                mock.patch("minillm_jax._train.step.compile_step", lambda _: device)
            )
        os.environ["XDG_CACHE_HOME"], start = f"{folder}/cache", time.perf_counter()
        with mock.patch("minillm_jax._train.loop.on_devices", timed_batch):
            train(data=data, out=f"{folder}/run", eval_every=0, **work.settings)
    asked, got = np.transpose(times[1:])  # The first step compiles.
    return Run(times[0][1] - start, np.diff(asked).mean(), (got - asked).mean())
