"""The TensorBoard log. It only repeats `metrics.jsonl`, so no trouble with it stops a run.

It is written on the caller's thread. tensorboardX's own writer hangs when its thread has failed.
"""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from minillm_jax._copies import upload
from minillm_jax._errors import log

FOLDER = "tensorboard"
SECONDS_BETWEEN_FLUSHES = 10


class Board:
    def __init__(self, local: Path, steps_done: int) -> None:
        self._folder, self._flushed = local / FOLDER, time.monotonic()
        self._writer: Any = None
        with self._or_given_up():
            from tensorboardX.event_file_writer import EventsWriter  # Slow to import.
            from tensorboardX.proto.event_pb2 import SessionLog

            self._folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(self._folder / "events"), f".{secrets.token_hex(4)}")
            # TensorBoard then drops the steps that are about to be taken again.
            self._event(steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, row: Mapping[str, Any]) -> None:
        if self._writer is None:
            return
        with self._or_given_up():
            values = [{"tag": tag, "simple_value": x} for tag, x in row.items() if tag != "step"]
            self._event(row["step"], summary={"value": values})
        if time.monotonic() - self._flushed > SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self, bucket: epath.Path | None = None) -> None:
        """`bucket` is the run, if that is in one."""
        if self._writer is None:
            return
        with self._or_given_up():
            self._writer.flush()
            self._flushed = time.monotonic()
            for file in self._folder.iterdir() if bucket else ():
                upload(file, epath.Path(f"{bucket}/{FOLDER}/{file.name}"))

    def close(self) -> None:
        writer, self._writer = self._writer, None
        with contextlib.suppress(Exception):  # A flush has given the notice already.
            writer.close()

    def _event(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))

    @contextlib.contextmanager
    def _or_given_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Of the disk, the bucket or the library alike.
            log.warning("The TensorBoard log stops here (%s). Training goes on without it.", error)
            self.close()
