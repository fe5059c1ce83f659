"""A new run that goes on from another's checkpoint, and cools down. The other is only read."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from etils import epath

from minillm_jax._base.errors import InputError, log, require, writing
from minillm_jax._checkpoint.checkpoint import MANIFEST, UNFINISHED
from minillm_jax._checkpoint.run_folder import BASE, RunFolder, find_run
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._data.store.store import HEADER
from minillm_jax._io.paths import (
    files_under,
    holds,
    locate,
    make_folder,
    read_bytes,
    remove,
    sync,
    write_whole,
)
from minillm_jax._io.transfer import upload
from minillm_jax._train.logs.metrics import copy_metrics
from minillm_jax._train.settings.config import TrainConfig
from minillm_jax._train.setup.lock import require_no_foreign_files
from minillm_jax._train.setup.resume import with_remembered

USUAL_SHARE = 0.25  # Of the steps before it, and so a fifth of them all.


def refuse_inside_its_source(given: Mapping[str, Any], run_dir: RunFolder) -> None:
    if found := "cooldown_from" in given and find_run(locate(given["cooldown_from"])):
        source = found[0].path
        require(not holds(source, run_dir.path), f"The branch needs an --out outside {source}.")


def branch(given: Mapping[str, Any], run_dir: RunFolder) -> None:
    """Leaves in `run` what a run with the new schedule would have had at that step."""
    name = given["cooldown_from"]
    if (found := find_run(locate(name))) is None:
        raise InputError(f"{name} is no run of ours; give --cooldown-from RUN/checkpoints/STEP.")
    source, checkpoint = found[0], found[0].checkpoint(found[1])
    record = _cooling(source.record(), checkpoint.step, given)
    with_remembered(given, record, jax.device_count(), source.path)  # It refuses other changes.
    with writing(f"The branch {run_dir.path}"):
        require_no_foreign_files(run_dir, source.sidecars())
        run_dir.write(record, source.sidecars())
        for part in ("tokens", "sets", BASE):
            _copy(files_under(source.path / part), source.path, run_dir.path)
        copy_metrics(source.path, run_dir.path, checkpoint.step)
        run_dir.begin_checkpoint(checkpoint.step, is_kept=False)
        target = run_dir.checkpoint_path(checkpoint.step)
        inside = (x for x in files_under(checkpoint.folder) if x.parent != checkpoint.folder)
        _copy([*inside, checkpoint.folder / MANIFEST], checkpoint.folder, target)
        remove(target / UNFINISHED)
    log.info("Branched from step %d of %s.", checkpoint.step, source.path)


def _cooling(record: RunRecord, step: int, given: Mapping[str, Any]) -> RunRecord:
    name, settings = given["cooldown_from"], record.settings or {}
    require(record.data, f"{name} has not trained here; give it as --init.")
    require(settings.get("schedule"), f"The optimizer of {name} has a schedule of its own.")
    require("epochs" not in given, "Give a cool-down's length as --cooldown-steps, not --epochs.")
    recipe = TrainConfig.of({key: x for key, x in settings.items() if x is not None}).recipe
    rate = given.get("lr", recipe.learning_rate(step))
    require(rate, f"At step {step}, the learning rate of {name} is 0; take another, or give --lr.")
    usual = given["steps"] - step if "steps" in given else max(round(USUAL_SHARE * step), 1)
    length = given.get("cooldown_steps", usual)
    steps = given.get("steps", step + length)
    require(
        0 < length <= steps - step,
        f"A cool-down of {length} steps does not fit between steps {step} and {steps}. --steps "
        "is the total, with those before the branch.",
    )
    schedule = {"schedule": "wsd", "lr": rate, "warmup_steps": 0, "cooldown_steps": length}
    schedule |= {"steps": steps, "schedule_steps": steps, "scale_schedule": False}
    schedule |= {"final_lr_fraction": given.get("final_lr_fraction", 0.0), "cooldown_from": name}
    return dataclasses.replace(record, settings=settings | schedule, id=None, has_saved=False)


def _copy(files: Iterable[epath.Path], source: epath.Path, target: epath.Path) -> None:
    """The files that say a folder is whole come last."""
    for file in sorted(files, key=lambda file: file.name in (MANIFEST, HEADER)):
        copy = target / file.relative_to(source)
        make_folder(copy.parent)
        if file.name in (MANIFEST, HEADER):
            sync(copy.parent, deep=True)
            write_whole(copy, read_bytes(file))
        else:
            upload(file, copy)
