"""Muon against AdamW: the `demo` model's validation loss on Python's standard library."""

import json
import os
import queue
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.benchmarks.commands import minillm, standard_library
from scripts.benchmarks.race import alone, table

SEEDS = (0, 1, 2)
TUNED = {"schedule": "wsd", "lr": 5e-3, "beta1": 0.7, "warmup_steps": 233, "cooldown_steps": 210}
"""Like Muon's defaults, the best of nine trials of 300 steps, with its lengths in proportion."""
RUNS: list[tuple[str, int, dict[str, Any]]] = [
    ("AdamW, the preset's recipe", 600, {}),
    ("Muon", 300, {"optimizer": "muon"}),
    ("AdamW, the preset's recipe", 1000, {}),
    ("Muon", 500, {"optimizer": "muon"}),
    ("AdamW, tuned", 700, TUNED),
]


def compare() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "library.txt").write_bytes(standard_library())
        minillm("prepare", f"{folder}/library.txt", "--out", store := f"{folder}/store")
        jobs = [settings | {"steps": n, "seed": seed} for _, n, settings in RUNS for seed in SEEDS]
        cores: queue.Queue[int] = queue.Queue()
        for core in os.sched_getaffinity(0):
            cores.put(core)

        def on_a_free_core(settings: dict[str, Any]) -> tuple[float, float]:
            try:
                return alone(_train, store, settings, core := cores.get())
            finally:
                cores.put(core)

        with ThreadPoolExecutor(cores.qsize()) as pool:
            results = pool.map(on_a_free_core, jobs)
    rows = []
    for name, steps, _ in RUNS:
        losses, seconds = zip(*(next(results) for _ in SEEDS), strict=True)
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        mean, time = f"{statistics.mean(losses):.3f}", f"{statistics.median(seconds):.0f} s"
        rows.append([name, f"{steps:,}", mean, each, time])
    table(
        "Training demo, a core a run",
        ["", "steps", "validation loss", "by seed", "time in steps"],
        rows,
    )


def _train(store: str, settings: dict[str, Any], core: int) -> tuple[float, float]:
    """The loss on all that is held out, and the seconds of all steps but the one that compiles."""
    os.sched_setaffinity(0, {core})
    from minillm_jax import train

    with tempfile.TemporaryDirectory() as run:
        once: dict[str, Any] = dict.fromkeys(("eval_every", "save_every", "eval_sequences"), 10**6)
        train(data=store, out=run, **once, **settings)
        rows = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    return rows[-1]["val_loss"], sum(16 * 128 / row["tokens_per_s"] for row in rows[1:])
