"""Whether this machine's GPU or TPU computes the right thing, and which flags train fastest."""

import argparse
import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

from scripts.accelerator import checks
from scripts.accelerator.report import TITLE, Report
from scripts.accelerator.speed import Stopwatch, briefly_measured

PACKAGES = ("jax", "libtpu", "flax", "torch", "nvidia-cudnn")
CHECKS = {
    x.__name__: x
    for x in (checks.parity, checks.kernel, checks.runs, checks.features, checks.inference)
}
PARTS = ("speed", *CHECKS, "levers", "forms")
"""The most wanted first, since the time may run out."""


def check(report: Report, name: str) -> None:
    report.table("Checks", ["", "found", "limit", ""])
    for x in report.each_of(CHECKS[name]):
        if isinstance(x, str):
            report.row(f"the check of {name}", x, "", "FAILS")
        else:
            report.row(x.what, f"{x.error:.2g}", f"{x.limit:.2g}", "ok" if x.passes else "FAILS")
        report.failed |= isinstance(x, str) or not x.passes


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check_accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default="accelerator.md", help="the report's file")
    parser.add_argument("--minutes", type=float, default=8, help="when to stop (default: 8)")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run, in this order"
    )
    flags = parser.parse_args()
    parts = [x for x in dict.fromkeys(flags.only) if x in CHECKS or not flags.no_timing]
    if not parts:
        parser.error("--no-timing leaves none of the parts that --only names")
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
        [machine] = report.each_of(briefly_measured)
        report.say(str(machine))
        if isinstance(machine, str):
            sys.exit(1)
        if machine.platform == "cpu":
            report.say("\nJAX sees no GPU or TPU (install the cuda or tpu extra), so a CPU runs.")
        stopwatch = Stopwatch(report, machine)
        for part in parts:
            check(report, part) if part in CHECKS else getattr(stopwatch, part)()
        stopwatch.conclude()
    ran = (
        "Every check passed." if {*CHECKS} <= {*parts} else f"Nothing failed in {', '.join(parts)}."
    )
    report.say("\nA check FAILED." if report.failed else f"\n{ran}")
    print(f"The report is in {out}.")
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
