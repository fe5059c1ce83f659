"""Whether this machine's GPU or TPU computes the right thing, and which flags train fastest."""

import argparse
import functools
import importlib.metadata
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from minillm_jax._base.errors import cause_of
from minillm_jax._model.sizes import flops_per_token
from scripts.accelerator import checks, speed
from scripts.benchmarks import peers
from scripts.benchmarks.machine import Machine, measure
from scripts.benchmarks.race import process

T = TypeVar("T")
TITLE = "# minillm-jax on this machine"
PACKAGES = ("jax", "libtpu", "flax", "torch", "nvidia-cudnn")
NOISE = 1.02  # A choice must win by more than this.


class Report:
    """Each line is in the file at once, so whatever ends the check loses nothing."""

    def __init__(self, path: Path, minutes: float) -> None:
        self._file, self._end = path.open("w", buffering=1), time.monotonic() + 60 * minutes - 5
        self.failed = False

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._file.write(f"{text}\n")

    def row(self, *cells: str) -> None:
        self.say(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |")

    def table(self, title: str, header: Sequence[str]) -> None:
        self.say(f"\n## {title}\n")
        self.row(*header)
        self.row(*["---"] * len(header))

    def in_time(self, work: Callable[[], T]) -> T | str:
        """Its result from a fresh process, which has the device to itself, or why there is none."""
        if (left := self._end - time.monotonic()) <= 0:
            return "not run: out of time"
        with process() as worker:
            try:
                return worker.submit(work).result(left)
            except TimeoutError:
                for child in multiprocessing.active_children():
                    child.kill()
                return "stopped: out of time"
            except Exception as error:
                return f"failed: {cause_of(error)[:300]}"


def check(report: Report) -> None:
    report.table("Checks", ["", "found", "limit", ""])
    for one in (checks.parity, checks.kernel, checks.runs):
        findings = report.in_time(one)
        if isinstance(findings, str):
            report.row(f"the check of {one.__name__}", findings, "", "FAILS")
            report.failed = True
            continue
        for x in findings:
            report.row(x.what, f"{x.error:.2g}", f"{x.limit:.2g}", "ok" if x.passes else "FAILS")
            report.failed |= not x.passes


def time_choices(report: Report, machine: Machine) -> None:
    work, on_cpu = speed.workload(machine), machine.platform == "cpu"
    peak = machine.stated_peak or machine.flops["float32" if on_cpu else "bfloat16"]
    share = "MFU" if machine.stated_peak else "of the matmul rate"
    report.table(f"Training {work}", ["", "attention", "tokens/s", share, "start", "peak memory"])

    def rate(name: str, timed: Callable[[], speed.Timing], devices: int = machine.devices) -> float:
        if isinstance(found := report.in_time(timed), str):
            report.row(name, "", found, "", "", "")
            return 0
        flops = found.tokens_per_s * flops_per_token(work.config, work.seq_len)
        report.row(
            *(name, found.kernel, f"{found.tokens_per_s:,.0f}"),
            f"{flops / peak * machine.devices / devices:.1%}",
            *(f"{found.first_step_seconds:.0f} s", f"{found.peak_bytes / 2**30:.2f} GiB"),
        )
        return found.tokens_per_s

    def ours(settings: dict[str, Any]) -> float:
        name = f"minillm-jax {speed.as_flags(settings)}".strip()
        return rate(name, functools.partial(speed.ours, work, settings))

    rates = {"the defaults": (usual := ours({})) * NOISE}
    report.failed |= not usual
    wanted = {"gpu": "cuda"}.get(machine.platform, machine.platform)
    if importlib.util.find_spec("torch") and report.in_time(peers.device) == wanted:
        on_one = speed.workload(machine._replace(devices=1))
        compiled = functools.partial(speed.pytorch, on_one, True, on_cpu)
        rate("torch.compile" + ", on one device" * (machine.devices > 1), compiled, devices=1)
    else:
        report.row("torch.compile", "", "not run: no PyTorch for this device", "", "", "")
    rates |= {speed.as_flags(x): ours(x) for x in speed.choices(machine.platform)}
    if any(rates.values()):
        best = max(rates, key=rates.__getitem__)
        report.say(f"\nThe best flags of those that were timed: {best}")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check_accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default="accelerator.md", help="the report's file")
    parser.add_argument("--minutes", type=float, default=8, help="when to stop (default: 8)")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    flags = parser.parse_args()
    out = Path(os.environ.get("CALLED_FROM", "."), flags.out)
    if not 0 < flags.minutes < 1e4:
        parser.error("--minutes must be above 0")
    try:
        if out.exists() and not out.read_bytes().startswith(TITLE.encode()):
            parser.error(f"{out} is not a report of this check; choose another --out")
        report = Report(out, flags.minutes)
    except OSError as error:
        parser.error(str(error))
    report.say(f"{TITLE}\n")
    installed = {f"{x.name} {x.version}" for x in importlib.metadata.distributions()}
    report.say(", ".join(sorted(x for x in installed if x.startswith(PACKAGES))) + "\n")
    with tempfile.TemporaryDirectory() as cache:  # Empty, so that each start really compiles.
        os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        report.say(str(machine := report.in_time(measure)))
        if isinstance(machine, str):
            sys.exit(1)
        if machine.platform == "cpu":
            report.say("\nJAX sees no GPU or TPU (install the cuda or tpu extra), so a CPU runs.")
        check(report)
        if not flags.no_timing:
            time_choices(report, machine)
    report.say("\nA check FAILED." if report.failed else "\nEvery check passed.")
    print(f"The report is in {out}.")
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
