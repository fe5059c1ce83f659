"""Whether two configs give the same weights the same function."""

import dataclasses
from typing import Any

import numpy as np

from minillm_jax._model.config import (
    FREE_TO_CHANGE,
    ModelConfig,
    layer_windows,
    layers_with_rope,
    shortest_pattern,
)


def function_differences(found: ModelConfig, expected: ModelConfig) -> list[str]:
    """Each difference in words."""
    return [
        f"{name} is {one}, not {other}"
        for name, (one, other) in differing_fields(found, expected).items()
    ]


def differing_fields(one: ModelConfig, other: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """The fields that make the same weights compute other logits."""
    first, second = _function(one), _function(other)
    return {name: (first[name], second[name]) for name in first if first[name] != second[name]}


def _function(config: ModelConfig) -> dict[str, Any]:
    """The fields that decide the logits, in one spelling where several mean the same."""
    names = (field.name for field in dataclasses.fields(ModelConfig))
    values = {
        name: getattr(config, name) for name in names if name not in (*FREE_TO_CHANGE, "init")
    }
    windows = shortest_pattern(layer_windows(config), 0)
    same_rope = config.window_rope_theta == config.rope_theta and not config.rope_scaling
    scale = config.attention_scale and float(np.float32(config.attention_scale))
    return values | {
        "windows": windows,
        "experts_per_token": config.experts_per_token if config.n_experts else 0,
        "norm_topk_prob": config.norm_topk_prob and config.n_experts > 0,
        "rope_layers": shortest_pattern(layers_with_rope(config), True),
        "window_rope_theta": config.window_rope_theta if windows and not same_rope else None,
        "rope_dim": config.rope_dim % config.head_dim,
        "rope_scaling": config.rope_scaling and config.rope_scaling._in_effect(),
        "attention_scale": None if scale == float(np.float32(config.head_dim**-0.5)) else scale,
    }
