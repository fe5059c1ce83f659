"""Locks a run's folder for one trainer, once it is sure that the folder is ours to write."""

import contextlib
from collections.abc import Iterator

from minillm_jax._base.errors import require
from minillm_jax._checkpoint import migrations
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._io.paths import (
    children,
    kind_of,
    locked,
    make_folder,
    require_place_for_a_run,
    require_writable_path,
)
from minillm_jax._train import hosts
from minillm_jax._train.logs.metrics import METRICS, read_metrics


@contextlib.contextmanager
def locked_run(run_dir: RunFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with hosts.all_or_fail():
            if hosts.is_first():
                require_place_for_a_run(run_dir.path)
                require_writable_path(run_dir.path)
                _require_ours(run_dir)
                make_folder(run_dir.path)
                refusal = f"Another trainer is running in {run_dir.path}; stop it, or change --out."
                stack.enter_context(locked(run_dir.path, refusal))
        hosts.require_shared(run_dir.path)
        yield


def _require_ours(run_dir: RunFolder) -> None:
    require(kind_of(run_dir.path) != "file", f"{run_dir.path} is a file; --out must be a folder.")
    if run_dir.exists():
        record = run_dir.record()  # Other tools write a run.json too.
        require(
            any(map(run_dir.is_on_disk, reversed(run_dir.numbered())))
            or not _has_saved(run_dir, record),
            f"{run_dir.path} has saved before, but {run_dir.checkpoints} now holds no checkpoint. "
            "Put one back to resume the run, or choose another --out.",
        )
        return
    taken = {*children(run_dir.path)} & {
        "checkpoints",
        METRICS,
        "config.json",
        "store.json",
        *run_dir.sidecars(),
    }
    require(
        not taken,
        f"{run_dir.path} is not a run, but has {', '.join(sorted(taken))}; choose another --out.",
    )


def _has_saved(run_dir: RunFolder, record: RunRecord) -> bool:
    if record.has_saved is None:
        return migrations.has_saved(record, read_metrics(run_dir.path))
    return record.has_saved


def require_no_foreign_files(run_dir: RunFolder, sidecars: Sidecars) -> None:
    """Before a run that never saved starts again. They would be replaced, or taken for its own."""
    ours = run_dir.record().files if run_dir.exists() else []
    for name, content in run_dir.sidecars().items():
        require(
            name in ours or sidecars.get(name) == content,
            f"{run_dir.path / name} is in the way, and is not this run's; move it, or "
            "change --out.",
        )
