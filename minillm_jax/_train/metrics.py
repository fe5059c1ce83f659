"""`metrics.jsonl` and the TensorBoard log. A bucket gets them at each checkpoint."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from minillm_jax._files import is_local, upload, write_whole

METRICS = "metrics.jsonl"


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    lines = (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):  # A kill can cut the last line short.
            rows.append(json.loads(line))
    return rows


class MetricsLog:
    def __init__(self, run: epath.Path, local: Path, steps_done: int) -> None:
        from tensorboardX import SummaryWriter  # Slow to import.

        self._run, self._local = run, local
        # Steps after the checkpoint are about to be taken again.
        kept = [_line(row) for row in read_metrics(run) if row["step"] <= steps_done]
        write_whole(epath.Path(local / METRICS), b"".join(kept))
        self._file = (local / METRICS).open("ab", buffering=0)
        self._board = SummaryWriter(str(local / "tensorboard"), purge_step=steps_done + 1)

    def write(self, row: Mapping[str, Any]) -> None:
        self._file.write(_line(row))
        for name in row.keys() - {"step"}:
            self._board.add_scalar(name, row[name], row["step"])

    def make_durable(self) -> None:
        """Before a checkpoint commits, so that no step in it can lack its line."""
        os.fsync(self._file.fileno())
        self._board.flush()
        if not is_local(self._run):
            upload(self._local, self._run)

    def close(self) -> None:
        self._board.close()
        self.make_durable()
        self._file.close()


@contextlib.contextmanager
def open_metrics(run: epath.Path, steps_done: int) -> Iterator[MetricsLog]:
    folder = contextlib.nullcontext(str(run)) if is_local(run) else tempfile.TemporaryDirectory()
    with folder as local, contextlib.closing(MetricsLog(run, Path(local), steps_done)) as metrics:
        yield metrics


def _line(row: Mapping[str, Any]) -> bytes:
    """JSON has no NaN, which a loss's own metric may be."""
    strict = {name: x if x is not None and math.isfinite(x) else None for name, x in row.items()}
    return (json.dumps(strict) + "\n").encode()
