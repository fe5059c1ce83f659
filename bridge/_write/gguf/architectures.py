"""What each of llama.cpp's architectures computes, and which of them is a model's."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bridge._layouts.fitting import ELSEWHERE, PLAIN
from bridge._layouts.reshape import changes_between, widened, within_its_windows
from minillm_jax._base.errors import log, require
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.config import ModelConfig, layer_windows
from minillm_jax._model.config_diff import differing_fields
from minillm_jax._model.rope_scaling import RopeScaling

Values = Callable[[ModelConfig], Mapping[str, Any]]
MOST_LAYERS = 512
BY_KEYS = ("linear", "yarn")
BY_TENSORS = ("llama3", "longrope")


@dataclass(frozen=True)
class Architecture:
    name: str
    computes: Values = lambda _: {}
    """The fields in which llama.cpp would differ from a plain Llama, given this model's file."""
    keys: Values = lambda _: {}
    interleaved: bool = False
    scalings: tuple[str, ...] = BY_KEYS
    needs_square_queries: bool = False


def _gemmas(config: ModelConfig, period: int, largest: int) -> dict[str, Any]:
    """llama.cpp tells the largest model, which scales its scores otherwise, by its depth."""
    window, is_largest = max(layer_windows(config)), config.n_layers == largest
    return {
        "norm_place": "both",
        "norm_offset": True,
        "activation": "gelu_tanh",
        "embedding_scale": math.sqrt(config.d_model),
        "attention_scale": (config.d_model // config.n_heads) ** -0.5 if is_largest else None,
        "windows": (window,) * (period - 1) + (0,),
    }


GEMMA2 = Architecture(
    "gemma2",
    computes=lambda x: (
        _gemmas(x, period=2, largest=46)
        | {"attention_cap": x.attention_cap or 50.0, "logit_cap": x.logit_cap or 30.0}
        | {"tie_embeddings": True}
    ),
    keys=lambda x: {
        "attention.sliding_window": max(layer_windows(x)) or x.context_len,
        "attn_logit_softcapping": x.attention_cap,
        "final_logit_softcapping": x.logit_cap,
    },
    scalings=(),
)
GEMMA3 = Architecture(
    "gemma3",
    computes=lambda x: (
        _gemmas(x, period=6, largest=62)
        | {"qk_norm": True, "logit_cap": x.logit_cap}
        | {"window_rope_theta": x.window_rope_theta or x.rope_theta}
    ),
    keys=lambda x: {
        "attention.sliding_window": max(layer_windows(x)) or None,
        "rope.freq_base_swa": x.window_rope_theta or x.rope_theta,
        "final_logit_softcapping": x.logit_cap,
    },
    scalings=("linear",),
)
GRANITE = Architecture(
    "granite",
    computes=lambda x: {
        name: getattr(x, name)
        for name in ("attention_scale", "embedding_scale", "residual_scale", "logit_divisor")
    },
    keys=lambda x: {
        "attention.scale": x.attention_scale,
        "embedding_scale": x.embedding_scale,
        "residual_scale": x.residual_scale,
        "logit_scale": x.logit_divisor,
    },
    interleaved=True,
)
ACROSS_HEADS = {"qk_norm": True, "qk_norm_across_heads": True, "tie_embeddings": False}


def _experts(config: ModelConfig, are_normed: bool) -> dict[str, Any]:
    count = config.n_experts or config.experts_per_token  # So that no dense model fits.
    return {"n_experts": count, "experts_per_token": config.experts_per_token} | {
        "norm_topk_prob": are_normed
    }


ARCHITECTURES = (
    Architecture("llama", interleaved=True, scalings=BY_KEYS + BY_TENSORS),
    Architecture("qwen2", lambda _: {"qkv_bias": True}, needs_square_queries=True),
    Architecture("qwen3", lambda _: {"qk_norm": True}),
    Architecture("smollm3", lambda _: {"rope_layers": (True, True, True, False)}, interleaved=True),
    Architecture(
        "olmo2", lambda _: ACROSS_HEADS | {"norm_place": "after"}, needs_square_queries=True
    ),
    *(GRANITE, GEMMA2, GEMMA3),
    Architecture(
        "llama", lambda x: _experts(x, True), interleaved=True, scalings=BY_KEYS + BY_TENSORS
    ),
    Architecture(
        "qwen3moe",
        lambda x: _experts(x, True) | {"qk_norm": True, "tie_embeddings": False},
        lambda x: {"expert_feed_forward_length": x.ffn_dim},
    ),
    Architecture("olmoe", lambda x: _experts(x, False) | ACROSS_HEADS, needs_square_queries=True),
)


def architecture_of(snapshot: Snapshot) -> tuple[Snapshot, Architecture]:
    """With the same function in a shape that it can hold, or an error that says why none can."""
    fits = [(*_fit(snapshot, one), one) for one in ARCHITECTURES]
    fit, differing, nearest = min(fits, key=lambda fit: len(fit[1]))
    require(
        not differing,
        f"llama.cpp would compute another function. Its nearest architecture, {nearest.name}, has "
        + "; ".join(f"{name} {other}, not {one}" for name, (one, other) in differing.items())
        + f". {ELSEWHERE}",
    )
    config = fit.config
    require(
        config.n_heads * config.head_dim == config.d_model or not nearest.needs_square_queries,
        f"llama.cpp's {nearest.name} needs heads that together are as wide as the model, and these "
        f"are {config.n_heads} x {config.head_dim} for {config.d_model}. {ELSEWHERE}",
    )
    require(
        config.n_layers <= MOST_LAYERS,
        f"llama.cpp takes up to {MOST_LAYERS} layers, not {config.n_layers}. Convert to llama.",
    )
    if changes := " and ".join(changes_between(snapshot.config, fit.config)):
        log.warning("llama.cpp's %s %s. The model computes the same.", nearest.name, changes)
    return fit, nearest


def _fit(snapshot: Snapshot, one: Architecture) -> tuple[Snapshot, dict[str, tuple[Any, Any]]]:
    ours = snapshot.config
    theirs = ModelConfig(**{name: getattr(ours, name) for name in PLAIN} | {**one.computes(ours)})
    if ours.rope_scaling and ours.rope_scaling.kind in one.scalings:
        theirs = dataclasses.replace(theirs, rope_scaling=_as_stored(ours.rope_scaling))
    if any(ours.windows) and not theirs.windows:
        snapshot = within_its_windows(snapshot)
    snapshot = widened(snapshot, untie=not theirs.tie_embeddings)
    return snapshot, differing_fields(snapshot.config, theirs)


def _as_stored(scaling: RopeScaling) -> RopeScaling:
    """No key holds YaRN's finer settings."""
    original = scaling.original_context_len
    usual = RopeScaling(kind="yarn", factor=scaling.factor, original_context_len=original)
    return usual if scaling.kind == "yarn" else scaling
