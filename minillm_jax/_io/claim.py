"""Holds a folder in a bucket against other processes, as a lock does on a disk.

The claim is an object that its holder keeps rewriting, each time on the condition that nobody else
has. One that stays unchanged for `EXPIRY` is a dead holder's. No two machines' clocks are compared.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from minillm_jax._base.errors import HostFault, InputError, log, writing

EXPIRY = 60.0  # Seconds.
RENEWAL = 10.0  # Seconds between two. A bucket takes one write a second to an object.
# TensorStore's own default would wait a quarter of an hour for a bucket.
PATIENCE = {"gcs_request_retries": {"max_retries": 3, "initial_delay": "0.2s", "max_delay": "2s"}}

_held: dict[str, "Claim"] = {}


def kvstore_spec(address: str) -> dict[str, Any]:
    """How TensorStore reaches a gs:// address. Orbax knows which driver a zonal bucket needs."""
    from orbax.checkpoint._src.path import gcs_utils  # Slow to import.

    return gcs_utils.get_kvstore_for_gcs(address)


class Claim:
    def __init__(self, address: str) -> None:
        import tensorstore

        context = tensorstore.Context(PATIENCE)
        self._store = tensorstore.KvStore.open(kvstore_spec(address), context=context).result()
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "id": secrets.token_hex(8)}
        self._content = json.dumps(holder).encode()
        self._generation, self._renewed, self._turn = b"", 0.0, threading.Lock()

    def take(self, folder: str) -> bool:
        """False if its holder is alive."""
        found = self._store.read("").result()
        self._generation = found.stamp.generation
        if found.state == "value":
            log.warning("Another process has claimed %s. Waiting to see if it is alive.", folder)
            end = time.monotonic() + EXPIRY
            while time.monotonic() < end:
                time.sleep(EXPIRY / 24)
                if (now := self._store.read("").result()).stamp.generation != self._generation:
                    return now.state != "value" and self.take(folder)
        return self.renew()

    def renew(self, unless_within: float = 0) -> bool:
        """False if it has passed to another process."""
        with self._turn:
            began = time.time()  # Unlike the monotonic clock, it counts a machine's sleep.
            if 0 < began - self._renewed < unless_within:
                return True
            written = self._write(self._content, self._generation)
            if not written and (found := self._store.read("").result()).value == self._content:
                written = self._write(self._content, found.stamp.generation)  # An answer was lost.
            self._generation = written or self._generation
            self._renewed = began if written else 0
            return bool(written)

    def keep_until(self, done: threading.Event) -> None:
        while not done.wait(RENEWAL):
            with contextlib.suppress(ValueError):  # An outage. The next write will ask again.
                self.renew()
        with contextlib.suppress(ValueError):  # It then expires.
            self._write(None, self._generation)

    def _write(self, content: bytes | None, over: bytes) -> bytes:
        """The new generation, or nothing if the object's is not the one given."""
        return self._store.write("", content, if_equal=over).result().generation


@contextlib.contextmanager
def claimed(folder: str, name: str, refusal: str | None) -> Iterator[None]:
    with writing(folder):
        if not (claim := Claim(f"{folder}/{name}")).take(folder):
            raise InputError(refusal)
    keeper = threading.Thread(
        target=claim.keep_until, args=[done := threading.Event()], daemon=True
    )
    keeper.start()
    _held[folder] = claim
    try:
        yield
    finally:
        del _held[folder]
        done.set()
        keeper.join()


def require_still_claimed(path: object) -> None:
    """Before each change in a bucket. A holder that was cut off may have been taken for dead."""
    for folder, claim in list(_held.items()):
        if f"{path}/".startswith(f"{folder}/") and not claim.renew(unless_within=3 * RENEWAL):
            raise HostFault(
                f"Another trainer took {folder} over while this one could not reach the bucket. "
                "This one stops, and writes nothing more."
            )
