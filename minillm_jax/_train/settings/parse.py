"""Settings as flags, TOML files and keywords spell them, brought to one form and checked."""

import re
from collections.abc import Mapping
from typing import Any, get_args

from minillm_jax._base.errors import require, require_known
from minillm_jax._io.documents import read_toml
from minillm_jax._model.rope_scaling import RopeScaling
from minillm_jax._train.settings.config import SETTINGS, TrainConfig
from minillm_jax._train.settings.declare import names

TABLES = ("columns", "compiler_options")
"""Lists of NAME=VALUE, which may also be given as a table."""
WORDS = ("save_at", "lora_targets", "dynamics_layers", "allow")
"""Lists whose items may also stand between commas."""
LISTS = [name for name, field in SETTINGS.items() if "tuple[" in str(field.type)]


def checked(given: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The settings given, with their names, types and ranges checked."""
    require_known(given, SETTINGS, where)
    values = {name: _respelt(name, x, where) for name, x in given.items() if x is not None}
    config = TrainConfig.of(values, where)
    found = {name: x for section in vars(config).values() for name, x in vars(section).items()}
    return {name: found[name] for name in values}


def read_settings(path: str) -> dict[str, Any]:
    table = read_toml(path, "settings file")
    for key, value in table.items():
        takes_a_table = key.replace("-", "_") in (*TABLES, "rope_scaling")
        is_flat = takes_a_table or not isinstance(value, dict)
        require(is_flat, f"{path}: put the keys of [{key}] at the top level.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    require(len(values) == len(table), f"{path} has a key twice, with - and with _; keep one.")
    return checked(values, path)


def in_words(value: Any) -> str:
    """A stored setting, much as its flag would spell it."""
    if isinstance(value, Mapping):
        value = [f"{name}={in_words(x)}" for name, x in value.items()]
    if isinstance(value, list | tuple):
        return " ".join(map(in_words, value)) or "none"
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _respelt(name: str, value: Any, where: object) -> Any:
    is_switch = get_args(SETTINGS[name].type)[0] in (bool, bool | None)
    items = value if isinstance(value, list | tuple) else [value]
    require(  # pydantic would take True for 1.
        is_switch or name == "rope_layers" or not any(isinstance(x, bool) for x in items),
        f"{where}: {name} cannot be {value}.",
    )
    if name in TABLES and isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if name in LISTS and isinstance(value, str | int | float):
        value = [value]
    if name in WORDS:
        text = " ".join(map(str, value if isinstance(value, list | tuple | range) else [value]))
        require(  # Is 1,000 one step, or two?
            not re.search(r"[0-9],0[0-9]", text),
            f"{where}: {name} has {text!r:.60}; write each number without a comma in it.",
        )
        return text.replace(",", " ").split()
    if name == "rope_scaling" and isinstance(value, list | tuple):
        pairs = (str(word).partition("=") for word in value)
        value = {key: x.split(",") if key.endswith("_factors") else x for key, _, x in pairs}
    if name == "rope_scaling" and isinstance(value, Mapping):
        require_known(value, names(RopeScaling), f"{where}: rope_scaling", "field")
        require(
            value.get("kind", "linear") == "linear" or "original_context_len" in value,
            f"{where}: rope_scaling needs original_context_len, the context before the scaling.",
        )
    return value
