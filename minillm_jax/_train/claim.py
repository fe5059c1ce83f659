"""Takes a folder for one trainer alone."""

import contextlib
from collections.abc import Iterator

from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import require
from minillm_jax._files import (
    children,
    is_local,
    kind_of,
    locked,
    make_folder,
    require_place_for_a_run,
    require_writable_path,
)
from minillm_jax._storage.run_folder import RunFolder, RunRecord
from minillm_jax._train import hosts
from minillm_jax._train.metrics import METRICS, read_metrics


@contextlib.contextmanager
def claimed(run: RunFolder) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                require_place_for_a_run(run.path)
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
        record = run.record()  # Other tools write a run.json too.
        require(
            any(map(run.is_claimed, reversed(run.numbered()))) or not _has_saved(run, record),
            f"{run.path} has saved before, but {run.checkpoints} now holds no checkpoint. Put one "
            "back to resume the run, or choose another --out.",
        )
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


def _has_saved(run: RunFolder, record: RunRecord) -> bool:
    if record.has_saved is not None:
        return record.has_saved
    # Before format 5, it shows only in the metrics.
    settings, rows = record.settings or {}, read_metrics(run.path)
    named = [1 if x == "log" else int(x) for x in settings.get("save_at", ())]
    due = min(*named, *(settings.get(name) or 1 for name in ("save_every", "steps")))
    return record.data is None or any(row["step"] >= due or "val_loss" in row for row in rows)


def require_no_foreign_files(run: RunFolder, companions: Companions) -> None:
    """Before a run that never saved starts again. They would be replaced, or taken for its own."""
    ours = run.record().files if run.exists() else []
    for name, content in run.companions().items():
        require(
            name in ours or companions.get(name) == content,
            f"{run.path / name} is in the way, and is not this run's; move it, or change --out.",
        )
