"""Where trainers put their optimizer and its schedule."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bridge._files.pickles import read_pickle
from minillm_jax._errors import require

OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "_optimizer", "optimizer_states")
SCHEDULER_KEYS = (
    "scheduler",
    "lr_scheduler",
    "scheduler_state_dict",
    "_lr_scheduler",
    "lr_schedulers",
)
BESIDE_WEIGHTS = ("optimizer.pt", "scheduler.pt")
DEEPSPEED = re.compile(r".*(mp_rank_\d+.*|zero_pp_rank_.*)_states\.pt")

Training = tuple[dict[str, Any], dict[str, Any]]
"""The state dicts of an optimizer and of its scheduler, which may be empty."""


def refuse_deepspeed(path: Path) -> None:
    near = [path, *(file for depth in range(1, 5) for file in path.glob("/".join("*" * depth)))]
    require(
        not any(DEEPSPEED.fullmatch(file.name) for file in near),
        f"{path} holds DeepSpeed shards; merge them first with DeepSpeed's zero_to_fp32.py.",
    )


def first_of(extras: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    value = next((extras[key] for key in keys if extras.get(key) is not None), None)
    return value[0] if isinstance(value, list) and len(value) == 1 else value  # Lightning's lists.


def training_reader(
    extras: Mapping[str, Any], folder: Path, standard: bool
) -> Callable[[], Training] | None:
    def inside(content: Mapping[str, Any]) -> Training:
        return first_of(content, OPTIMIZER_KEYS) or {}, first_of(content, SCHEDULER_KEYS) or {}

    def from_trainer() -> Training:
        optimizer, scheduler = folder / "optimizer.pt", folder / "scheduler.pt"
        return read_pickle(optimizer), read_pickle(scheduler) if scheduler.exists() else {}

    def from_pico_train() -> Training:
        refuse_deepspeed(folder / "fabric_state")
        return inside(read_pickle(folder / "fabric_state/checkpoint.pt"))

    if inside(extras)[0]:
        return lambda: inside(extras)
    if (folder / "optimizer.pt").exists():
        return from_trainer
    return from_pico_train if standard and (folder / "fabric_state").exists() else None
