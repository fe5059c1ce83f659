"""Contenders timed in turn, each in a process of its own, so that noise falls on all alike."""

import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Lap = Callable[[], Sequence[float]]
"""Does a few units of work. Returns the time at the start, and at the end of each unit."""
Contender = Callable[[], Lap]

_lap: Lap


class Result(NamedTuple):
    rates: list[float]
    """Tokens a second in each round."""
    compile_seconds: float
    peak_bytes: int

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def timed(unit: Callable[[], object], count: int) -> Lap:
    def lap() -> list[float]:
        times = [time.perf_counter()]
        for _ in range(count):
            unit()
            times.append(time.perf_counter())
        return times

    return lap


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """In a fresh process. The one that directs a race must never take the accelerator."""
    with process() as worker:
        return worker.submit(function, *arguments).result()


def race(contenders: Mapping[str, Contender], tokens: int, rounds: int) -> dict[str, Result]:
    """`tokens` are those of one unit. The first unit of a lap is not counted."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        workers = {name: stack.enter_context(process()) for name in contenders}
        first = {
            name: workers[name].submit(_begin, contender, cache).result()
            for name, contender in contenders.items()
        }
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, worker in workers.items():
                times = worker.submit(_again).result()
                rates[name].append(tokens * (len(times) - 2) / (times[-1] - times[1]))
        return {
            name: Result(
                rates[name],
                max(first[name] - tokens / statistics.median(rates[name]), 0),
                worker.submit(peak_bytes).result(),
            )
            for name, worker in workers.items()
        }


def _begin(contender: Contender, cache: str) -> float:
    global _lap
    os.environ.update(  # Empty caches, so that the first lap really compiles.
        JAX_COMPILATION_CACHE_DIR=cache,
        TORCHINDUCTOR_CACHE_DIR=cache,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    _lap = contender()
    times = _lap()
    return times[1] - times[0]


def _again() -> Sequence[float]:
    return _lap()


def peak_bytes() -> int:
    """On the accelerator if this process used one, and otherwise resident."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if not torch and jax and (statistics := jax.local_devices()[0].memory_stats()):
        return statistics["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def report(title: str, results: Mapping[str, Result], ceiling: float, of: str) -> None:
    """Ratios are the first contender's rate over each other's, round by round."""
    ours, rows = next(iter(results.values())), []
    for name, result in results.items():
        ratios = [one / other for one, other in zip(ours.rates, result.rates, strict=True)]
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        rows.append(
            [
                *(name, f"{result.rate:,.0f}", "" if result is ours else ratio),
                *(f"{result.compile_seconds:.0f} s", f"{result.peak_bytes / 2**30:.2f} GiB"),
                f"{result.rate / ceiling:.0%}",
            ]
        )
    table(title, ["", "tokens/s", "our lead (range)", "compile", "peak memory", of], rows)
