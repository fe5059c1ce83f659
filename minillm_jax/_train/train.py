"""`train`, and everything before the first step: the folder, the job, the data and the state."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import nnx

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._checkpoint.run_record import with_earlier_versions
from minillm_jax._checkpoint.sidecars import with_sidecars
from minillm_jax._io.paths import locate
from minillm_jax._model.decoder import Decoder
from minillm_jax._ops.execution import Execution
from minillm_jax._train import hosts
from minillm_jax._train.announce import announce_data, announce_step
from minillm_jax._train.callbacks.builtin import builtin_callbacks, check_callbacks
from minillm_jax._train.cluster import compile_alike, join_hosts
from minillm_jax._train.devices import allocator
from minillm_jax._train.devices.autotune import autotune, naming_remedies, shared_memory_limit
from minillm_jax._train.devices.memory_check import require_memory
from minillm_jax._train.devices.placement import place, placement_settings
from minillm_jax._train.events import Listener
from minillm_jax._train.feed.feed import Feed, open_feed
from minillm_jax._train.logs.metrics import copy_metrics
from minillm_jax._train.loop import Loop
from minillm_jax._train.optim.optimizers import OptimizerChoice, kind_of
from minillm_jax._train.own_batches import Loader, OwnBatches
from minillm_jax._train.settings.config import TrainConfig
from minillm_jax._train.settings.parse import checked
from minillm_jax._train.setup.branch import Origin, refuse_inside_its_source
from minillm_jax._train.setup.job import Job, resolve
from minillm_jax._train.setup.lock import locked_run, require_no_foreign_files
from minillm_jax._train.setup.trusted import trust
from minillm_jax._train.state import TrainState, first_state, restored_state
from minillm_jax.losses import LossFn

M = TypeVar("M", bound=nnx.Module)


@overload
def train(*, model: M, **more: Any) -> M: ...
@overload
def train(*, model: Callable[..., M], **more: Any) -> M: ...
@overload
def train(*, model: None = None, **more: Any) -> Decoder: ...
def train(
    *,
    model: nnx.Module | Callable[..., nnx.Module] | None = None,
    loss_fn: LossFn | None = None,
    optimizer: OptimizerChoice = None,
    callbacks: Iterable[Listener] = (),
    batches: Loader | None = None,
    **settings: Any,
) -> nnx.Module:
    """Train, or resume, the run in the folder `out`, and return its model.

    Args:
        model: Any NNX module from ids to logits. A copy of it trains, and it is left unchanged.
            Or a factory: a class or function that takes `rngs`, and `config` if it likes. Its
            module is built already sharded.
        loss_fn: `(model, batch)` to a mean, or to that and a dict of metrics. See `losses`.
        optimizer: "adamw", "muon", an optax transformation, or a function from our schedule to one.
        callbacks: Each is called after every step, with an `Event`.
        batches: In place of `data`, a function of the step, from 0, or an iterable such as a
            DataLoader. Each batch is ids of shape [batch_size, seq_len + 1], or (tokens, targets)
            with an optional mask, or a dict. A target of -100 is left out of the mean.
        settings: The flags of `minillm train`, such as `data`, `out`, `steps` and `freeze`.
    """
    require("config" not in settings, "From Python, pass the settings as keywords, not as a file.")
    require("init" not in settings, "From Python, pass model=bridge.load(source) in place of init.")
    require("module" not in settings, "From Python, pass the module itself as model=.")
    is_built = isinstance(model, nnx.Module)
    require(not (is_built and "preset" in settings), "Give a model or a preset, not both.")
    for name in (
        "data",
        "data_weights",
        "validation_data",
        "epochs",
        "shuffle",
        "separate_documents",
    ):
        require(batches is None or name not in settings, f"Give batches or {name}, not both.")
    require(loss_fn is None or callable(loss_fn), "loss_fn must be a function (model, batch).")
    listeners = [*callbacks] if isinstance(callbacks, Iterable) else [None]
    require(all(map(callable, listeners)), "callbacks must be a list of functions of an event.")
    plain = jax.tree.map(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, settings)
    if optimizer is not None and kind_of(optimizer) is None:
        plain["optimizer"] = optimizer
    own = None if batches is None else OwnBatches(batches)
    code = {"model": model, "loss_fn": loss_fn, "optimizer": optimizer, "batches": own}
    return launch(checked(plain, "train()"), listeners, **code)()


def launch(
    given: Mapping[str, Any], callbacks: Sequence[Listener] = (), **code: Any
) -> Callable[[], nnx.Module]:
    """Trains the run. `code` are the keywords of `resolve`.

    It returns what makes the trained module, since merging an adapter takes memory.
    """
    config = TrainConfig.of(given)
    if not config.run.out:
        raise InputError("Give --out, the folder for the run.")
    join_hosts(**vars(config.host))
    if jax.distributed.is_initialized():
        compile_alike()
    else:
        allocator.allocate_on_this_thread()
    run_dir = RunFolder(locate(config.run.out))
    refuse_inside_its_source(given, run_dir)
    with locked_run(run_dir):
        job = _checked_job(given, run_dir, code)
        with hosts.all_or_fail():
            if job.origin and job.trained_on and hosts.is_first():
                job.origin.copy_tokens(run_dir)
        feed = open_feed(job, run_dir.path)
        if feed.settings:
            job = job.with_settings(feed.settings)
            job.check()
            _require_a_rate(job)
        memory = shared_memory_limit()
        state, done = _first_or_restored_state(job, feed, run_dir)
        if done < job.steps:
            state = _train(job, feed, run_dir, state, done, memory, callbacks)
        else:
            unused = " Its stored weights are returned, and those of model= were not used."
            log.warning(
                "%s is at step %d already; ask for more --steps to extend it.%s",
                run_dir.path,
                done,
                "" if code.get("model") is None else unused,
            )
    arrays = state.of_module
    return lambda: with_sidecars(job.model.holding(arrays), feed.sidecars)


def _checked_job(given: Mapping[str, Any], run_dir: RunFolder, code: Mapping[str, Any]) -> Job:
    """Whatever can be refused without the data is refused here, before any is read."""
    with hosts.all_or_fail():
        is_resuming = run_dir.exists() and run_dir.steps_on_disk()
        origin = None if is_resuming else Origin.of(given)
    require(
        not is_resuming or run_dir.record().settings is not None,
        f"{run_dir.path} holds a model without optimizer state; give it as --init, with another "
        "--out.",
    )
    job = resolve(given, run_dir if is_resuming else None, origin=origin, **code)
    require(
        not (job.config.method.lora_rank and job.config.model.preset and job.model.is_fresh),
        "LoRA would freeze the preset's random weights; name a trained model with --init.",
    )
    if "epochs" not in given:
        _require_a_rate(job)
    require_memory(job)
    check_callbacks(job)
    trust(given)
    return job


def _first_or_restored_state(job: Job, feed: Feed, run_dir: RunFolder) -> tuple[TrainState, int]:
    """The state to go on from, and the steps that it has done."""
    blank = job.step(place(job, jax.devices(), packed=feed.packed)).blank
    if job.origin:
        return job.origin.state(blank, job.model), job.origin.step
    if job.before:
        return restored_state(run_dir, blank, job.model.constants)
    return first_state(job.model.first_arrays(blank.of_module), blank, job.optimizer, job.frozen), 0


def _train(
    job: Job,
    feed: Feed,
    run_dir: RunFolder,
    state: TrainState,
    done: int,
    memory: int | None,
    callbacks: Sequence[Listener],
) -> TrainState:
    is_fine_tuning = not (job.trained_on if job.origin else done or job.model.is_fresh)
    announce_data(feed, job.steps, is_fine_tuning)
    record = job.record
    shared = [(record.settings or {}) | {"data": None}, feed.fingerprint, record.loss_fn]
    hosts.require_same(json.dumps([*shared, record.optimizer]), "settings or data")
    step = autotune(job, feed.packed, memory)
    listeners: list[Listener] = [
        *callbacks,
        *builtin_callbacks(job, feed, step.execution, run_dir.path),
    ]
    _write_record(run_dir, job, step.execution, feed, done)
    announce_step(job, step, done)
    if step.execution.platform == "cpu":
        allocator.release_freed_memory()  # What compiling the step left.
        allocator.keep_freed_memory()
    with naming_remedies(job, step.execution):
        validates_first = is_fine_tuning or not (job.before or job.config.model.preset)
        return Loop(run_dir, job, step, feed, listeners).train(state, done, validates_first)


def _require_a_rate(job: Job) -> None:
    """Refuses steps at a learning rate of 0, unless the run was begun with them."""
    recipe, steps, before = job.optimizer.schedule, job.steps, None if job.origin else job.before
    begun_with = (before.settings or {}).get("steps", 0) if before and before.data else 0
    if recipe is None or steps <= max(begun_with, recipe.warmup_start + recipe.warmup_steps + 1):
        return
    if not recipe.lr:
        is_carried = before and not before.data and "lr" not in job.given
        require(not is_carried, "The optimizer came with a learning rate of 0; give --lr.")
        return
    remedy = (
        "To train on with a new schedule, give this run as --branch-from, with another --out."
        if begun_with
        else "Give fewer --steps, more --schedule-steps, or a --final-lr-fraction above 0."
    )
    require(
        recipe.learning_rate(steps - 1),
        f"The learning rate is 0 after step {recipe.schedule_steps:,}, so the steps up to "
        f"{steps:,} would learn nothing. {remedy}",
    )


def _write_record(
    run_dir: RunFolder, job: Job, execution: Execution, feed: Feed, done: int
) -> None:
    placement = placement_settings(job, execution)
    hosts.require_same(json.dumps(placement), "kinds of device")
    settings = (job.record.settings or {}) | placement
    record = dataclasses.replace(
        job.record, settings=settings, data=feed.fingerprint, branch=feed.branch
    )
    with hosts.all_or_fail():
        if hosts.is_first():
            if job.before is None or job.origin:
                require_no_foreign_files(run_dir, feed.sidecars)
            run_dir.write(with_earlier_versions(record, job.before, done), feed.sidecars)
            if job.origin:
                copy_metrics(job.origin.run.path, run_dir.path, done)
