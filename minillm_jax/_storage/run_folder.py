"""Our own layout: `run.json`, the tokenizer's files, and `checkpoints/STEP/`.

A converted model is a run folder with one checkpoint and no optimizer state.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from etils import epath

from minillm_jax._data.tokenizer import Companions, read_companions, write_companions
from minillm_jax._errors import InputError, require, validated
from minillm_jax._files import read_versioned, to_json, write_whole
from minillm_jax._model.config import ModelConfig, shared_fields
from minillm_jax._model.skeleton import check_shapes, shapes_of
from minillm_jax._model.weights import weight_shapes
from minillm_jax._storage.checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, write_streamed
from minillm_jax._storage.saved import Saved, needs_its_module
from minillm_jax._storage.snapshot import Lazy, Optimizer, Snapshot

FORMAT_VERSION = 2
RECORD = "run.json"
WEIGHTS, VARIABLES, MOMENTS = "weights.", "variables.", ("mu.", "nu.")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    model: ModelConfig | None
    """None for a module that has no config."""
    module: str | None = None
    """In words, how the module differs from the stock decoder. None if it is that."""
    loss_fn: str | None = None
    """The name of the caller's loss. None for cross-entropy."""
    optimizer: str | None = None
    """In words, the kind of optimizer that the caller gave. None for our AdamW."""
    settings: dict[str, Any] | None = None
    """None for a model that came without optimizer state."""
    data: str | None = None
    """The fingerprint of the tokens trained on. None until training has begun here."""

    def __post_init__(self) -> None:
        require(self.model or self.module, "model is missing")


class Best(NamedTuple):
    val_loss: float
    step: int


@dataclass(frozen=True)
class RunFolder:
    path: epath.Path

    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    def record(self) -> RunRecord:
        values = read_versioned(self.path / RECORD, FORMAT_VERSION)
        return validated(RunRecord, values, self.path / RECORD)

    def companions(self) -> Companions:
        return read_companions(self.path)

    def write(self, record: RunRecord, companions: Companions) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        record = dataclasses.replace(record, model=record.model and shared_fields(record.model))
        values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
        write_whole(self.path / RECORD, to_json(values))
        write_companions(self.path, companions)
        for stale in self.companions().keys() - companions.keys():
            (self.path / stale).unlink()

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    def checkpoint_path(self, step: int) -> epath.Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """Of the committed checkpoints, oldest first."""
        return [
            step for step in self.begun_steps() if (self.checkpoint_path(step) / MANIFEST).exists()
        ]

    def begun_steps(self) -> list[int]:
        """Committed or not."""
        folder = self.checkpoints
        names = [child.name for child in folder.iterdir()] if folder.exists() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def best(self, until: float = math.inf) -> Best | None:
        """The checkpoint with the lowest validation loss."""
        scored = []
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                loss = Checkpoint(self.checkpoint_path(step)).val_loss
                if loss is not None and step <= until:
                    scored.append(Best(loss, step))
        return min(scored, default=None)

    def remove_checkpoint(self, step: int) -> None:
        folder = self.checkpoint_path(step)
        # The manifest goes first, so that a kill leaves no false promise.
        (folder / MANIFEST).unlink(missing_ok=True)
        if folder.exists():
            folder.rmtree()

    def prune(self, newest: int, keep: int) -> None:
        """Leave the `keep` checkpoints up to `newest`, and the best. Later ones are damaged."""
        best = self.best(newest)
        kept = {*[step for step in self.steps() if step <= newest][-keep:], best and best.step}
        for step in set(self.begun_steps()) - kept:
            self.remove_checkpoint(step)

    def checkpoint(self, which: str = "latest") -> Checkpoint:
        """`which` is a step, "latest" or "best"."""
        steps = self.steps()
        require(steps, f"{self.path} has no checkpoint yet; let it train until it saves one.")
        if which == "best":
            if (best := self.best()) is None:
                raise InputError(f"{self.path} has no validation loss, and so no best checkpoint.")
            which = str(best.step)
        step = steps[-1] if which == "latest" else int(which)
        require(step in steps, f"{self.path} has no checkpoint {step}; it has {steps}.")
        return Checkpoint(self.checkpoint_path(step))

    def saved(self, which: str = "latest") -> Saved:
        """The model, whichever module it is of."""
        record, checkpoint = self.record(), self.checkpoint(which)
        return Saved(
            *(record.model, record.module, checkpoint.lazy(WEIGHTS), checkpoint.lazy(VARIABLES)),
            companions=self.companions(),
            step=checkpoint.step,
            seq_len=(record.settings or {}).get("seq_len"),
        )

    def snapshot(self, which: str = "latest") -> Snapshot:
        """The stock decoder, with AdamW's state if every weight has it."""
        record = self.record()
        if record.module or record.model is None:
            raise needs_its_module(self.path, record.module)
        checkpoint, expected = self.checkpoint(which), weight_shapes(record.model)
        weights, mu, nu = map(checkpoint.lazy, (WEIGHTS, *MOMENTS))
        check_shapes(shapes_of(weights), expected, checkpoint.folder)
        optimizer = None
        if record.settings is not None and mu.keys() == weights.keys():
            optimizer = Optimizer(mu, nu, record.settings)
        ordered = {name: weights[name] for name in expected}
        return Snapshot(record.model, ordered, self.companions(), checkpoint.step, optimizer)

    def write_snapshot(self, snapshot: Snapshot) -> None:
        arrays, settings = prefixed(WEIGHTS, snapshot.weights), None
        if optimizer := snapshot.optimizer:
            arrays |= prefixed(MOMENTS[0], optimizer.mu) | prefixed(MOMENTS[1], optimizer.nu)
            settings = dict(optimizer.settings)
        record = RunRecord(model=snapshot.config, settings=settings)
        self._write_model(record, arrays, snapshot.step or 0, snapshot.companions)

    def write_saved(self, saved: Saved) -> None:
        arrays = prefixed(WEIGHTS, saved.weights) | prefixed(VARIABLES, saved.variables)
        record = RunRecord(model=saved.config, module=saved.differs)
        self._write_model(record, arrays, saved.step or 0, saved.companions)

    def _write_model(
        self, record: RunRecord, arrays: Lazy, step: int, companions: Companions
    ) -> None:
        write_streamed(self.checkpoint_path(step), arrays, step)
        self.write(record, companions)


def find_run(path: epath.Path) -> tuple[RunFolder, str] | None:
    """The run and the checkpoint that `RUN` or `RUN/checkpoints/{STEP,best,latest}` names."""
    if RunFolder(path).exists():
        return RunFolder(path), "latest"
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
