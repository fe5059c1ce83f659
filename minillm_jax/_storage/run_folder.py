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
from typing import Any, Literal, NamedTuple

import pydantic
from etils import epath

from minillm_jax._copies import require_complete
from minillm_jax._data.tokenizer import Companions, read_companions, write_companions
from minillm_jax._destination import RUN_RECORD as RECORD
from minillm_jax._documents import read_versioned
from minillm_jax._errors import InputError, log, require, validated
from minillm_jax._files import (
    bucket_of,
    children,
    exists,
    files_under,
    is_local,
    make_folder,
    remove,
    sync,
    to_json,
    write_mark,
    write_whole,
)
from minillm_jax._model.config import ModelConfig, shared_fields
from minillm_jax._model.skeleton import check_shapes, shapes_of
from minillm_jax._model.weights import weight_shapes
from minillm_jax._storage.adapter import Adapter, merged, split_off
from minillm_jax._storage.checkpoint import (
    MANIFEST,
    PART,
    UNFINISHED,
    Checkpoint,
    DamagedCheckpoint,
)
from minillm_jax._storage.checkpoint_writer import write_streamed
from minillm_jax._storage.lazy_array import Lazy
from minillm_jax._storage.saved import Saved, needs_its_module
from minillm_jax._storage.snapshot import Optimizer, Snapshot

FORMAT_VERSION = 5
WEIGHTS, VARIABLES, MOMENTS = "weights.", "variables.", ("mu.", "nu.", "momentum.")
FIRST_WEIGHTS = "first_weights"
"""The part of a module that holds DPO's reference."""
DAMAGED, BASE = "damaged", "base"
KEPT = "kept"
"""Marks a checkpoint that is never pruned."""
KEYS: dict[int, tuple[str, ...]] = {1: ("model", "settings", "data")}
KEYS[2] = KEYS[3] = KEYS[4] = KEYS[5] = (*KEYS[1], "module", "loss_fn", "optimizer", "shuffle")
SINCE_FORMAT_3 = {"validation_data": [], "data_weights": [], "columns": [], "shuffle": True}
SINCE_FORMAT_4 = {
    **{"optimizer": "adamw", "cooldown_steps": 0, "scale_schedule": False, "lora_targets": []},
    **dict.fromkeys(("muon_momentum", "muon_lr_scale", "muon_weight_decay", "muon_scaling")),
    **dict.fromkeys(("lora_rank", "lora_alpha", "dpo_beta", "cooldown_from")),
}
MODEL_KEYS = (
    *("vocab_size", "context_len", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim"),
    *("ffn_dim", "tie_embeddings", "norm_eps", "rope_theta", "rope_scaling", "qkv_bias", "qk_norm"),
    "dropout",
)
MODEL_KEYS_SINCE_FORMAT_4 = (
    *("windows", "rope_layers", "window_rope_theta", "rope_dim", "qk_norm_across_heads"),
    *("norm_place", "norm_offset", "activation", "attention_scale", "attention_cap"),
    *("embedding_scale", "residual_scale", "logit_divisor", "logit_cap"),
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    """That it was read in."""
    model: ModelConfig | None
    """None for a module that has no config."""
    module: str | None = None
    """In words, how the module differs from the stock decoder. None if it is that."""
    loss_fn: str | None = None
    """The name of the caller's loss. None for cross-entropy."""
    optimizer: str | None = None
    """In words, the kind of optimizer that the caller gave. None for ours."""
    settings: dict[str, Any] | None = None
    """None for a model that came without optimizer state."""
    data: str | None = None
    """The fingerprint of the tokens trained on. None until training has begun here."""
    shuffle: Literal[1, 2] = 1
    """Which order of the data the run began with."""
    id: str | None = None
    """By which a tracker knows the run again after a resume."""
    structure: dict[str, str] | None = None
    """The classes and settings of a changed module's parts."""
    init: str | None = None
    """Where `--init` was found, whatever the working folder."""
    first_val_loss: pydantic.FiniteFloat | None = None
    """Of the weights that a fine-tune began with."""
    has_saved: bool | None = None
    """None before format 5."""
    files: list[str] = dataclasses.field(default_factory=list)
    """The tokenizer's files that we wrote beside it."""

    def __post_init__(self) -> None:
        require(self.model or self.module, "model is missing")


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
        # A default in the place of a lost key would silently give another model, or another run.
        missing = [key for key in KEYS[values["format_version"]] if key not in values]
        if isinstance(model := values.get("model"), dict):
            keys = MODEL_KEYS + MODEL_KEYS_SINCE_FORMAT_4 * (values["format_version"] >= 4)
            missing += [f"model.{key}" for key in keys if key not in model]
        require(not missing, f"{self.path / RECORD} lacks {', '.join(missing)}; repair it.")
        if values["format_version"] < 3 and isinstance(values["settings"], dict):
            values["settings"] = SINCE_FORMAT_3 | values["settings"]
        if values["format_version"] < 4 and isinstance(values["settings"], dict):
            values["settings"] = SINCE_FORMAT_4 | values["settings"]
        return validated(RunRecord, values, self.path / RECORD)

    def companions(self) -> Companions:
        return read_companions(self.path)

    def write(self, record: RunRecord, companions: Companions) -> None:
        make_folder(self.path)
        for stale in self.companions().keys() - companions.keys():
            remove(self.path / stale)
        self._write_record(dataclasses.replace(record, files=sorted(companions)))
        write_companions(self.path, companions)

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
        """Of the committed checkpoints, oldest first."""
        return [step for step in self.numbered() if exists(self.checkpoint_path(step) / MANIFEST)]

    def claimed_steps(self) -> list[int]:
        """Of the committed checkpoints, and of those that have lost their manifest."""
        return list(filter(self.is_claimed, self.numbered()))

    def is_claimed(self, step: int) -> bool:
        names = children(self.checkpoint_path(step))
        return MANIFEST in names or (UNFINISHED not in names and any(map(PART.fullmatch, names)))

    def array_names(self) -> set[str]:
        """Those in the newest checkpoint whose manifest is whole."""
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
        if self.is_claimed(step):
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
        """Of each checkpoint whose manifest is whole."""
        losses = {}
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                if step <= until:
                    losses[step] = Checkpoint(self.checkpoint_path(step)).val_loss
        return losses

    def _close(self, step: int) -> None:
        folder = self.checkpoint_path(step)
        remove(folder / UNFINISHED)
        if is_local(folder) and not children(folder):
            Path(folder).rmdir()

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

    def saved(self, which: str = "latest") -> Saved:
        """The model, whichever module it is of."""
        record, checkpoint = self.record(), self.checkpoint(which)
        weights = self._weights(record, checkpoint)[0]
        return Saved(
            *(record.model, record.module, weights, checkpoint.lazy(VARIABLES)),
            companions=self.companions(),
            step=checkpoint.step,
            seq_len=(record.settings or {}).get("seq_len"),
            structure=record.structure,
        )

    def snapshot(self, which: str = "latest") -> Snapshot:
        """The stock decoder, with our optimizer's state if every weight has it."""
        record = self.record()
        if record.module or record.model is None:
            raise needs_its_module(self.path, record.module)
        checkpoint, expected = self.checkpoint(which), weight_shapes(record.model)
        weights, adapter = self._weights(record, checkpoint)
        mu, nu, momentum = map(checkpoint.lazy, MOMENTS)
        check_shapes(shapes_of(weights), expected, checkpoint.folder)
        optimizer = None
        if record.settings is not None and mu.keys() | momentum.keys() == weights.keys():
            optimizer = Optimizer(mu, nu, record.settings, momentum)
        ordered = {name: weights[name] for name in expected}
        return Snapshot(
            record.model, ordered, self.companions(), checkpoint.step, optimizer, adapter, self.path
        )

    def _weights(self, record: RunRecord, checkpoint: Checkpoint) -> tuple[Lazy, Adapter | None]:
        """The module's own. Those of a LoRA run are merged."""
        weights, settings = checkpoint.lazy(WEIGHTS), record.settings or {}
        if not settings.get("lora_rank"):
            return weights, None
        weights = self.base(of=checkpoint).lazy(WEIGHTS) | weights
        own = {n: x for n, x in weights.items() if not n.startswith(f"{FIRST_WEIGHTS}.")}
        adapter = split_off(own, settings, record.init or settings.get("init"))
        if not adapter.factors:
            return adapter.weights, None
        return merged(adapter.weights, adapter.factors), adapter

    def write_snapshot(self, snapshot: Snapshot) -> None:
        arrays, settings = prefixed(WEIGHTS, snapshot.weights), None
        if optimizer := snapshot.optimizer:
            groups = optimizer.mu, optimizer.nu, optimizer.momentum
            for prefix, group in zip(MOMENTS, groups, strict=True):
                arrays |= prefixed(prefix, group)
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
        self.write(dataclasses.replace(record, has_saved=True), companions)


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
