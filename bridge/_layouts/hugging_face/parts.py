"""The groups of config keys that a table of names cannot describe."""

import math
from collections.abc import Callable

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.hugging_face.family import Part
from bridge._layouts.hugging_face.rope import FULL, SLIDING
from bridge._layouts.layout import Config, Fields
from minillm_jax._base.errors import require
from minillm_jax._model.config import (
    ModelConfig,
    layer_windows,
    layers_with_rope,
    shortest_pattern,
)

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def activation(key: str) -> Part:
    def read(stated: ConfigReader, _: Fields) -> Fields:
        if stated[key] not in ACTIVATIONS:
            raise stated.refusal(key, f"and the decoder computes only {', '.join(ACTIVATIONS)}")
        return {"activation": ACTIVATIONS[stated[key]]}

    def write(config: ModelConfig) -> Config:
        return {key: next(one for one, ours in ACTIVATIONS.items() if ours == config.activation)}

    return Part(read, write)


def windows(slides: Callable[[ConfigReader, int], object], *, has_switch: bool = False) -> Part:
    """`slides` tells whether a layer does, where there are no `layer_types`."""

    def read(stated: ConfigReader, sizes: Fields) -> Fields:
        window = stated.number("sliding_window")
        is_on = not has_switch or stated.get("use_sliding_window")
        usual = [
            SLIDING if slides(stated, layer) and window and is_on else FULL
            for layer in range(sizes["n_layers"])
        ]
        types = stated.get("layer_types") or usual
        if len(types) != len(usual) or not {FULL, SLIDING} >= set(types):
            raise stated.refusal("layer_types", f"and needs {FULL} or {SLIDING} for each layer")
        if SLIDING in types and not (window and is_on):
            raise stated.refusal("layer_types", "but no sliding_window is in use")
        return {"windows": shortest_pattern([window if x == SLIDING else 0 for x in types], 0)}

    def write(config: ModelConfig) -> Config:
        each = layer_windows(config)
        return {
            # Some classes make a window's mask even if no layer takes it.
            "sliding_window": max(each) or (None if has_switch else config.context_len),
            "layer_types": [SLIDING if window else FULL for window in each],
        } | ({"use_sliding_window": any(each)} if has_switch else {})

    return Part(read, write)


def experts(*count_keys: str, always_normed: bool = False) -> Part:
    """The first of the keys for the number of experts is the one that every version reads."""
    keys = {"experts_per_token": "num_experts_per_tok"}
    keys |= {"router_aux_loss_coef": "router_aux_loss_coef"}
    keys |= {} if always_normed else {"norm_topk_prob": "norm_topk_prob"}

    def read(stated: ConfigReader, _: Fields) -> Fields:
        stated.get("output_router_logits")  # It has no say in the logits.
        return {"n_experts": stated.first(*count_keys)} | {
            x: stated[key] for x, key in keys.items()
        }

    def write(config: ModelConfig) -> Config:
        count = config.n_experts or config.experts_per_token  # So that no dense model fits.
        return {count_keys[0]: count} | {key: getattr(config, name) for name, key in keys.items()}

    return Part(read, write)


def _read_switched_window(stated: ConfigReader, sizes: Fields) -> Fields:
    window = _read_one_window(stated, sizes)
    return window if stated.get("use_sliding_window") else {}


def _write_switched_window(config: ModelConfig) -> Config:
    return {**ONE_WINDOW.write(config), "use_sliding_window": any(config.windows)}


def _require_square_queries(config: ModelConfig) -> Config:
    require(
        config.n_heads * config.head_dim == config.d_model, "head_dim must be d_model / n_heads"
    )
    return {}


def _read_one_window(stated: ConfigReader, _: Fields) -> Fields:
    return {"windows": (window,) if (window := stated.number("sliding_window")) else ()}


def _read_no_window(stated: ConfigReader, _: Fields) -> Fields:
    if set(stated.get("layer_types") or ()) - {FULL}:
        raise stated.refusal("layer_types", "which its family does not have")
    return {}


def has_rope(stated: ConfigReader, layer: int) -> bool:
    """In `no_rope_layers`, 1 means that a layer has it."""
    listed, interval = stated.get("no_rope_layers"), stated.number("no_rope_layer_interval")
    return bool(listed[layer] if listed else (layer + 1) % interval)


def _read_rope_layers(stated: ConfigReader, sizes: Fields) -> Fields:
    each = [has_rope(stated, layer) for layer in range(sizes["n_layers"])]
    return {"rope_layers": shortest_pattern(each, True)}


def _read_gemmas_scales(stated: ConfigReader, sizes: Fields) -> Fields:
    return {
        "embedding_scale": math.sqrt(sizes["d_model"]),
        "attention_scale": stated.number("query_pre_attn_scalar") ** -0.5,
    }


def _write_gemmas_scales(config: ModelConfig) -> Config:
    scale = config.attention_scale
    return {"query_pre_attn_scalar": round(scale**-2) if scale else config.head_dim}


def _require_even_heads(config: ModelConfig) -> Config:
    require(config.d_model % config.n_heads == 0, "n_heads must divide d_model")
    return {}


ONE_WINDOW = Part(_read_one_window, lambda x: {"sliding_window": max(layer_windows(x)) or None})
SWITCHED_WINDOW = Part(_read_switched_window, _write_switched_window)
NO_WINDOW = Part(_read_no_window, lambda _: {})
ROPE_LAYERS = Part(
    _read_rope_layers, lambda x: {"no_rope_layers": list(map(int, layers_with_rope(x)))}
)
GEMMAS_SCALES = Part(_read_gemmas_scales, _write_gemmas_scales)
ATTENTION_MULTIPLIER = Part(
    lambda stated, _: {"attention_scale": stated["attention_multiplier"]},
    lambda x: {"attention_multiplier": x.attention_scale or x.head_dim**-0.5},
)
EVEN_HEADS = Part(lambda *_: {}, _require_even_heads)
SQUARE_QUERIES = Part(lambda *_: {}, _require_square_queries)
