"""Takes a folder for one trainer alone."""

import contextlib
from collections.abc import Iterator

from minillm_jax._errors import require
from minillm_jax._files import (
    children,
    is_local,
    kind_of,
    locked,
    make_folder,
    require_writable_path,
)
from minillm_jax._storage.run_folder import RunFolder
from minillm_jax._train import hosts
from minillm_jax._train.metrics import METRICS


@contextlib.contextmanager
def claimed(run: RunFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                require_writable_path(run.path)
                _require_ours(run)
                make_folder(run.path)
            if hosts.is_first() and is_local(run.path):
                refusal = f"Another trainer is running in {run.path}; stop it, or change --out."
                stack.enter_context(locked(run.path, refusal))
        hosts.require_shared(run.path)
        yield


def _require_ours(run: RunFolder) -> None:
    require(kind_of(run.path) != "file", f"{run.path} is a file; --out must be a folder.")
    if run.exists():
        run.record()  # Other tools write a run.json too.
        return
    taken = {*children(run.path)} & {
        "checkpoints",
        METRICS,
        "config.json",
        "store.json",
        *run.companions(),
    }
    require(
        not taken,
        f"{run.path} is not a run, but has {', '.join(sorted(taken))}; choose another --out.",
    )
