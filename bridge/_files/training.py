"""Where trainers put their optimizer and its schedule."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bridge._files.configs import read_config_file
from bridge._files.pickles import read_pickle
from minillm_jax._base.errors import require
from minillm_jax._io.documents import read_json
from minillm_jax._train.settings.recipe import PICO_RECIPE

OPTIMIZER_KEYS = (
    "optimizer",
    "optimizer_state_dict",
    "_optimizer",
    "optimizer_states",
    "optimizers",
)
SCHEDULER_KEYS = (
    "scheduler",
    "lr_scheduler",
    "scheduler_state_dict",
    "_lr_scheduler",
    "lr_schedulers",
)
OPTIMIZER, SCHEDULER, STATE = "optimizer.pt", "scheduler.pt", "trainer_state.json"
THEIR_ARGUMENTS, OUR_ARGUMENTS = "training_args.bin", "training_args.json"
BESIDE_WEIGHTS = (OPTIMIZER, SCHEDULER, STATE, OUR_ARGUMENTS)
DEEPSPEED = re.compile(r".*(mp_rank_\d+.*|zero_pp_rank_.*)_states\.pt")


class Training(NamedTuple):
    optimizer: Any
    scheduler: Any
    """Its state dict, which may be empty."""
    arguments: Mapping[str, Any] = {}
    """What the files say of the schedule, under the names of transformers' Trainer."""
    state: Mapping[str, Any] = {}
    """That Trainer's own."""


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
        return Training(
            *(first_of(content, keys) or {} for keys in (OPTIMIZER_KEYS, SCHEDULER_KEYS))
        )

    def read(name: str) -> Any:
        path = folder / name
        reader = read_json if path.suffix == ".json" else read_pickle
        return reader(path) if path.exists() else {}

    def from_trainer() -> Training:
        arguments = read(THEIR_ARGUMENTS) or read(OUR_ARGUMENTS)
        require(isinstance(arguments, dict), f"{folder / THEIR_ARGUMENTS} holds no arguments.")
        return Training(read(OPTIMIZER), read(SCHEDULER), arguments, read(STATE))

    def from_pico_train() -> Training:
        refuse_deepspeed(folder / "fabric_state")
        content = extras if inside(extras)[0] else read("fabric_state/checkpoint.pt")
        return inside(content)._replace(arguments=_picos_arguments(folder))

    has_fabric_state = (folder / "fabric_state").exists()
    if inside(extras)[0]:
        return from_pico_train if has_fabric_state else lambda: inside(extras)
    if (folder / OPTIMIZER).exists():
        return from_trainer
    return from_pico_train if standard and has_fabric_state else None


def _picos_arguments(step: Path) -> dict[str, Any]:
    file = step.resolve().parent.parent / "training_config.yaml"
    training = read_config_file(file).get("training") if file.exists() else None
    if not isinstance(training, dict):
        return {}
    how = training.get("optimization") or {}
    kind = how.get("lr_scheduler", "linear_with_warmup")
    return {
        "lr_scheduler_type": "linear" if kind == "linear_with_warmup" else kind,
        "warmup_steps": how.get("lr_warmup_steps", PICO_RECIPE.warmup_steps),
        "max_steps": training.get("max_steps", PICO_RECIPE.schedule_steps),
    }
