"""Settles everything about a run once, and cuts it into the piece that each part needs.

It draws on the settings given, the preset, the caller's code and what the run has stored.
"""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from minillm_jax import losses
from minillm_jax._data.order import SHUFFLE_VERSION
from minillm_jax._errors import require, validated
from minillm_jax._files import exists, locate
from minillm_jax._model.initial import Shape
from minillm_jax._model.structure import arguments_of, structure_of
from minillm_jax._objective import Objective, default_loss, mean_of
from minillm_jax._storage.run_folder import RECORD, WEIGHTS, RunFolder, RunRecord
from minillm_jax._storage.saved import Saved
from minillm_jax._train.choose_model import choose_model
from minillm_jax._train.choose_recipe import choose_recipe
from minillm_jax._train.compiler_options import compiler_options
from minillm_jax._train.dpo import dpo_loss, with_reference
from minillm_jax._train.loop import Cadence
from minillm_jax._train.lora import with_lora
from minillm_jax._train.matrices import hidden_matrices
from minillm_jax._train.optimizers import UNUSED_SETTINGS, Optimizer, OptimizerChoice, kind_of
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.placement import Placement
from minillm_jax._train.recipe import Recipe
from minillm_jax._train.remembered import (
    MAY_HOLD,
    MODEL,
    require_same_parts,
    with_remembered,
)
from minillm_jax._train.sets import DataSettings
from minillm_jax._train.settings import TrainSettings, piece
from minillm_jax._train.step import StepPlan
from minillm_jax._train.trainee import Trainee
from minillm_jax._train.trusted import only_trusted
from minillm_jax._train.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What comes as code, and so is no setting."""

    module: nnx.Module | None = None
    open_init: Callable[[], Saved | None] = lambda: None
    """Called only for a new run."""
    loss_fn: losses.LossFn | None = None
    optimizer: OptimizerChoice = None
    batches: OwnBatches | None = None


@dataclass(frozen=True, kw_only=True)
class Resolved:
    model: Trainee
    data: DataSettings
    workload: Workload
    cadence: Cadence
    recipe: Recipe | None
    """None if the optimizer brings its own rate."""
    preset: str | None
    has_own_batches: bool
    plan: Callable[[Placement], StepPlan]
    record: RunRecord
    """What the run stores, but for the placement and the data's fingerprint."""
    settings: TrainSettings
    settled: Callable[[Mapping[str, Any]], "Resolved"]
    """With the settings that only the data can tell, such as a length in epochs."""


def resolve(given: Mapping[str, Any], parts: Parts, run: RunFolder | None = None) -> Resolved:
    """`run` is the one to resume, if there is one."""
    before, kind = run.record() if run else None, kind_of(parts.optimizer)
    require(not {"steps", "epochs"} <= given.keys(), "Give --steps or --epochs, not both.")
    require(
        not (given.get("validation_data") and given.get("validation_fraction")),
        "With --validation-data nothing is held out, so leave out --validation-fraction.",
    )
    require(
        not (parts.loss_fn and "dpo_beta" in given), "Give a loss_fn or dpo_beta, but not both."
    )
    if kind:
        _require_reaches(given, kind)
    if run and before:
        values = only_trusted(
            with_remembered(given, before, jax.device_count(), run.path / RECORD), given
        )
        source: Saved | None = Saved(before.model, before.module, {}, companions=run.companions())
    else:
        values, source = dict(given), parts.open_init()
    where = str(run.path if run else given.get("init"))
    model, preset = choose_model(values, parts.module, source, where)
    if not kind:
        _require_reaches(given, values.get("optimizer", "adamw"))
    if run and before and values.keys() & {"lora_rank", "dpo_beta"}:
        model = dataclasses.replace(model, stored=run.base().lazy(WEIGHTS))  # For their dtypes.
    values |= {"preset": preset} if preset else {}
    if parts.batches and not {"batch_size", "seq_len"} <= values.keys():
        values = (
            dict(zip(("batch_size", "seq_len"), parts.batches.first_shape(), strict=True)) | values
        )
    values = model.within_reach(values)
    values["seq_len"] = model.sequence_length(values.get("seq_len"), whole_context=bool(preset))
    held = run.array_names() if run else set()
    return _resolved(values, given, parts, model, preset, before, held)


def _require_reaches(given: Mapping[str, Any], optimizer: str) -> None:
    unused = " and ".join(name for name in UNUSED_SETTINGS[optimizer] if name in given)
    remedy = (
        "Give --optimizer muon, in a new run."
        if optimizer == "adamw"
        else "Set that in the optimizer itself; optimizer=lambda schedule: optax.sgd(schedule) "
        "takes our schedule."
    )
    require(not unused, f"The optimizer is {optimizer}, so {unused} cannot reach it. {remedy}")


def _resolved(
    chosen: Mapping[str, Any],
    given: Mapping[str, Any],
    parts: Parts,
    bare: Trainee,
    preset: str | None,
    before: RunRecord | None,
    held: set[str],
    from_data: Mapping[str, Any] | None = None,
) -> Resolved:
    """`held` are the names of the arrays in the checkpoint to resume from."""
    is_final = from_data is not None or "epochs" not in given
    values, kind = {**chosen, **(from_data or {})}, kind_of(parts.optimizer)
    if "lora_rank" in values:
        values.setdefault("lora_alpha", 2.0 * values["lora_rank"])
    is_under_way = bool(before and before.data)
    steps, recipe = choose_recipe(
        values | ({"scale_schedule": False} if is_under_way else {}), preset
    )
    settings = validated(TrainSettings, values | {"steps": steps}, "Settings")
    values, model = dataclasses.asdict(settings), _wrapped(bare, settings, given, held)

    loss_fn = parts.loss_fn or default_loss(model.module)
    own_loss = None if loss_fn is losses.cross_entropy else _name_of(loss_fn)
    if settings.dpo_beta:
        require(not own_loss, f"The run has its own loss, {own_loss}, so it cannot train with DPO.")
        loss_fn = dpo_loss(settings.dpo_beta)
    stored = _to_store(values, model, recipe, kind or recipe.optimizer)
    record = RunRecord(
        model=model.config,
        module=model.differs,
        loss_fn=own_loss,
        optimizer=kind,
        settings=stored,
        shuffle=before.shuffle if before and before.data else SHUFFLE_VERSION,
        id=(before and before.id) or secrets.token_hex(8),
        structure=structure_of(model.module) if model.differs else None,
        init=before.init if before else _found_at(settings.init),
        first_val_loss=before.first_val_loss if before else None,
        has_saved=before is not None,
    )
    if before and is_final:
        require_same_parts(before, record, model.module, "changed-code" in settings.allow)
    frozen = model.frozen(settings.freeze)
    matrices = (
        _for_muon(model, frozen, values["seq_len"], held) if recipe.optimizer == "muon" else {}
    )
    optimizer = Optimizer.of(parts.optimizer, recipe, matrices)

    mean = mean_of(loss_fn)
    values |= {
        "shuffle_version": record.shuffle,
        "together": mean.together,
        "counts_rows": mean.counts_rows,
        "has_own_loss": bool(own_loss),
        "is_stock": not (own_loss or model.differs or model.wrapped),
    }
    sizes = {"config": model.decoder_config, "parameters": model.skeleton.parameters}
    work = piece(Workload, values | sizes)

    def plan(placement: Placement) -> StepPlan:
        objective = Objective(model.skeleton, placement.run, loss_fn, frozen)
        options = compiler_options(placement.run, work, values["compiler_options"])
        return StepPlan(objective, optimizer, placement.microbatches, work.seed, options)

    return Resolved(
        model=model,
        data=_data(values, given, before),
        workload=work,
        cadence=piece(Cadence, values),
        recipe=optimizer.schedule,
        preset=preset,
        has_own_batches=parts.batches is not None,
        plan=plan,
        record=record,
        settings=settings,
        settled=functools.partial(_resolved, chosen, given, parts, bare, preset, before, held),
    )


def _wrapped(
    model: Trainee, settings: TrainSettings, given: Mapping[str, Any], held: set[str]
) -> Trainee:
    if settings.lora_rank and settings.lora_alpha:
        lora = settings.lora_rank, settings.lora_alpha, settings.lora_targets
        model = with_lora(model, *lora, settings.seed, held)
    else:
        require(not (settings.lora_alpha or settings.lora_targets), "LoRA needs --lora-rank.")
    if not settings.dpo_beta:
        return model
    require(not given.get("dropout"), "DPO trains without dropout; leave out --dropout.")
    return with_reference(model, model.frozen(settings.freeze))


def _found_at(init: str | None) -> str | None:
    return str(locate(init)) if init and exists(locate(init)) else init


def _for_muon(
    model: Trainee, frozen: frozenset[str], seq_len: int, held: set[str]
) -> dict[str, Shape]:
    """A run under way keeps the groups that it has."""
    learning = {name: x for name, x in model.skeleton.weights.items() if name not in frozen}
    matrices = hidden_matrices(model.trained, learning, seq_len)
    if had := [name for name in learning if f"momentum.{name}" in held]:
        matrices = {name: matrices.get(name, learning[name].shape) for name in had}
    require(matrices, "No hidden matrix learns, so Muon has nothing to do; give --optimizer adamw.")
    return matrices


def _data(
    values: Mapping[str, Any], given: Mapping[str, Any], before: RunRecord | None
) -> DataSettings:
    """A run has its own copy of the tokenizer and the template, so only those named now count."""
    now = {
        "tokenizer": given.get("tokenizer"),
        "chat_template": given.get("chat_template"),
        "named_now": tuple(given),
        "trained_on": before and before.data,
        "validating": values["eval_every"] > 0,
    }
    return piece(DataSettings, {**values, **now})


def _to_store(
    values: Mapping[str, Any], model: Trainee, recipe: Recipe, optimizer: str
) -> dict[str, Any]:
    """So that the run can be resumed with no flag but `--out`."""
    stored = {**values, **dataclasses.asdict(recipe), **dict.fromkeys(UNUSED_SETTINGS[optimizer])}
    stored |= {name: getattr(model.config, name, None) for name in MODEL}
    for name in ("data", "validation_data"):
        stored[name] = [str(locate(path)) for path in values[name]]
    return {name: value for name, value in stored.items() if name in MAY_HOLD}


def _name_of(function: Any) -> str:
    arguments = arguments_of(function)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__) + arguments
