"""Several processes that train one model, kept in agreement."""

import contextlib
import secrets
import signal
import threading
import zlib
from collections.abc import Iterator
from types import FrameType

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.terminal import take_lost_reader
from minillm_jax._io.paths import children, remove


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: int) -> list[int]:
    """Every host's value, below 2**32. Each waits here for all the others."""
    if jax.process_count() == 1:
        return [value]
    return np.ravel(multihost_utils.process_allgather(np.uint32(value))).tolist()


@contextlib.contextmanager
def all_or_fail(mild: type[InputError] | None = None) -> Iterator[None]:
    """All hosts leave this block at once, and if one failed, all raise.

    They raise a `mild` error only if none of them met a worse one.
    """
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    gravity = 0 if own is None else 1 if mild and isinstance(own, mild) else 2
    worst = max(everyones := gather(gravity))
    if own and gravity == worst:
        raise own
    if worst:
        kind = mild if mild and worst == 1 else InputError
        raise kind(f"Host {everyones.index(worst)} could not go on; its own output says why.")


def require_same(text: str, what: str) -> None:
    same = len(set(gather(zlib.crc32(text.encode())))) == 1
    require(same, f"The hosts have different {what}; start each with the same command and data.")


def require_shared(folder: epath.Path) -> None:
    """Otherwise each host would save its shards to its own disk, and no checkpoint be whole."""
    if jax.process_count() == 1:
        return
    probe = folder / f".probe-{gather(secrets.randbits(32))[0]}"
    with all_or_fail():
        if is_first():
            probe.write_bytes(b"")
    # Listing the folder also refreshes what a network file system has cached of it.
    seen = gather(probe.name in children(folder))
    if is_first():
        remove(probe)
    require(
        all(seen),
        f"Not every host sees the same {folder}; give an --out on a shared disk or at gs://.",
    )


class StopRequest:
    """Turns a signal, a closed log or an error into a stop at a step on which all hosts agree."""

    def __init__(self, mesh: Mesh) -> None:
        self._signal = 0
        self.failure: BaseException | None = None
        self._one_each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._highest = jax.jit(jax.numpy.max, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._vote: jax.Array | int = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        on_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main else []
        if on_main and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def agreed(self) -> int:
        """The signal's number, or 0. Call it once a step: votes are counted a step late."""
        self._signal = self._signal or signal.SIGPIPE * take_lost_reader()
        if jax.process_count() == 1:
            return self._signal
        mine = np.array([self._signal], np.int32)
        shape = (self._one_each.mesh.size,)
        votes = jax.make_array_from_callback(shape, self._one_each, lambda _: mine)
        earlier, self._vote = self._vote, self._highest(votes)
        return int(earlier)

    def fail(self, error: BaseException) -> None:
        """Keeps an error, to be raised once the run is saved."""
        if isinstance(error, KeyboardInterrupt) and self._signal == signal.SIGINT:
            raise error
        self.failure, self._signal = error, self._signal or signal.SIGABRT

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
        self._signal = number
