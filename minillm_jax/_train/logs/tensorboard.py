"""The TensorBoard log. It only repeats `metrics.jsonl`, so no trouble with it stops a run."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from etils import epath

from minillm_jax._base.errors import log
from minillm_jax._io.transfer import upload
from minillm_jax._train.logs import tfevents

FOLDER = "tensorboard"
SECONDS_BETWEEN_FLUSHES = 10


class Board:
    def __init__(self, local: Path, steps_done: int) -> None:
        self._folder, self._flushed = local / FOLDER, time.monotonic()
        self._file: BinaryIO | None = None
        with self._or_given_up():
            self._folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.{secrets.token_hex(4)}"
            self._file = (self._folder / name).open("wb")
            self._file.write(tfevents.start(steps_done + 1))

    def write(self, row: Mapping[str, Any]) -> None:
        if self._file is None:
            return
        with self._or_given_up():
            values = {tag: x for tag, x in row.items() if tag != "step"}
            self._file.write(tfevents.scalars(row["step"], values))
        if time.monotonic() - self._flushed > SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self, bucket: epath.Path | None = None) -> None:
        """`bucket` is the run, if that is in one."""
        if self._file is None:
            return
        with self._or_given_up():
            self._file.flush()
            self._flushed = time.monotonic()
            for file in self._folder.iterdir() if bucket else ():
                upload(file, epath.Path(f"{bucket}/{FOLDER}/{file.name}"))

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):  # A flush has given the notice already.
                file.close()

    @contextlib.contextmanager
    def _or_given_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Of the disk or the bucket's client.
            log.warning("The TensorBoard log stops here (%s). Training goes on without it.", error)
            self.close()
