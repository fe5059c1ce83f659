"""The numbers that decide how a model is optimised, and the learning-rate schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import numpy as np

from minillm_jax._errors import require

Schedule = Literal["cosine", "linear", "constant", "wsd"]
OurOptimizer = Literal["adamw", "muon"]
MuonScaling = Literal["match_rms_adamw", "original"]

ADAMW = ("beta1", "beta2", "adam_eps", "weight_decay", "decay")
MUON = ("muon_momentum", "muon_lr_scale", "muon_weight_decay", "muon_scaling")
LENGTHS = ("warmup_steps", "schedule_steps", "cooldown_steps")
SCHEDULE = ("schedule", *LENGTHS, "final_lr_fraction")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of our optimizers. AdamW's defaults are mini-llm's."""

    lr: float
    beta1: float = 0.9
    beta2: float = 0.95
    adam_eps: float = 1e-8
    weight_decay: float = 0.1
    decay: Literal["matrices", "all"] = "matrices"
    clip_norm: float = 1.0
    """0 turns clipping off."""
    schedule: Schedule = "cosine"
    warmup_steps: int = 0
    schedule_steps: int = 0
    final_lr_fraction: float = 0.1
    cooldown_steps: int = 0
    optimizer: OurOptimizer = "adamw"
    muon_momentum: float = 0.95
    muon_lr_scale: float = 1.0
    muon_weight_decay: float = 0.1
    muon_scaling: MuonScaling = "match_rms_adamw"

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "clip_norm", *LENGTHS, *MUON[1:3]):
            value = getattr(self, name)
            require(0 <= value < math.inf, f"{name} is {value}; it must be 0 or more.")
        for name in ("beta1", "beta2", "muon_momentum"):
            value = getattr(self, name)
            require(0 <= value < 1, f"{name} is {value}; it must be at least 0 and below 1.")
        require(self.adam_eps > 0, f"adam_eps is {self.adam_eps}; it must be above 0.")
        require(0 <= self.final_lr_fraction <= 1, "final_lr_fraction must be between 0 and 1.")

    def learning_rate(self, steps_done: int) -> float:
        return float(self.rate_at(steps_done, np))

    def rate_at(self, steps_done: Any, arrays: ModuleType) -> Any:
        """Rises linearly from 0, falls to its final value at `schedule_steps`, and stays there.

        wsd holds the peak until its cool-down. `arrays` is NumPy, or `jax.numpy` for a step count
        that is traced.
        """
        start = self.warmup_steps
        if self.schedule == "wsd":
            start = max(start, self.schedule_steps - self.cooldown_steps)
        progress = arrays.clip((steps_done - start) / max(self.schedule_steps - start, 1), 0, 1)
        left = (
            (1 + arrays.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        )
        falling = self.lr * (self.final_lr_fraction + (1 - self.final_lr_fraction) * left)
        rising = self.lr * steps_done / max(self.warmup_steps, 1)
        later = self.lr if self.schedule == "constant" else falling
        return arrays.where(steps_done < self.warmup_steps, rising, later)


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
