"""The settings of transformers' Trainer, and the files that it needs in order to resume."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from bridge._files.pickle_writer import write_pickle
from bridge._files.training import OUR_ARGUMENTS, SCHEDULER, STATE, Training
from minillm_jax._base.errors import log, require, validated
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import SOURCE_TRAINER, Sidecars, sidecar_json
from minillm_jax._io.paths import to_json
from minillm_jax._train.settings.recipe import Recipe

SCHEDULES: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("linear", {}),
    "polynomial": ("linear", {"power": 1, "lr_end": 1e-7}),
    "cosine": ("cosine", {"num_cycles": 0.5}),
    "cosine_with_min_lr": ("cosine", {"num_cycles": 0.5, "min_lr": None, "min_lr_rate": None}),
    "warmup_stable_decay": (
        "wsd",
        {"num_decay_steps": None, "min_lr_ratio": None, "num_cycles": 0.5}
        | dict.fromkeys(("warmup_type", "decay_type"), "linear"),
    ),
    "constant": ("constant", {}),
    "constant_with_warmup": ("constant", {}),
}
"""Ours for each of theirs, and its options with their defaults."""
ENDS = ("lr_end", "min_lr", "min_lr_rate", "min_lr_ratio", "num_decay_steps")
CHANGE_THE_LOSS = ("label_smoothing_factor", "neftune_noise_alpha")
# On a resume, the Trainer takes these from its state and not from its arguments.
KEPT = (
    *("logging_steps", "eval_steps", "save_steps", "train_batch_size"),
    *("stateful_callbacks", "log_history"),
)
USUAL_BATCH = 8  # It fails on a state that has none.


def stated_settings(training: Training) -> tuple[dict[str, Any], list[str]]:
    """Besides the schedule. The second are the names of those that we lack."""
    arguments, settings = training.arguments, {}
    if "max_grad_norm" in arguments:
        settings["clip_norm"] = max(float(arguments["max_grad_norm"] or 0), 0.0)
    if total := _total_steps(training):
        settings["steps"] = total
    return settings, [name for name in CHANGE_THE_LOSS if arguments.get(name)]


def stated_schedule(training: Training, peak: float) -> Recipe | None:
    """None if it is not one of ours."""
    arguments, total = training.arguments, _total_steps(training)
    kind, given = arguments.get("lr_scheduler_type"), arguments.get("lr_scheduler_kwargs") or {}
    if kind not in SCHEDULES or not isinstance(given, dict) or not peak:
        return None
    ours, usual = SCHEDULES[kind]
    if any(value != usual.get(key) for key, value in given.items() if key not in ENDS):
        return None
    if ours == "wsd" and not (given.get("decay_type") and given.get("num_decay_steps")):
        return None  # By default it falls along a cosine.
    options = usual | {key: value for key, value in given.items() if key in usual}
    end = options.get("min_lr_rate") or (options.get("min_lr") or options.get("lr_end") or 0) / peak
    end = options.get("min_lr_ratio") or end
    warmup = arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0
    if end > 1 or not (total or (ours == "constant" and not 0 < warmup < 1)):
        return None
    if not arguments.get("warmup_steps") or warmup < 1:
        warmup = math.ceil(total * warmup)
    values = {"lr": peak, "schedule": ours, "schedule_steps": total, "final_lr_fraction": end}
    values["warmup_steps"] = 0 if kind == "constant" else int(warmup)
    values["cooldown_steps"] = options.get("num_decay_steps", 0)
    return validated(Recipe, values, "The Trainer's arguments")


def _total_steps(training: Training) -> int:
    """The arguments have none where the length was given in epochs."""
    stated = (training.state.get("max_steps"), training.arguments.get("max_steps"))
    return next((steps for steps in stated if type(steps) is int and steps > 0), 0)


def kept_for_the_way_back(training: Training) -> Sidecars:
    kept = {key: training.state[key] for key in KEPT if key in training.state}
    return {SOURCE_TRAINER: to_json(kept)} if kept else {}


def write_trainer_files(folder: Path, snapshot: Snapshot, recipe: Recipe) -> None:
    assert snapshot.optimizer is not None
    step, settings = snapshot.step or 0, snapshot.optimizer.settings
    if recipe.warmup_start:  # Once it is over, a late warmup is the same as a long one.
        warm = recipe.warmup_start + recipe.warmup_steps
        require(step >= warm, f"The Trainer cannot warm up again; convert a step from {warm} on.")
        recipe = dataclasses.replace(recipe, warmup_start=0, warmup_steps=warm)
    if recipe.schedule != "constant" and step > recipe.schedule_steps:  # Their cosine would rise.
        recipe = dataclasses.replace(recipe, lr=recipe.learning_rate(step), schedule="constant")
    groups, arguments = 1 if recipe.decay == "all" else 2, _arguments(recipe, settings, step)
    scheduler = {"last_epoch": step, "_step_count": step + 1, "lr_lambdas": [{}] * groups}
    rates = {"base_lrs": [recipe.lr] * groups, "_last_lr": [recipe.learning_rate(step)] * groups}
    write_pickle(folder / SCHEDULER, scheduler | rates)
    state = {"save_steps": settings.get("save_every"), "eval_steps": settings.get("eval_every")}
    state["train_batch_size"] = settings.get("batch_size", USUAL_BATCH)
    state = {key: steps for key, steps in state.items() if steps}
    state |= sidecar_json(snapshot.sidecars, SOURCE_TRAINER)
    control: dict[str, Any] = {"TrainerControl": {"args": {}, "attributes": {}}}
    state["stateful_callbacks"] = dict(state.get("stateful_callbacks") or {}) | control
    state |= {"global_step": step, "max_steps": arguments.get("max_steps", 0)}
    (folder / STATE).write_bytes(to_json(state))
    (folder / OUR_ARGUMENTS).write_bytes(to_json(arguments))
    log.warning(
        "transformers' Trainer takes the schedule and the clipping from its arguments. To resume, "
        "give it those in %s: %s.%s%s",
        OUR_ARGUMENTS,
        ", ".join(f"{key}={value!r}" for key, value in arguments.items()),
        (
            " As every weight decays, also give it optimizers=(AdamW(model.parameters()), None)."
            if groups == 1
            else ""
        ),
        (
            " Its schedule ends with its run, so it cannot go on at the final rate, as this run "
            "would."
            if settings.get("steps", 0) > arguments.get("max_steps", math.inf)
            else ""
        ),
    )


def _arguments(recipe: Recipe, settings: Any, step: int) -> dict[str, Any]:
    kind: str = recipe.schedule
    options: dict[str, Any] = {}
    total, end = recipe.schedule_steps, recipe.final_lr_fraction
    if kind == "constant" or end == 1:
        kind, total = "constant_with_warmup", settings.get("steps", 0)
        total *= total > step
    elif kind == "wsd":
        require(
            not end or step >= recipe.warmup_steps,
            "The Trainer's wsd would warm up from its final rate; convert a later step.",
        )
        cooldown = max(min(recipe.cooldown_steps, total - recipe.warmup_steps), 1)
        kind, options = "warmup_stable_decay", {"num_decay_steps": cooldown, "min_lr_ratio": end}
        options |= {"decay_type": "linear"}
    elif end and kind == "cosine":
        kind, options = "cosine_with_min_lr", {"min_lr_rate": end}
    elif end:
        kind, options = "polynomial", {"lr_end": recipe.lr * end, "power": 1.0}
    return {
        "learning_rate": recipe.lr,
        "lr_scheduler_type": kind,
        **({"lr_scheduler_kwargs": options} if options else {}),
        "warmup_steps": recipe.warmup_steps,
        **({"max_steps": total} if total else {}),
        **({"max_grad_norm": recipe.clip_norm} if "clip_norm" in settings else {}),
        "weight_decay": recipe.weight_decay,
        "adam_beta1": recipe.beta1,
        "adam_beta2": recipe.beta2,
        "adam_epsilon": recipe.adam_eps,
    }
