"""`train`, and everything before the first step: the folder, the settings, the data, the state."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import nnx

from minillm_jax._errors import InputError, log, require, validated
from minillm_jax._files import locate
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import require_module
from minillm_jax._storage.companions import with_companions
from minillm_jax._storage.run_folder import RunFolder, RunRecord
from minillm_jax._train import hosts
from minillm_jax._train.allocator import (
    allocate_on_this_thread,
    keep_freed_memory,
    release_freed_memory,
)
from minillm_jax._train.announce import (
    announce_corrections,
    announce_data,
    announce_optimizers,
    announce_placement,
    announce_schedule,
)
from minillm_jax._train.branch import branch, refuse_inside_its_source
from minillm_jax._train.claim import claimed, require_no_foreign_files
from minillm_jax._train.cluster import Cluster, compile_alike, join_hosts
from minillm_jax._train.events import Listener
from minillm_jax._train.feed import Feed, from_caller, from_files
from minillm_jax._train.fit import fit, naming_remedies, shared_memory_limit
from minillm_jax._train.loop import Loop
from minillm_jax._train.optimizers import OptimizerChoice, kind_of
from minillm_jax._train.own_batches import Loader, OwnBatches
from minillm_jax._train.placement import Placement, place
from minillm_jax._train.resolve import Parts, Resolved, resolve
from minillm_jax._train.room import require_room
from minillm_jax._train.settings import TrainSettings, checked, piece
from minillm_jax._train.state import blank_state, first_state, restored_state
from minillm_jax._train.trusted import trust
from minillm_jax._train.utilisation import tokens_at_peak
from minillm_jax._train.watchers import check_watchers, watchers
from minillm_jax.losses import LossFn

M = TypeVar("M", bound=nnx.Module)


@overload
def train(*, model: M, **more: Any) -> M: ...
@overload
def train(*, model: None = None, **more: Any) -> Decoder: ...
def train(
    *,
    model: nnx.Module | None = None,
    loss_fn: LossFn | None = None,
    optimizer: OptimizerChoice = None,
    callbacks: Iterable[Listener] = (),
    batches: Loader | None = None,
    **settings: Any,
) -> nnx.Module:
    """Train, or resume, the run in the folder `out`, and return its model.

    Args:
        model: Any NNX module from ids to logits. A copy of it trains, and it is left unchanged.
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
    require(model is None or "preset" not in settings, "Give a model or a preset, not both.")
    for name in ("data", "data_weights", "validation_data", "epochs", "shuffle"):
        require(batches is None or name not in settings, f"Give batches or {name}, not both.")
    require(loss_fn is None or callable(loss_fn), "loss_fn must be a function (model, batch).")
    listeners = [*callbacks] if isinstance(callbacks, Iterable) else [None]
    require(all(map(callable, listeners)), "callbacks must be a list of functions of an event.")
    if model is not None:
        require_module(model)
    plain = jax.tree.map(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, settings)
    own = None if batches is None else OwnBatches(batches)
    if optimizer is not None and kind_of(optimizer) is None:
        plain["optimizer"] = optimizer
    parts = Parts(module=model, loss_fn=loss_fn, optimizer=optimizer, batches=own)
    return launch(checked(plain, "train()"), parts, listeners)()


def launch(
    given: Mapping[str, Any], parts: Parts, callbacks: Sequence[Listener] = ()
) -> Callable[[], nnx.Module]:
    """Returns what makes the trained module. Merging an adapter takes memory, so it waits."""
    if not validated(TrainSettings, given, "Settings").out:
        raise InputError("Give --out, the folder for the run.")
    join_hosts(**vars(piece(Cluster, given)))
    if jax.distributed.is_initialized():
        compile_alike()
    else:
        allocate_on_this_thread()
    run = RunFolder(locate(given["out"]))
    refuse_inside_its_source(given, run)
    with claimed(run):
        with hosts.together():
            if "cooldown_from" in given and hosts.is_first() and not run.claimed_steps():
                branch(given, run)
        before = run.record() if run.exists() and run.claimed_steps() else None
        require(
            before is None or before.settings is not None,
            f"{run.path} holds a model without optimizer state; give it as --init, with "
            "another --out.",
        )
        resolved = resolve(given, parts, run if before else None)
        model = resolved.model
        require(
            not (resolved.settings.lora_rank and resolved.preset and model.is_fresh),
            "LoRA would freeze the preset's random weights; name a trained model with --init.",
        )
        if "epochs" not in given:
            _require_a_rate(resolved, before)
        require_room(resolved)  # A bad mesh or size is refused before the data is read.
        check_watchers(resolved, given)
        trust(given)
        if parts.batches is None:
            feed = from_files(resolved.data, model, run.path)
        else:
            parts.batches.is_of_an_earlier_release = _is_of_an_earlier_release(before)
            feed = from_caller(resolved.data, model, parts.batches)
        length = {"steps": feed.steps_for(given["epochs"])} if "epochs" in given else {}
        if length or feed.settings:
            resolved = resolved.settled(feed.settings | length)
            _require_a_rate(resolved, before)
        model, steps, memory = resolved.model, resolved.cadence.steps, shared_memory_limit()
        placement = place(resolved.workload, jax.devices(), packed=feed.packed)
        plan = resolved.plan(placement)
        blank = blank_state(plan.objective, plan.optimizer)
        if before:
            state, done = restored_state(run, blank, model.constants)
        else:
            arrays = model.first_arrays(blank.of_module, plan.seed)
            state, done = first_state(arrays, plan.objective, plan.optimizer), 0
        if done < steps:
            is_fine_tuning = not (done or model.is_fresh)
            announce_data(feed, steps, is_fine_tuning)
            _require_same(resolved.record, feed)
            placement, plan = fit(resolved, feed.packed, memory)
            listeners: list[Listener] = [*callbacks]
            listeners += watchers(resolved, feed, plan, run.path)
            _write_record(run, resolved.record, placement, feed, is_new=before is None)
            stored = (before and before.settings) or {}
            announce_placement(resolved.workload, placement, plan.objective, stored, done)
            announce_optimizers(plan)
            if _is_of_an_earlier_release(before):
                announce_corrections(resolved.record, placement)
            announce_schedule(plan.optimizer.schedule, steps, stored.get("steps", steps), given)
            if placement.run.platform == "cpu":
                release_freed_memory()  # What compiling the step left.
                keep_freed_memory()
            ceiling = tokens_at_peak(resolved.workload, resolved.cadence.peak_tflops)
            with naming_remedies(placement):
                loop = Loop(run, resolved.cadence, plan, feed, model, listeners, ceiling)
                state = loop.train(state, done, is_fine_tuning or not (before or resolved.preset))
        else:
            unused = " Its stored weights are returned, and those of model= were not used."
            log.warning(
                "%s is at step %d already; ask for more --steps to extend it.%s",
                *(run.path, done, "" if parts.module is None else unused),
            )
    arrays = state.of_module
    return lambda: with_companions(model.holding(arrays), feed.companions)


def _is_of_an_earlier_release(before: RunRecord | None) -> bool:
    return bool(before and before.data and before.format_version < 5)


def _require_a_rate(resolved: Resolved, before: RunRecord | None) -> None:
    """A run that an earlier release began keeps the length that it was given."""
    recipe, steps = resolved.recipe, resolved.cadence.steps
    begun_with = (before.settings or {}).get("steps", 0) if before and before.data else 0
    if recipe is None or steps <= max(begun_with, recipe.warmup_steps + 1):
        return
    if not recipe.lr:
        is_carried = before and not before.data and "lr" not in resolved.data.named_now
        require(not is_carried, "The optimizer came with a learning rate of 0; give --lr.")
        return
    remedy = (
        "To train on, give this run as --init with another --out, or branch from an earlier "
        "checkpoint with --cooldown-from."
        if begun_with
        else "Give fewer --steps, more --schedule-steps, or a --final-lr-fraction above 0."
    )
    require(
        recipe.learning_rate(steps - 1),
        f"The learning rate is 0 after step {recipe.schedule_steps:,}, so the steps up to "
        f"{steps:,} would learn nothing. {remedy}",
    )


def _require_same(record: RunRecord, feed: Feed) -> None:
    settings = (record.settings or {}) | {"data": None}
    shared = [settings, feed.fingerprint, record.loss_fn, record.optimizer]
    hosts.require_same(json.dumps(shared), "settings or data")


def _write_record(
    run: RunFolder, record: RunRecord, placement: Placement, feed: Feed, is_new: bool
) -> None:
    hosts.require_same(json.dumps(placement.settings()), "kinds of device")
    settings = (record.settings or {}) | placement.settings()
    record = dataclasses.replace(record, settings=settings, data=feed.fingerprint)
    with hosts.together():
        if hosts.is_first():
            if is_new:
                require_no_foreign_files(run, feed.companions)
            run.write(record, feed.companions)
