"""Takes a folder for one trainer alone."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from minillm_jax._errors import InputError, require
from minillm_jax._files import is_local
from minillm_jax._storage.run_folder import RunFolder
from minillm_jax._train import hosts
from minillm_jax._train.metrics import METRICS


@contextlib.contextmanager
def claimed(run: RunFolder) -> Iterator[None]:
    """Holds the folder against a second trainer. The lock goes when the process does."""
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                _require_ours(run)
                run.path.mkdir(parents=True, exist_ok=True)
            if hosts.is_first() and is_local(run.path):
                lock = stack.enter_context(Path(run.path, ".lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"Another trainer is running in {run.path}; stop it, or change --out."
                    ) from None
        hosts.require_shared(run.path)
        yield


def _require_ours(run: RunFolder) -> None:
    if run.exists() or not run.path.exists():
        return
    require(run.path.is_dir(), f"{run.path} is a file; --out must be a folder.")
    found = {path.name for path in run.path.iterdir()}
    taken = found & {"checkpoints", METRICS, "config.json", *run.companions()}
    require(
        not taken,
        f"{run.path} is not a run, but has {', '.join(sorted(taken))}; choose another --out.",
    )
