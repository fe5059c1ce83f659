"""The numbers that decide how a model is optimised, and the learning-rate schedule."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from minillm_jax._base.errors import require
from minillm_jax._train.settings.declare import (
    FOLLOWS,
    BelowOne,
    Fixed,
    Natural,
    NonNegative,
    Positive,
    names,
)

Schedule = Literal["cosine", "linear", "constant", "wsd"]
OurOptimizer = Literal["adamw", "muon"]
MuonScaling = Literal["match_rms_adamw", "original"]

ADAMW = ("beta1", "beta2", "adam_eps", "weight_decay", "decay")
MUON = ("muon_momentum", "muon_lr_scale", "muon_weight_decay", "muon_scaling")
LENGTHS = ("warmup_steps", "schedule_steps", "cooldown_steps")
SCHEDULE = ("schedule", *LENGTHS, "warmup_start", "final_lr_fraction")
Share = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The optimizer and its schedule. The defaults are mini-llm's, and a preset brings its own."""

    optimizer: Fixed[OurOptimizer] = "adamw"
    """muon takes the hidden matrices, and brings its own rate and schedule."""
    lr: Annotated[Fixed[NonNegative], FOLLOWS] = 1e-4
    """The peak learning rate."""
    schedule: Annotated[Fixed[Schedule], FOLLOWS] = "cosine"
    """How the learning rate falls after the warmup. wsd holds it, and cools down at the end."""
    warmup_steps: Annotated[Fixed[Natural], FOLLOWS] = 0
    """Steps over which the learning rate rises from 0."""
    warmup_start: Annotated[Fixed[Natural], FOLLOWS] = 0
    """The step at which the warmup begins. In a branch with a new schedule, the branch's own."""
    schedule_steps: Annotated[Fixed[Natural], FOLLOWS] = 0
    """The step at which the learning rate stops falling. Fixed when the run is created."""
    final_lr_fraction: Annotated[Fixed[Share], FOLLOWS] = 0.1
    """The share of the peak at which the learning rate ends."""
    cooldown_steps: Annotated[Fixed[Natural], FOLLOWS] = 0
    """With wsd, the last steps, in which the learning rate falls linearly."""
    beta1: Fixed[BelowOne] = 0.9
    """AdamW's decay rate for the first moment."""
    beta2: Fixed[BelowOne] = 0.95
    """AdamW's decay rate for the second moment."""
    adam_eps: Fixed[Positive] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Fixed[NonNegative] = 0.1
    """AdamW's weight decay."""
    decay: Fixed[Literal["matrices", "all"]] = "matrices"
    """Which weights get weight decay. matrices includes the embedding, and leaves out the norms."""
    clip_norm: Fixed[NonNegative] = 1.0
    """The largest gradient norm. 0 turns clipping off."""
    muon_momentum: Annotated[Fixed[BelowOne], FOLLOWS] = 0.95
    """Muon's momentum."""
    muon_lr_scale: Annotated[Fixed[NonNegative], FOLLOWS] = 1.0
    """Muon's learning rate as a multiple of --lr, which is AdamW's."""
    muon_weight_decay: Fixed[NonNegative] = 0.1
    """The weight decay of Muon's matrices."""
    muon_scaling: Fixed[MuonScaling] = "match_rms_adamw"
    """How a matrix's shape scales its update, as in torch.optim.Muon's adjust_lr_fn."""

    def learning_rate(self, steps_done: int) -> float:
        return float(self.rate_at(steps_done, np))

    def rate_at(self, steps_done: Any, arrays: ModuleType) -> Any:
        """Rises linearly from 0, falls to its final value at `schedule_steps`, and stays there.

        wsd holds the peak until its cool-down. `arrays` is NumPy, or `jax.numpy` for a step count
        that is traced.
        """
        start = warm = self.warmup_start + self.warmup_steps
        if self.schedule == "wsd":
            start = max(start, self.schedule_steps - self.cooldown_steps)
        progress = arrays.clip((steps_done - start) / max(self.schedule_steps - start, 1), 0, 1)
        left = (
            (1 + arrays.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        )
        falling = self.lr * (self.final_lr_fraction + (1 - self.final_lr_fraction) * left)
        rising = (
            self.lr * arrays.maximum(steps_done - self.warmup_start, 0) / max(self.warmup_steps, 1)
        )
        later = self.lr if self.schedule == "constant" else falling
        return arrays.where(steps_done < warm, rising, later)


def as_carried(known: Mapping[str, Any], *, gets_a_schedule: bool = False) -> dict[str, Any]:
    """The settings of an optimizer from PyTorch, completed.

    Where its schedule is unknown, `lr` is the peak and `final_lr_fraction` the share of it that was
    reached. That rate is held until the run gets a schedule.
    """
    values = {"clip_norm": 0.0, "schedule": "constant", "warmup_steps": 0, **known}
    if "schedule" not in known and "final_lr_fraction" in known:
        reached = values.pop("final_lr_fraction")
        values["lr"] *= 1 if gets_a_schedule else reached
    return values


PICO_RECIPE = Recipe(
    lr=3e-4,
    beta2=0.999,
    weight_decay=0.01,
    decay="all",
    clip_norm=0.0,
    schedule="linear",
    warmup_steps=2_500,
    schedule_steps=200_000,
    final_lr_fraction=0.0,
)

DEFAULT_STEPS = 1000
PEAK_LR = {
    "demo": 3e-3,
    "minillm-12m": 1e-3,
    "minillm-124m": 6e-4,
    "smollm2-135m": 6e-4,
    "llama3-8b": 3e-4,
}
METHODS_LR = {("lora_rank",): 2e-4, ("dpo_beta",): 1e-6, ("lora_rank", "dpo_beta"): 1e-5}
COOLDOWN_SHARE = {"adamw": 0.2, "muon": 0.4}
MUONS_GAIN = 6
"""Muon's rate over a preset's. It and the other values for fresh weights are tuned on `demo`."""


def default_recipe(preset: str | None) -> Recipe:
    """A preset's recipe. None stands for weights that are trained already."""
    if preset is None:
        return Recipe()
    return PICO_RECIPE if preset.startswith("pico") else Recipe(lr=PEAK_LR[preset])


def choose_recipe(values: Mapping[str, Any], preset: str | None) -> tuple[int, Recipe]:
    """The run's total of steps, and the usual recipe for it with the settings given."""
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
    return steps, Recipe(**recipe | {"schedule": schedule})


def scaled(values: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Stretches or shrinks the schedule to end at `steps`, if the values say where it ends."""
    span = values.get("schedule_steps")
    lengths = {name: values[name] for name in LENGTHS if span and name in values}
    return {**values, **{name: round(length * steps / span) for name, length in lengths.items()}}
