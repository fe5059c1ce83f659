"""Contenders timed in turn, each in a process of its own, so that noise falls on all alike."""

import contextlib
import functools
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from minillm_jax._base.errors import CheckFailed, cause_of
from scripts.benchmarks import deadline

T = TypeVar("T")

Lap = Callable[[], Sequence[float]]
"""Does a few units of work. Returns the time at the start, and at the end of each unit."""
Contender = Callable[[], Lap]

OURS = "minillm-jax"
MOST_STOLEN = 0.03
"""Of a lap's CPU time. A round in which the host took more for other guests is run again."""

_lap: Lap
_peak_of_a_program = 0


class Turn(NamedTuple):
    rate: float
    stolen: float


class Result(NamedTuple):
    rates: list[float]
    """Tokens a second in each round."""
    compile_seconds: float
    peak_bytes: int
    stolen: list[float]
    """The share of each of those rounds that the host took."""
    repeated_rounds: int
    failure: str = ""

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


def our_versions(contender: Contender, checkout: Path | None, on_cpu: bool) -> dict[str, Contender]:
    """This checkout's, what a CPU with no compiler gets, and another checkout's if there is one."""
    versions = {OURS: contender}
    if on_cpu:
        versions[f"{OURS} with no kernels"] = functools.partial(_with_no_kernels, contender)
    if checkout:
        commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"])
        other = functools.partial(_from_checkout, checkout, contender)
        versions[f"{OURS} at {commit.decode().strip()}"] = other
    return versions


def _with_no_kernels(contender: Contender) -> Lap:
    os.environ["MINILLM_CPU_KERNELS"] = "0"
    return contender()


def _from_checkout(checkout: Path, contender: Contender) -> Lap:
    for name in [x for x in sys.modules if x.partition(".")[0] in ("minillm_jax", "bridge")]:
        del sys.modules[name]
    sys.path.insert(0, str(checkout.resolve()))
    return contender()


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def alone(function: Callable[..., T], *arguments: Any) -> T:
    """In a fresh process. The one that directs a race must never take the accelerator."""
    with process() as worker:
        return worker.submit(function, *arguments).result()


def race(contenders: Mapping[str, Contender], tokens: int, rounds: int) -> dict[str, Result]:
    """`tokens` are those of one unit. The first unit of a lap is not counted.

    A contender that fails, as for lack of memory, drops out, and the others go on.
    """
    failures: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        # A cache each, or a second commit with the same program would not have to compile it.
        caches = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in contenders}
        workers = {name: stack.enter_context(process()) for name in contenders}

        def of_each(work: Callable[[str], Callable[[], T]]) -> dict[str, T]:
            found = {}
            for name in [x for x in contenders if x not in failures and not deadline.has_passed()]:
                try:
                    found[name] = workers[name].submit(work(name)).result()
                except Exception as error:
                    if not deadline.has_passed():
                        failures[name] = f"failed: {cause_of(error)[:200]}"
                    workers[name].shutdown()  # So that the others get its memory.
            return found

        first = of_each(lambda x: functools.partial(_begin, contenders[x], caches[x], tokens))
        kept, repeats = calmest(
            lambda: of_each(lambda _: functools.partial(_again, tokens)), rounds
        )
    kept = kept or [{name: warm_up for name, (*_, warm_up) in first.items()}]
    results = {}
    for name in contenders:
        if name in failures or name not in first:
            results[name] = Result(
                [math.nan], 0, 0, [0], repeats, failures.get(name, "out of time")
            )
            continue
        rates, stolen = map(list, zip(*(turns[name] for turns in kept), strict=True))
        compiling = max(first[name][0] - tokens / statistics.median(rates), 0)
        results[name] = Result(rates, compiling, first[name][1], stolen, repeats)
    return results


def calmest(
    one_round: Callable[[], dict[str, Turn]], rounds: int
) -> tuple[list[dict[str, Turn]], int]:
    """That many rounds, out of up to twice as many, and how many more were run."""

    def worst(turns: dict[str, Turn]) -> float:
        return max((turn.stolen for turn in turns.values()), default=0)

    run: list[dict[str, Turn]] = []
    while sum(worst(turns) <= MOST_STOLEN for turns in run) < rounds and len(run) < 2 * rounds:
        turns = one_round()
        if deadline.has_passed():
            break
        run.append(turns)
    return sorted(run, key=worst)[:rounds], max(len(run) - rounds, 0)


def turn(lap: Lap, tokens: int) -> Turn:
    before, times = _cpu_ticks(), lap()
    busy, stolen = (now - then for now, then in zip(_cpu_ticks(), before, strict=True))
    return Turn(tokens * (len(times) - 2) / (times[-1] - times[1]), stolen / max(busy + stolen, 1))


def _cpu_ticks() -> tuple[int, int]:
    """How long all cores have worked, and how long the host has kept them waiting."""
    line = Path("/proc/stat").read_text().split()
    user, nice, system, _idle, _waiting, hard, soft, stolen = map(int, line[1:9])
    return user + nice + system + hard + soft, stolen


def output_of(command: Sequence[object]) -> str:
    """Runs a contender that is a program of its own, and notes its memory for the race."""
    global _peak_of_a_program
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    _peak_of_a_program = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    return result.stdout


def _begin(contender: Contender, cache: str, tokens: int) -> tuple[float, int, Turn]:
    """The first unit's time, and the peak memory and rate of the first lap, a whole run."""
    global _lap
    os.environ.update(  # Empty caches, so that the first lap really compiles.
        JAX_COMPILATION_CACHE_DIR=cache,
        TORCHINDUCTOR_CACHE_DIR=cache,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )
    _lap = contender()
    times = _lap()
    return times[1] - times[0], peak_bytes(), turn(lambda: times, tokens)


def _again(tokens: int) -> Turn:
    return turn(_lap, tokens)


def peak_bytes() -> int:
    """On the accelerator if this process used one, and otherwise resident."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    has_started = jax and sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    if jax and has_started and (statistics := jax.local_devices()[0].memory_stats()):
        return statistics["peak_bytes_in_use"]
    return _peak_of_a_program or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def report(title: str, results: Mapping[str, Result], ceiling: float, of: str) -> None:
    """Ratios are the first contender's rate over each other's, with their range by round."""
    ours = next(iter(results.values()))

    def ratio(other: Result) -> str:
        if ours.failure:
            return ""
        each = [one / theirs for one, theirs in zip(ours.rates, other.rates, strict=True)]
        return f"{ours.rate / other.rate:.2f}x ({min(each):.2f}-{max(each):.2f})"

    rows = [
        [name, result.failure.replace("|", "/"), *[""] * 4]
        if result.failure
        else [
            *(name, f"{result.rate:,.{int(result.rate < 100)}f}"),
            "" if result is ours else ratio(result),
            *(f"{result.compile_seconds:.0f} s", f"{result.peak_bytes / 2**30:.2f} GiB"),
            f"{result.rate / ceiling:.0%}",
        ]
        for name, result in results.items()
    ]
    table(title, ["", "tokens/s", "our ratio (range)", "compile", "peak memory", of], rows)
    failed = [name for name, result in results.items() if result.failure]
    peers = [name for name in results if not name.startswith(OURS) and name not in failed]
    if peers and not ours.failure:
        fastest = max(peers, key=lambda name: results[name].rate)
        print(f"\nAgainst the fastest peer ({fastest}): {ratio(results[fastest])}.")
    stolen = max(max(result.stolen) for result in results.values())
    print(
        f"The host stole up to {stolen:.1%} of a lap's CPU time, and {ours.repeated_rounds} rounds "
        "were run again.",
        flush=True,
    )
    if failed:
        raise CheckFailed(f"There is no figure for {', '.join(failed)}.")
