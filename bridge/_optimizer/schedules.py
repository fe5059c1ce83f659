"""Which of our schedules a PyTorch run was on, as far as its files say."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from bridge._files.training import Training
from bridge._optimizer.trainer import stated_schedule, stated_settings
from minillm_jax._base.errors import log
from minillm_jax._train.settings.recipe import SCHEDULE, Recipe


def carried_schedule(
    training: Training, group: Mapping[str, Any], step: int, layouts_own: Recipe | None
) -> tuple[dict[str, Any], list[str]]:
    """The settings, and in words what is left behind.

    A schedule is taken only if it gives the learning rate that the optimizer has reached.
    """
    scheduler = training.scheduler if isinstance(training.scheduler, dict) else {}
    rate, peak = float(group["lr"]), float(group.get("initial_lr", group["lr"]))
    settings, left = stated_settings(training)
    is_lambda = "lr_lambdas" in scheduler
    possible = list(_described(scheduler))
    if training.arguments:
        possible += filter(None, [stated_schedule(training, peak)])
    # A lambda is not saved. At these two steps, any other would give the same rate.
    elif layouts_own and is_lambda and step not in (0, layouts_own.warmup_steps):
        possible += [dataclasses.replace(layouts_own, lr=peak)]
    for recipe in possible:
        if math.isclose(recipe.learning_rate(step), rate, rel_tol=1e-9, abs_tol=1e-12 * peak):
            if is_lambda and not training.arguments:
                log.warning(
                    "The files do not state the schedule. Its trainer's default gives the rate "
                    "that the optimizer has, and is taken; --schedule-steps changes its end."
                )
            names = [x for x in SCHEDULE if x != "cooldown_steps" or recipe.schedule == "wsd"]
            return settings | {name: getattr(recipe, name) for name in ("lr", *names)}, left
    if rate < peak and "max_lr" not in group:  # OneCycleLR starts below its peak.
        settings |= {"lr": peak, "final_lr_fraction": rate / peak}
    kind = training.arguments.get("lr_scheduler_type")
    held = f"the schedule{f' {kind}' if kind else ''} (the learning rate is held at {rate:g})"
    return settings, [held, *left]


def _described(scheduler: Mapping[str, Any], warmup: int = 0) -> Iterator[Recipe]:
    if len(phases := scheduler.get("_schedulers", ())) == 2 and "_milestones" in scheduler:
        # SequentialLR. Its warmup cannot start from exactly 0, so only what follows is ours.
        if scheduler["last_epoch"] >= scheduler["_milestones"][0]:
            yield from _described(phases[1], scheduler["_milestones"][0])
        return
    peak = float(scheduler.get("base_lrs", [0])[0])
    if not peak:
        return
    start = Recipe(lr=peak, warmup_steps=warmup)
    if "T_max" in scheduler and 0 <= (final := scheduler["eta_min"] / peak) <= 1:
        yield dataclasses.replace(
            start, schedule_steps=warmup + scheduler["T_max"], final_lr_fraction=final
        )
    if scheduler.get("start_factor") == 1:
        steps, final = warmup + scheduler["total_iters"], scheduler["end_factor"]
        yield dataclasses.replace(
            start, schedule="linear", schedule_steps=steps, final_lr_fraction=final
        )
