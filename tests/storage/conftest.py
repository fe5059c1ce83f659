"""A disk and a bucket behind one interface, on which each step of an operation can be watched."""

import contextlib
import errno
import os
import shutil
import socket
import sys
import threading
from pathlib import Path

import fsspec
import pytest

from minillm_jax._io import claim, staging
from minillm_jax._io import paths as _files

CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.truncate")
_watchers = []


def _audit(event, arguments):
    if _watchers and (event in CHANGES or (event == "open" and arguments[2] & os.O_ACCMODE)):
        _watchers[-1](arguments[0])


sys.addaudithook(_audit)


class Place:
    def states_during(self, operation):
        """What a kill would leave before each step that changes anything, and the end."""
        states = []
        with self.watching(lambda: states.append(self.state())):
            operation()
        states.append(self.state())
        return [state for at, state in enumerate(states) if state not in states[:at]]

    def failures_of(self, operation):
        """Runs it with each step failing in turn. Yields whether it said that it had succeeded."""
        start, number, steps = self.state(), 0, []

        def fail_one():
            steps.append(1)
            return len(steps) == number

        while len(steps) >= number:
            number, steps = number + 1, []
            self.restore(start)
            with self.watching(fail_one):
                succeeded = operation()
            yield succeeded


class Disk(Place):
    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch
        root.mkdir()

    def state(self):
        found = {}
        for folder, _, names in os.walk(self.root):
            found[os.path.relpath(folder, self.root)] = None
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # TensorStore works on meanwhile.
                    found[str(path.relative_to(self.root))] = path.read_bytes()
        return found

    def restore(self, state):
        shutil.rmtree(self.root)
        for name, content in state.items():
            path = self.root / name
            path.mkdir(exist_ok=True) if content is None else path.write_bytes(content)

    @contextlib.contextmanager
    def watching(self, should_fail):
        turn = threading.Lock()

        def step(path=""):
            elsewhere = isinstance(path, int) or (
                Path(path).is_absolute() and not Path(path).is_relative_to(self.root)
            )
            if not elsewhere:
                with turn:
                    if should_fail():
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        exchange, fsync = staging.exchange, os.fsync
        with self.monkeypatch.context() as patch:
            patch.setattr(staging, "exchange", lambda *paths: step() or exchange(*paths))
            patch.setattr(os, "fsync", lambda file: step() or fsync(file))
            _watchers.append(step)
            try:
                yield
            finally:
                _watchers.pop()


class Bucket(Place):
    root = "gs://bucket"

    def __init__(self, emulator):
        self.emulator = emulator

    def state(self):
        return self.emulator.objects()

    def restore(self, state):
        self.emulator.storage.wipe(keep_buckets=True)
        for name, content in state.items():
            self.emulator.put(name, content)

    @contextlib.contextmanager
    def answering(self, fault):
        self.emulator.fault = fault
        try:
            yield
        finally:
            self.emulator.fault = None

    def watching(self, should_fail):
        return self.answering(lambda method, _: method != "GET" and should_fail() and 403)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(_files, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(claim, "EXPIRY", 0.1)  # For the claim that a kill has left.
    monkeypatch.setattr(claim, "RENEWAL", 1e4)  # So that every run makes the same requests.


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path / "disk", monkeypatch)


@pytest.fixture
def bucket():
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.skip("A bucket's clients run only where there is no network; see .ci/run.")
    from tests.storage.emulator import shared_emulator

    emulator = shared_emulator()
    fsspec.config.conf.setdefault("gcs", {}).update(token="anon", use_listings_cache=False)
    emulator.storage.wipe(keep_buckets=True)
    return Bucket(emulator)


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.isolated)])
def place(request):
    return request.getfixturevalue(request.param)
