"""Everything before the first step: the run folder, the settings, the data and the state."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from minillm_jax._errors import InputError, log, require, validated
from minillm_jax._files import is_local, locate
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder, under
from minillm_jax._model.weights import count_parameters, fresh_weights
from minillm_jax._storage.checkpoint import Checkpoint, DamagedCheckpoint
from minillm_jax._storage.run_folder import GROUPS, RunFolder, RunRecord, flatten
from minillm_jax._storage.snapshot import COMPANIONS, Snapshot
from minillm_jax._train import hosts
from minillm_jax._train.allocator import allocate_on_this_thread, keep_freed_memory
from minillm_jax._train.feed import Feed, OwnBatches, from_caller, from_files
from minillm_jax._train.loop import Loop
from minillm_jax._train.metrics import METRICS
from minillm_jax._train.placement import chosen, place
from minillm_jax._train.resolve import Resolved, resolve, resume
from minillm_jax._train.settings import TrainSettings, checked
from minillm_jax._train.step import StepPlan, TrainState, first_state, weight_shardings


def train(
    *, model: Decoder | None = None, batches: OwnBatches | None = None, **settings: Any
) -> Decoder:
    """Train, or resume, the run in the folder `out`, and return its model.

    The settings are the flags of `minillm train`. `model` gives the first weights, in place of
    `init`, and is not changed. `batches` takes the place of `data`: a function of the step, from
    0, or an iterable. Each batch is ids of shape [batch_size, seq_len + 1], or a tuple
    (tokens, targets) or (tokens, targets, mask).
    """
    require("config" not in settings, "From Python, pass the settings as keywords, not as a file.")
    require("init" not in settings, "From Python, pass model=bridge.load(source) in place of init.")
    require(model is None or "preset" not in settings, "Give a model or a preset, not both.")
    require(batches is None or "data" not in settings, "Give batches or data, not both.")
    plain = jax.tree.map(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x, settings)
    given = checked(plain, "train()")
    if model and "out" in given:
        _require_same_model(RunFolder(locate(given["out"])), model.config)
    return launch(given, lambda: Snapshot.of(model) if model else None, batches)


def launch(
    given: Mapping[str, Any],
    open_init: Callable[[], Snapshot | None],
    batches: OwnBatches | None = None,
) -> Decoder:
    """`open_init` is called only for a new run."""
    settings = validated(TrainSettings, given, "Settings")
    if not settings.out:
        raise InputError("Give --out, the folder for the run.")
    hosts.join(settings)
    if jax.distributed.is_initialized():
        hosts.compile_alike()
    else:
        allocate_on_this_thread()
    run = RunFolder(locate(settings.out))
    with _claimed(run):
        record = run.record() if run.exists() and run.steps() else None
        init = None if record else open_init()
        if record:
            require(
                record.settings is not None,
                f"{run.path} holds a model without optimizer state; give it as --init, with "
                "another --out.",
            )
            resolved, companions = resume(given, record, jax.device_count()), run.companions()
        else:
            resolved = resolve(given, init.config if init else None)
            companions = init.companions if init else {}
        place(resolved, jax.devices())  # A bad mesh is refused before the data is read.
        trained_on = record.data if record else None
        if batches is None:
            feed = from_files(resolved, given, run, companions, trained_on)
        else:
            feed = from_caller(batches, resolved, given, companions)
            require(trained_on in (None, feed.fingerprint), "This run trains on files; give data=.")
        plan, kernel_reason = place(resolved, jax.devices(), packed=feed.packed)
        state, done = _restore(run, plan) if record else (_begin(init, plan), 0)
        if done < resolved.steps:
            _write_record(run, resolved, plan, feed)
            _announce(resolved, plan, kernel_reason, done, (record and record.settings) or {})
            if plan.run.platform == "cpu":
                keep_freed_memory()
            state = Loop(run, resolved, plan, feed).train(state, done)
        else:
            log.warning(
                "%s is at step %d already; ask for more --steps to extend it.", run.path, done
            )
    model = Decoder(plan.config, weights=state.weights)
    COMPANIONS[model] = feed.companions
    return model


@contextlib.contextmanager
def _claimed(run: RunFolder) -> Iterator[None]:
    """Holds the folder against a second trainer. The lock goes when the process does."""
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                _require_ours(run)
                run.path.mkdir(parents=True, exist_ok=True)
            if hosts.is_first() and is_local(run.path):
                lock = stack.enter_context(Path(run.path, ".lock").open("w"))
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(
                        f"Another trainer is running in {run.path}; stop it, or change --out."
                    ) from None
        hosts.require_shared(run.path)
        yield


def _require_ours(run: RunFolder) -> None:
    if run.exists() or not run.path.exists():
        return
    require(run.path.is_dir(), f"{run.path} is a file; --out must be a folder.")
    found = {path.name for path in run.path.iterdir()}
    taken = found & {"checkpoints", METRICS, "config.json", *run.companions()}
    require(
        not taken,
        f"{run.path} is not a run, but has {', '.join(sorted(taken))}; choose another --out.",
    )


def _require_same_model(run: RunFolder, config: ModelConfig) -> None:
    """A run that resumes never reads the caller's model, so a wrong one would go unnoticed."""
    if run.exists() and run.steps():
        stored = run.record().model
        free = {name: getattr(stored, name) for name in ("dropout", "context_len", "init")}
        require(
            config.replace(**free) == stored,
            f"{run.path} is a run of another model; choose another out.",
        )


def _begin(init: Snapshot | None, plan: StepPlan) -> TrainState:
    shardings = _shardings(plan)
    if init is None:
        return first_state(fresh_weights(plan.config, jax.random.key(plan.seed), shardings))
    weights = init.astype(jnp.float32).weights
    return first_state({name: weights[name].to_devices(shardings[name]) for name in shardings})


def _restore(run: RunFolder, plan: StepPlan) -> tuple[TrainState, int]:
    """From the newest checkpoint that every host can read whole."""
    for step in reversed(run.begun_steps()):
        try:
            with hosts.together(DamagedCheckpoint):
                checkpoint = Checkpoint(run.checkpoint_path(step))
                arrays = checkpoint.restore(flatten(*[_shardings(plan)] * 3))
            checkpoint.verify(arrays)
        except DamagedCheckpoint as error:
            log.warning("%s Falling back to the one before.", error)
            continue
        arrays = {name: array.astype(jnp.float32) for name, array in arrays.items()}
        return TrainState(*(under(prefix, arrays) for prefix in GROUPS)), step
    raise InputError(
        f"Every checkpoint in {run.path} is damaged; restore one, or choose another --out."
    )


def _shardings(plan: StepPlan) -> dict[str, NamedSharding]:
    assert plan.run.mesh is not None
    return weight_shardings(plan.config, plan.run.mesh)


def _write_record(run: RunFolder, resolved: Resolved, plan: StepPlan, feed: Feed) -> None:
    values = resolved.values() | chosen(plan, resolved.settings.batch_size)
    record = RunRecord(model=plan.config, settings=values, data=feed.fingerprint)
    hosts.require_same(json.dumps([values | {"data": None}, feed.fingerprint]), "settings or data")
    with hosts.together():
        if hosts.is_first():
            run.write(record, feed.companions)


def _announce(
    resolved: Resolved, plan: StepPlan, kernel_reason: str, done: int, stored: Mapping[str, Any]
) -> None:
    settings, recipe = resolved.settings, resolved.recipe
    layout = chosen(plan, settings.batch_size)
    log.info(
        "Training %s parameters on %d x %s, %d x %d tokens a step (%s).",
        *(f"{count_parameters(plan.config):,}", jax.device_count(), jax.devices()[0].device_kind),
        *(settings.batch_size, resolved.seq_len, ", ".join(f"{k} {v}" for k, v in layout.items())),
    )
    log.info("Attention: %s (%s).", plan.run.kernel, kernel_reason)
    if done:
        log.info("Resuming from step %d.", done)
    if moved := [name for name, now in layout.items() if stored.get(name) not in (None, now)]:
        log.warning(
            "With another %s, the run rounds differently from here, and may draw other dropout.",
            " and ".join(moved),
        )
    if resolved.steps > stored.get("steps", resolved.steps):
        first, last = map(recipe.learning_rate, (stored["steps"], resolved.steps - 1))
        log.warning(
            "Extending the run from %d to %d steps. Its schedule stays as it was, so the new steps "
            "get a learning rate from %.3g to %.3g.",
            *(stored["steps"], resolved.steps, first, last),
        )
    elif resolved.steps < recipe.warmup_steps:
        log.warning(
            "The run ends inside its warmup of %d steps; see --warmup-steps.", recipe.warmup_steps
        )
    elif resolved.steps > recipe.schedule_steps and not recipe.learning_rate(resolved.steps):
        log.warning(
            "The learning rate is 0 after step %d; see --schedule-steps.", recipe.schedule_steps
        )
