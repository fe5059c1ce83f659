"""Settles everything about a run once, and cuts it into the piece that each part needs.

It draws on the settings given, the preset, the caller's code and what the run has stored.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from minillm_jax import losses
from minillm_jax._data.order import SHUFFLE_VERSION
from minillm_jax._errors import require, validated
from minillm_jax._files import locate
from minillm_jax._objective import Objective, default_loss, mean_of
from minillm_jax._storage.run_folder import RECORD, RunFolder, RunRecord
from minillm_jax._storage.saved import Saved
from minillm_jax._train.choose_model import choose_model
from minillm_jax._train.compiler_options import compiler_options
from minillm_jax._train.loop import Cadence
from minillm_jax._train.optimizers import UNUSED_SETTINGS, Optimizer, OptimizerChoice, kind_of
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.placement import Placement
from minillm_jax._train.recipe import Recipe, default_recipe
from minillm_jax._train.remembered import (
    MODEL,
    OF_ONE_LAUNCH,
    RECIPE,
    require_same_parts,
    with_remembered,
)
from minillm_jax._train.sets import DataSettings
from minillm_jax._train.settings import TrainSettings, piece
from minillm_jax._train.step import StepPlan
from minillm_jax._train.trainee import Trainee
from minillm_jax._train.workload import Workload

DEFAULT_STEPS = 1000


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
    has_own_batches: bool
    plan: Callable[[Placement], StepPlan]
    record: RunRecord
    """What the run stores, but for the placement and the data's fingerprint."""
    with_steps: Callable[[int], "Resolved"]
    """For a length in epochs, which becomes known only with the data."""


def resolve(given: Mapping[str, Any], parts: Parts, run: RunFolder | None = None) -> Resolved:
    """`run` is the one to resume, if there is one."""
    before, kind = run.record() if run else None, kind_of(parts.optimizer)
    require(not {"steps", "epochs"} <= given.keys(), "Give --steps or --epochs, not both.")
    require(
        not (given.get("validation_data") and given.get("validation_fraction")),
        "With --validation-data nothing is held out, so leave out --validation-fraction.",
    )
    unused = [name for name in UNUSED_SETTINGS[kind] if name in given]
    require(
        not unused,
        f"The optimizer is {kind}, so {' and '.join(unused)} cannot reach it. Set that in the "
        "optimizer itself; optimizer=lambda schedule: optax.sgd(schedule) takes our schedule.",
    )
    if run and before:
        values = with_remembered(given, before, jax.device_count(), run.path / RECORD)
        source: Saved | None = Saved(before.model, before.module, {}, companions=run.companions())
    else:
        values, source = dict(given), parts.open_init()
    where = str(run.path if run else given.get("init"))
    model, preset = choose_model(values, parts.module, source, where)
    values |= {"preset": preset} if preset else {}
    if parts.batches and not {"batch_size", "seq_len"} <= values.keys():
        values = (
            dict(zip(("batch_size", "seq_len"), parts.batches.first_shape(), strict=True)) | values
        )
    values = model.within_reach(values)
    values["seq_len"] = model.sequence_length(values.get("seq_len"), whole_context=bool(preset))
    return _resolved(values, given, parts, model, preset, before)


def _resolved(
    chosen: Mapping[str, Any],
    given: Mapping[str, Any],
    parts: Parts,
    model: Trainee,
    preset: str | None,
    before: RunRecord | None,
    steps: int | None = None,
) -> Resolved:
    is_final = steps is not None or "epochs" not in given
    values, kind = {**chosen, **({"steps": steps} if steps else {})}, kind_of(parts.optimizer)
    steps, recipe = _recipe(values, preset)
    values = dataclasses.asdict(validated(TrainSettings, values | {"steps": steps}, "Settings"))

    loss_fn = parts.loss_fn or default_loss(model.module)
    own_loss = None if loss_fn is losses.cross_entropy else _name_of(loss_fn)
    stored = _to_store(values, model, recipe, kind)
    record = RunRecord(
        model=model.config,
        module=model.differs,
        loss_fn=own_loss,
        optimizer=kind,
        settings=stored,
        shuffle=before.shuffle if before and before.data else SHUFFLE_VERSION,
    )
    if before and is_final:
        require_same_parts(before, record)
    optimizer, frozen = Optimizer.of(parts.optimizer, recipe), model.frozen(values["freeze"])

    mean = mean_of(loss_fn)
    values |= {
        "shuffle_version": record.shuffle,
        "together": mean.together,
        "counts_rows": mean.counts_rows,
        "is_stock": not (own_loss or model.differs),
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
        has_own_batches=parts.batches is not None,
        plan=plan,
        record=record,
        with_steps=functools.partial(_resolved, chosen, given, parts, model, preset, before),
    )


def _recipe(values: Mapping[str, Any], preset: str | None) -> tuple[int, Recipe]:
    """The run's total of steps, and its recipe."""
    usual = default_recipe(preset)
    steps = values.get("steps") or usual.schedule_steps or DEFAULT_STEPS
    if not usual.schedule_steps:
        span = values.get("schedule_steps", steps)
        usual = dataclasses.replace(usual, schedule_steps=span, warmup_steps=min(span // 20, 2000))
    return steps, dataclasses.replace(usual, **{n: values[n] for n in RECIPE if n in values})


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
    values: Mapping[str, Any], model: Trainee, recipe: Recipe, optimizer: str | None
) -> dict[str, Any]:
    """So that the run can be resumed with no flag but `--out`."""
    stored = {**values, **dataclasses.asdict(recipe), **dict.fromkeys(UNUSED_SETTINGS[optimizer])}
    stored |= {name: getattr(model.config, name, None) for name in MODEL}
    for name in ("data", "validation_data"):
        stored[name] = [str(locate(path)) for path in values[name]]
    return {name: value for name, value in stored.items() if name not in OF_ONE_LAUNCH}


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
