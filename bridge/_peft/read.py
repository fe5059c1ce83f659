"""A peft adapter, merged into the model that it was trained on."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from bridge._files.sources import ADAPTER, ADAPTER_WEIGHTS, read_tensors
from bridge._layouts.detect import bare_names
from bridge._layouts.layout import Layout
from bridge._layouts.reading import unknown_keys
from minillm_jax._errors import InputError, require, some_of
from minillm_jax._files import read_json
from minillm_jax._model.initial import Shape
from minillm_jax._storage.adapter import Factors

PREFIX = "base_model.model."
FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.default)?\.weight")
USED = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
HARMLESS = (
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config"),
)
"""Which modules are changed shows in the tensors."""
NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""The other ways to begin change the base's weights."""


def read_adapter_config(folder: Path, ignored: Collection[str]) -> dict[str, Any]:
    config, where = read_json(folder / ADAPTER), folder / ADAPTER
    kind = config.get("peft_type")
    require(kind == "LORA", f"{where} has peft_type {kind!r:.40}, and only LORA is read.")
    unknown = {
        key: value
        for key, value in config.items()
        if value and key not in (*USED, *HARMLESS, *ignored) and value not in NEUTRAL.get(key, ())
    }
    if unknown:
        raise InputError(
            f"{unknown_keys(unknown, where)} Or merge it with peft's merge_and_unload."
        )
    return config


def named_base(config: Mapping[str, Any], folder: Path) -> str:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    require(name and isinstance(name, str), f"{folder} names no base model; give it as --base.")
    return f"{name}@{revision}" if revision else str(name)


def read_factors(
    folder: Path, config: Mapping[str, Any], layout: Layout, shapes: Mapping[str, Shape]
) -> dict[str, Factors]:
    """By the layout's name for the matrix. `shapes` are those of the base."""
    file = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
    if file is None:
        raise InputError(f"{folder} has {ADAPTER}, but no {ADAPTER_WEIGHTS[0]}; copy that too.")
    tensors = read_tensors(file)
    found = {key: FACTOR.fullmatch(key.removeprefix(PREFIX)) for key in tensors}
    others = some_of([key for key, match in found.items() if not match])
    require(not others, f"{file} has {others}, which plain LoRA does not; merge it with peft.")
    parts = {(match[1], match[2]): tensors[key] for key, match in found.items() if match}
    modules = dict.fromkeys(module for module, _ in parts)
    names, factors = bare_names(layout, [f"{module}.weight" for module in modules], file), {}
    for module in modules:
        name, a, b = (
            names.get(f"{module}.weight", ""),
            parts.get((module, "A")),
            parts.get((module, "B")),
        )
        rank, alpha = (
            _for_module(config, module, *keys)
            for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        )
        shape = shapes.get(name, ())
        require(len(shape) == 2, f"{file} changes {module}, which the base has not, or has tied.")
        if not (a and b and (a.shape, b.shape) == ((rank, shape[1]), (shape[0], rank))):
            raise InputError(
                f"In {file}, {module} has factors of {b and b.shape} and {a and a.shape}, but the "
                f"rank is {rank} and the base's matrix is {shape}; check the base."
            )
        factors[name] = Factors(
            a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )
    require(factors, f"{file} holds no tensors.")
    return factors


def _for_module(config: Mapping[str, Any], module: str, key: str, by_pattern: str) -> float:
    try:
        patterns = (config.get(by_pattern) or {}).items()
        own = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        value = next(own, config.get(key, 8))
    except (re.error, AttributeError) as error:
        raise InputError(f"The adapter's {by_pattern} cannot be read ({error}).") from None
    is_number = type(value) in (int, float) and math.isfinite(value)
    require(is_number, f"The adapter's {key} is {value!r:.40}, and not a number.")
    return value
