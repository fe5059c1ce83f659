"""Our own layout: `run.json`, the tokenizer's files, and `checkpoints/STEP/`.

A converted model is a run folder with one checkpoint and no optimizer state.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from minillm_jax._base.errors import InputError, log, require, validated
from minillm_jax._base.versions import versions
from minillm_jax._checkpoint.adapter import Adapter, split_off
from minillm_jax._checkpoint.checkpoint import (
    MANIFEST,
    PART,
    UNFINISHED,
    Checkpoint,
    DamagedCheckpoint,
)
from minillm_jax._checkpoint.checkpoint_writer import write_streamed
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.migrations import upgraded
from minillm_jax._checkpoint.run_record import FORMAT_VERSION, RunRecord
from minillm_jax._checkpoint.snapshot import AnySnapshot, OptimizerState, Snapshot
from minillm_jax._data.text.tokenizer import Sidecars, read_sidecars, write_sidecars
from minillm_jax._io.destination import RUN_RECORD as RECORD
from minillm_jax._io.documents import read_versioned
from minillm_jax._io.paths import (
    bucket_of,
    children,
    exists,
    files_under,
    is_local,
    make_folder,
    remove,
    remove_if_empty,
    sync,
    to_json,
    write_mark,
    write_whole,
)
from minillm_jax._io.transfer import require_complete
from minillm_jax._model.config import shared_fields
from minillm_jax._model.sizes import weight_shapes
from minillm_jax._model.skeleton import check_shapes, shapes_of

WEIGHTS, VARIABLES, MOMENTS = "weights.", "variables.", ("mu.", "nu.", "momentum.")
FIRST_WEIGHTS = "first_weights"
"""The part of a module that holds DPO's reference."""
DAMAGED, BASE = "damaged", "base"
KEPT = "kept"
"""Marks a checkpoint that is never pruned."""


class Best(NamedTuple):
    val_loss: float
    step: int


@dataclass(frozen=True)
class RunFolder:
    path: epath.Path

    def exists(self) -> bool:
        return exists(self.path / RECORD)

    def record(self) -> RunRecord:
        require_complete(self.path)
        values = read_versioned(self.path / RECORD, FORMAT_VERSION)
        return validated(RunRecord, upgraded(values, self.path / RECORD), self.path / RECORD)

    def sidecars(self) -> Sidecars:
        return read_sidecars(self.path)

    def write(self, record: RunRecord, sidecars: Sidecars) -> None:
        make_folder(self.path)
        for stale in self.sidecars().keys() - sidecars.keys():
            remove(self.path / stale)
        self._write_record(dataclasses.replace(record, files=sorted(sidecars), versions=versions()))
        write_sidecars(self.path, sidecars)

    def amend(self, **changes: Any) -> None:
        self._write_record(dataclasses.replace(self.record(), **changes))

    def _write_record(self, record: RunRecord) -> None:
        model = record.model and shared_fields(record.model)
        record = dataclasses.replace(record, format_version=FORMAT_VERSION, model=model)
        write_whole(self.path / RECORD, to_json(dataclasses.asdict(record)))

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    def checkpoint_path(self, step: int) -> epath.Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """The steps of the committed checkpoints, oldest first."""
        return [step for step in self.numbered() if exists(self.checkpoint_path(step) / MANIFEST)]

    def steps_on_disk(self) -> list[int]:
        """The steps of the committed checkpoints, and of those that have lost their manifest."""
        return list(filter(self.is_on_disk, self.numbered()))

    def is_on_disk(self, step: int) -> bool:
        names = children(folder := self.checkpoint_path(step))
        arrays = (file for x in names if PART.fullmatch(x) for file in files_under(folder / x))
        return MANIFEST in names or (UNFINISHED not in names and any(arrays))

    def array_names(self) -> set[str]:
        """The names of the arrays in the newest checkpoint whose manifest is whole."""
        for step in reversed(self.numbered()):
            with contextlib.suppress(DamagedCheckpoint):
                return set(Checkpoint(self.checkpoint_path(step)).entries)
        return set()

    def best(self) -> Best | None:
        """The checkpoint with the lowest validation loss."""
        scored = (Best(loss, step) for step, loss in self.val_losses().items() if loss is not None)
        return min(scored, default=None)

    def begin_checkpoint(self, step: int, is_kept: bool) -> None:
        """Clears away what a kill left of an earlier try."""
        require(self.exists(), f"{self.path / RECORD} is gone, so the run cannot be saved there.")
        if self.is_on_disk(step):
            self.set_aside(step)
        _empty(self.checkpoint_path(step))
        if is_kept:
            self.keep(step)

    def begin_base(self) -> None:
        folder = self.path / BASE
        is_ours = _our_names(folder) == children(folder)
        require(is_ours, f"{folder} is in the way of the run's base; move it, or change --out.")
        _empty(folder)

    def base(self, of: Checkpoint | None = None) -> Checkpoint:
        """The weights that never change, which no checkpoint repeats."""
        base = Checkpoint(self.path / BASE)
        if of and of.base not in (None, base.digest):
            raise InputError(
                f"{of.folder} was trained on other weights than those in {base.folder}; put back "
                "the base, or the checkpoints, of this run."
            )
        return base

    def keep(self, step: int) -> None:
        write_mark(self.checkpoint_path(step) / KEPT)

    def clear(self, step: int) -> None:
        """Deletes what we wrote of a checkpoint."""
        if _our_names(self.checkpoint_path(step)):
            _empty(self.checkpoint_path(step))
            self._close(step)

    def set_aside(self, step: int) -> None:
        """A damaged checkpoint may still be of use to its owner, so it is moved and not deleted."""
        folder, names = self.checkpoint_path(step), children(self.path / DAMAGED)
        spellings = (f"{step}-{count}" if count > 1 else str(step) for count in itertools.count(1))
        aside = self.path / DAMAGED / next(name for name in spellings if name not in names)
        if is_local(folder):
            make_folder(aside.parent)
            Path(folder).rename(aside)
        else:
            for file in files_under(folder):
                bucket_of(file).cp_file(str(file), str(aside / file.relative_to(folder)))
            self.clear(step)
        log.warning("The damaged checkpoint %d is set aside in %s.", step, aside)

    def numbered(self) -> list[int]:
        names = children(self.checkpoints)
        return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))

    def val_losses(self, until: float = math.inf) -> dict[int, float | None]:
        """The validation loss of each checkpoint whose manifest is whole."""
        losses = {}
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                if step <= until:
                    losses[step] = Checkpoint(self.checkpoint_path(step)).val_loss
        return losses

    def _close(self, step: int) -> None:
        folder = self.checkpoint_path(step)
        remove(folder / UNFINISHED)
        remove_if_empty(folder)

    def checkpoint(self, which: str = "latest") -> Checkpoint:
        """`which` is a step, "latest", "best" or "base"."""
        if which == BASE:
            require((self.record().settings or {}).get("lora_rank"), f"{self.path} has no base.")
            return self.base()
        steps = self.steps()
        require(steps, f"{self.path} has no checkpoint yet; let it train until it saves one.")
        if which == "best":
            if (best := self.best()) is None:
                raise InputError(f"{self.path} has no validation loss, and so no best checkpoint.")
            which = str(best.step)
        step = steps[-1] if which == "latest" else int(which)
        require(step in steps, f"{self.path} has no checkpoint {step}; it has {steps}.")
        return Checkpoint(self.checkpoint_path(step))

    def snapshot(self, which: str = "latest") -> AnySnapshot:
        """The model. The stock decoder has our optimizer's state too, if every weight has it."""
        record, checkpoint = self.record(), self.checkpoint(which)
        (weights, adapter), optimizer = self._weights(record, checkpoint), None
        if record.model and not record.module:
            expected = weight_shapes(record.model)
            check_shapes(shapes_of(weights), expected, checkpoint.folder)
            weights = {name: weights[name] for name in expected}
            mu, nu, momentum = map(checkpoint.lazy, MOMENTS)
            if record.settings is not None and mu.keys() | momentum.keys() == weights.keys():
                optimizer = OptimizerState(mu, nu, record.settings, momentum)
        return Snapshot(
            config=record.model,
            weights=weights,
            sidecars=self.sidecars(),
            step=checkpoint.step,
            optimizer=optimizer,
            adapter=adapter,
            run=self.path,
            seq_len=(record.settings or {}).get("seq_len"),
            variables=checkpoint.lazy(VARIABLES),
            differs=record.module,
            structure=record.structure,
            factory_config=record.factory_config,
        )

    def _weights(self, record: RunRecord, checkpoint: Checkpoint) -> tuple[Lazy, Adapter | None]:
        """The module's own weights. Those of a LoRA run are merged."""
        weights, settings = checkpoint.lazy(WEIGHTS), record.settings or {}
        if not settings.get("lora_rank"):
            return weights, None
        weights = self.base(of=checkpoint).lazy(WEIGHTS) | weights
        own = {n: x for n, x in weights.items() if not n.startswith(f"{FIRST_WEIGHTS}.")}
        adapter = split_off(own, settings, record.init or settings.get("init"))
        if not adapter.factors:
            return adapter.weights, None
        return adapter.merged(), adapter

    def write_snapshot(self, snapshot: AnySnapshot) -> None:
        arrays = prefixed(WEIGHTS, snapshot.weights) | prefixed(VARIABLES, snapshot.variables)
        settings, step = None, snapshot.step or 0
        if optimizer := snapshot.optimizer:
            groups = optimizer.mu, optimizer.nu, optimizer.momentum
            for prefix, group in zip(MOMENTS, groups, strict=True):
                arrays |= prefixed(prefix, group)
            settings = dict(optimizer.settings)
        write_streamed(self.checkpoint_path(step), arrays, step)
        record = RunRecord(
            model=snapshot.config,
            module=snapshot.differs,
            factory_config=snapshot.factory_config,
            settings=settings,
            has_saved=True,
        )
        self.write(record, snapshot.sidecars)


def _empty(folder: epath.Path) -> None:
    """Leaves the mark of an unfinished checkpoint, and whatever is not ours."""
    make_folder(folder)
    write_mark(folder / UNFINISHED)
    remove(folder / MANIFEST)  # First, so that a kill leaves no false promise.
    sync(folder)
    for name in set(_our_names(folder)) - {UNFINISHED}:
        remove(folder / name)


def is_checkpoint_file(name: str) -> bool:
    """Whether we write this, in a checkpoint's folder."""
    is_orbaxs = re.fullmatch(rf"{PART.pattern}(\.orbax-checkpoint-tmp.*)?", name)
    return bool(is_orbaxs) or name in (MANIFEST, UNFINISHED, KEPT, f".{MANIFEST}.writing")


def _our_names(folder: epath.Path) -> list[str]:
    return [name for name in children(folder) if is_checkpoint_file(name)]


def find_run(path: epath.Path) -> tuple[RunFolder, str] | None:
    """The run and checkpoint of `RUN`, `RUN/checkpoints/{STEP,best,latest}` or `RUN/base`."""
    require_complete(path)
    if RunFolder(path).exists():
        return RunFolder(path), "latest"
    if path.name == BASE and exists(path / MANIFEST) and RunFolder(path.parent).exists():
        return RunFolder(path.parent), BASE
    names_checkpoint = path.name.isdecimal() or path.name in ("best", "latest")
    if (
        names_checkpoint
        and path.parent.name == "checkpoints"
        and RunFolder(path.parent.parent).exists()
    ):
        return RunFolder(path.parent.parent), path.name
    return None


def prefixed(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: array for name, array in arrays.items()}
