"""`metrics.jsonl`, the samples and the TensorBoard log. A bucket gets them at each checkpoint."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from minillm_jax._base.errors import require, writing
from minillm_jax._io.documents import parse_json
from minillm_jax._io.paths import exists, is_local, read_bytes, write_whole
from minillm_jax._io.transfer import upload
from minillm_jax._train.logs.tensorboard import Board

METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"


def read_metrics(run: epath.Path) -> list[dict[str, Any]]:
    lines = read_bytes(run / METRICS).split(b"\n") if exists(run / METRICS) else [b""]
    with contextlib.suppress(ValueError):  # A kill can cut the last line short.
        lines += [b""] if parse_json(lines[-1], METRICS) else []
    rows = []
    for number, line in enumerate(lines[:-1], 1):
        if line.strip():
            rows.append(parse_json(line, where := f"{run / METRICS}, line {number},"))
            numbers = all(x is None or type(x) in (int, float) for x in rows[-1].values())
            require(
                numbers and type(rows[-1].get("step")) is int,
                f"{where} is not a step with its numbers; repair or delete that line.",
            )
    return rows


def copy_metrics(source: epath.Path, target: epath.Path, until: int) -> None:
    rows = (row for row in read_metrics(source) if row["step"] <= until)
    write_whole(target / METRICS, b"".join(map(_line, rows)))


class MetricsLog:
    def __init__(self, run: epath.Path, local: Path, steps_done: int) -> None:
        self._run, self._local = run, local / METRICS
        # Steps after the checkpoint are about to be taken again.
        kept = [_line(row) for row in read_metrics(run) if row["step"] <= steps_done]
        with writing(run / METRICS):
            write_whole(self._local, b"".join(kept))
            self._file = self._local.open("ab", buffering=0)
        self._board, self._steps_done = Board(local, steps_done), steps_done
        self._samples: bytes | None = None

    def write_samples(self, step: int, samples: Sequence[tuple[str, str]]) -> None:
        file = self._run / SAMPLES
        if self._samples is None:
            lines = read_bytes(file).splitlines(keepends=True) if exists(file) else []
            rows = [(parse_json(line, file), line) for line in lines if line.strip()]
            require(
                all(type(row.get("step")) is int and "text" in row for row, _ in rows),
                f"{file} is not a run's samples; move it, and run the same command again.",
            )
            self._samples = b"".join(line for row, line in rows if row["step"] <= self._steps_done)
        for prompt, text in samples:
            row = {"step": step, "prompt": prompt, "text": text}
            self._samples += f"{json.dumps(row)}\n".encode()
        with writing(file):
            write_whole(file, self._samples)

    def write(self, row: Mapping[str, Any]) -> None:
        with writing(self._run / METRICS):
            self._local.stat()  # If it has been deleted, the line would go nowhere.
            line = _line(row)
            while line:  # A disk that is filling up takes a part, and fails only on the rest.
                line = line[self._file.write(line) :]
        self._board.write(row)

    def make_durable(self) -> None:
        """Before a checkpoint commits, so that no step in it can lack its line."""
        bucket = None if is_local(self._run) else self._run
        with writing(self._run / METRICS):
            os.fsync(self._file.fileno())
            if bucket:
                upload(self._local, bucket / METRICS)
        self._board.flush(bucket)

    def close(self) -> None:
        self._board.close()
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
