"""The settings of a run all together, read from a file or from keywords, and checked."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from minillm_jax._documents import read_toml
from minillm_jax._errors import require, require_known, validated
from minillm_jax._train import flags

T = TypeVar("T")
TABLES = ("columns", "compiler_options")
"""Lists of NAME=VALUE, which may also be given as a table."""
WORDS = ("save_at", "lora_targets", "dynamics_layers", "allow")
"""Lists whose items may also stand between commas."""


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    flags.HostFlags,
    flags.DeviceFlags,
    flags.MonitoringFlags,
    flags.CheckpointFlags,
    flags.OptimizerFlags,
    flags.ScheduleFlags,
    flags.BatchFlags,
    flags.MethodFlags,
    flags.ModelFlags,
    flags.DataFlags,
    flags.RunFlags,
):
    def __post_init__(self) -> None:
        _require_at_least(1, self, "batch_size", "seq_len", "microbatch_size", "lora_rank")
        for name in ("lora_alpha", "dpo_beta"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} is {value}; give more than 0.")
        require(not (self.preset and self.init), "Give --preset or --init, not both.")
        require(
            self.attention_block in range(0, 2**14 + 1, 128),
            f"attention_block is {self.attention_block}; give a multiple of 128, up to 16,384.",
        )
        for option in self.compiler_options:
            require(re.fullmatch(r"\w+=.*", option), f"Write the option {option!r} as NAME=VALUE.")
        _require_at_least(1, self, "steps", "save_every", "keep", "eval_sequences", "num_processes")
        _require_at_least(0, self, "seed", "eval_every", "process_id")
        _require_at_least(1, self, "sample_tokens", "dynamics_batch_size")
        for step in self.save_at:
            is_known = all(re.fullmatch("(log|[0-9]{1,18})?", x) for x in re.split("[, ]", step))
            require(is_known, f"save_at has {step!r}; give steps such as 0 10 100, or log.")
        require(self.seed < 2**32, f"seed is {self.seed}; choose one below 2**32.")
        require(0 < (1 if self.epochs is None else self.epochs) < 1e9, "epochs must be above 0.")
        peak = self.peak_tflops
        require(peak is None or 0 < peak < math.inf, f"peak_tflops is {peak}; give more than 0.")
        if weights := self.data_weights:
            require(
                not self.data or len(weights) == len(self.data),
                f"There are {len(weights)} data_weights for {len(self.data)} sources of data; give "
                "one for each, and put a pattern in quotes to make it one source.",
            )
            require(
                all(0 <= weight < math.inf for weight in weights) and any(weights),
                f"data_weights is {list(weights)}; give numbers of 0 or more, and not all 0.",
            )


def names(settings: type) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def piece(kind: type[T], values: Mapping[str, Any]) -> T:
    """One part's own settings, out of all of them."""
    return kind(**{name: values[name] for name in names(kind) if name in values})


def checked(given: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The settings given, with their names, types and ranges checked."""
    require_known(given, names(TrainSettings), where)
    values = {name: value for name, value in given.items() if value is not None}
    for name in TABLES:
        if isinstance(values.get(name), Mapping):
            values[name] = [f"{key}={value}" for key, value in values[name].items()]
    for name in ("data", "validation_data", "freeze", "sample_prompts", *TABLES):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    values = with_words_apart(values, where)
    for name, value in values.items():
        is_switch = TrainSettings.__dataclass_fields__[name].type in (bool, bool | None)
        require(is_switch or not isinstance(value, bool), f"{where}: {name} cannot be {value}.")
    settings = validated(TrainSettings, values, where)
    return {name: getattr(settings, name) for name in values}


def with_words_apart(given: Mapping[str, Any], where: object) -> dict[str, Any]:
    values = dict(given)
    for name in values.keys() & WORDS:
        items = values[name] if isinstance(values[name], list | tuple | range) else [values[name]]
        text = " ".join(map(str, items))
        require(  # Is 1,000 one step, or two?
            not re.search(r"[0-9],0[0-9]", text),
            f"{where}: {name} has {text!r:.60}; write each number without a comma in it.",
        )
        values[name] = tuple(text.replace(",", " ").split())
    return values


def read_settings(path: str) -> dict[str, Any]:
    table = read_toml(path, "settings file")
    for key, value in table.items():
        is_flat = key.replace("-", "_") in TABLES or not isinstance(value, dict)
        require(is_flat, f"{path}: put the keys of [{key}] at the top level.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    require(len(values) == len(table), f"{path} has a key twice, with - and with _; keep one.")
    return checked(values, path)


def _require_at_least(least: int, settings: object, *fields: str) -> None:
    for name in fields:
        value = getattr(settings, name)
        require(value is None or value >= least, f"{name} is {value}; it must be {least} or more.")
