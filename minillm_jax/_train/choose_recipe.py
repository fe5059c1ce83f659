"""A run's recipe: the usual one for its model and its method, and then the settings given."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from minillm_jax._errors import require
from minillm_jax._train.recipe import LENGTHS, PICO_RECIPE, Recipe
from minillm_jax._train.settings import names, piece

DEFAULT_STEPS = 1000
PEAK_LR = {
    "demo": 3e-3,
    "minillm-12m": 1e-3,
    "minillm-124m": 6e-4,
    "smollm2-135m": 6e-4,
    "llama3-8b": 3e-4,
}
FINE_TUNING_LR = 1e-4
METHODS_LR = {("lora_rank",): 2e-4, ("dpo_beta",): 1e-6, ("lora_rank", "dpo_beta"): 1e-5}
COOLDOWN_SHARE = {"adamw": 0.2, "muon": 0.4}
MUONS_GAIN = 6
"""Over a preset's rate. It and the other values for fresh weights are tuned on `demo`."""


def default_recipe(preset: str | None) -> Recipe:
    """None stands for weights that are trained already."""
    if preset is None:
        return Recipe(lr=FINE_TUNING_LR)
    return PICO_RECIPE if preset.startswith("pico") else Recipe(lr=PEAK_LR[preset])


def choose_recipe(values: Mapping[str, Any], preset: str | None) -> tuple[int, Recipe]:
    """The run's total of steps, and its recipe."""
    usual, optimizer = default_recipe(preset), values.get("optimizer", "adamw")
    steps = values.get("steps") or usual.schedule_steps or DEFAULT_STEPS
    if optimizer == "muon":
        fresh = Recipe(lr=round(usual.lr * MUONS_GAIN, 9), muon_lr_scale=0.6, muon_momentum=0.8)
        usual = fresh if preset else usual
    method = tuple(name for name in ("lora_rank", "dpo_beta") if name in values)
    recipe: dict[str, Any] = dataclasses.asdict(usual) | {"lr": METHODS_LR.get(method, usual.lr)}
    schedule = values.get("schedule", "wsd" if optimizer == "muon" else usual.schedule)
    if values.get("scale_schedule"):
        recipe, values = scaled(recipe, steps), scaled(values, steps)
    span = values.get("schedule_steps", steps)
    if not usual.schedule_steps or schedule == "wsd":
        recipe |= {"schedule_steps": span, "warmup_steps": min(span // 20, 2000)}
    elif "schedule_steps" not in values:  # A shorter run has the same share of warmup.
        warmup = min(scaled(vars(usual), steps)["warmup_steps"], recipe["warmup_steps"])
        recipe |= {"schedule_steps": steps, "warmup_steps": warmup}
    if schedule == "wsd":
        cooldown = round(COOLDOWN_SHARE[optimizer] * span)
        recipe |= {"final_lr_fraction": 0.0, "cooldown_steps": max(cooldown, 1)}
    recipe |= {name: values[name] for name in names(Recipe) if name in values}
    require(
        schedule == "wsd" or not recipe["cooldown_steps"],
        f"cooldown_steps is for --schedule wsd, and this run's is {schedule}; give 0, or that.",
    )
    return steps, piece(Recipe, recipe | {"schedule": schedule})


def scaled(values: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """If they say where the schedule ends, it is stretched or shrunk to end at `steps`."""
    span = values.get("schedule_steps")
    lengths = {name: values[name] for name in LENGTHS if span and name in values}
    return {**values, **{name: round(length * steps / span) for name, length in lengths.items()}}
