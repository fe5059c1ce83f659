"""Hugging Face's dense Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any

from bridge._layouts.stated import Stated
from bridge._layouts.table import Layout
from minillm_jax._data.tokenizer import SOURCE_CONFIG, Companions, companion_json
from minillm_jax._errors import InputError, log, require
from minillm_jax._model.config import ModelConfig
from minillm_jax._storage.snapshot import Snapshot

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
ATTENTION = "model.layers.0.self_attn"

# Keys that change the function, and the values besides null at which they do not.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "quantization": (),
    "num_local_experts": (0,),
    "num_experts": (0,),
    "model_type": (*FAMILIES, "pico", "pico_decoder", "minillm"),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "is_causal": (True,),
}
LLAMA3_KEYS = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context_len": "original_max_position_embeddings",
}


def refuse_unsupported(config: Mapping[str, Any], where: object) -> None:
    found = [
        f"{key} {config[key]!r:.60}"
        for key, neutral in NEUTRAL.items()
        if config.get(key) is not None and config[key] not in neutral
    ]
    require(
        not found,
        f"{where} has {', '.join(found)}, which the decoder cannot compute exactly. It reads "
        "dense, unquantised Llama, Mistral, Qwen2 and Qwen3 models with SiLU.",
    )


def _read_config(stated: Stated) -> ModelConfig:
    refuse_unsupported(stated.config, stated.where)
    family = stated.get("model_type")
    classes = stated.get("architectures")
    require(
        family or not classes or classes in [[f"{x}ForCausalLM"] for x in FAMILIES.values()],
        f"{stated.where} has architectures {classes!r:.60} and no model_type; only Llama, Mistral, "
        "Qwen2 and Qwen3 are computed.",
    )
    # What the model's config leaves out is transformers' default. A trainer's config says nothing.
    has_defaults = stated.get("num_attention_heads") is not None
    n_heads = stated.setting("n_heads", stated.get("num_attention_heads"))
    queries, keys = (stated.dimension(f"{ATTENTION}.{name}_proj.weight") for name in "qk")
    theta, scaling = _read_rope(stated)
    if stated.get("attention_dropout"):
        log.warning("%s has attention_dropout, which training here leaves out.", stated.where)
    d_model = stated.size("hidden_size", f"{ATTENTION}.q_proj.weight", 1)
    return stated.build(
        vocab_size=stated.size("vocab_size", "model.embed_tokens.weight"),
        d_model=d_model,
        n_layers=stated.get("num_hidden_layers") or stated.n_layers,
        n_heads=n_heads,
        n_kv_heads=stated.get("num_key_value_heads") or n_heads * keys // queries,
        head_dim=stated.get("head_dim") or (0 if queries == d_model else queries // n_heads),
        ffn_dim=stated.size("intermediate_size", "model.layers.0.mlp.gate_proj.weight"),
        context_len=_read_context(stated),
        rope_theta=stated.setting("rope_theta", theta, 10_000.0 if has_defaults else None),
        norm_eps=stated.setting(
            "norm_eps", stated.get("rms_norm_eps"), 1e-6 if has_defaults else None
        ),
        rope_scaling=scaling,
        tie_embeddings=stated.tied,
        qkv_bias=family == "qwen2" if family else f"{ATTENTION}.q_proj.bias" in stated.shapes,
        qk_norm=family == "qwen3" if family else f"{ATTENTION}.q_norm.weight" in stated.shapes,
    )


def _read_rope(stated: Stated) -> tuple[float | None, dict[str, Any] | None]:
    """transformers 4 has `rope_theta` and `rope_scaling`; version 5 has `rope_parameters`."""
    rope: dict[str, Any] = {}
    spellings = [stated.get(key) or {} for key in ("rope_scaling", "rope_parameters")]
    for spelling in ({"rope_theta": stated.get("rope_theta")}, *spellings):
        require(
            isinstance(spelling, dict), f"The RoPE settings of {stated.where} must be an object."
        )
        for key, value in spelling.items():
            name = "rope_type" if key == "type" else key
            require(
                value is None or rope.setdefault(name, value) == value,
                f"{stated.where} gives {name} as both {rope.get(name)} and {value}, so "
                "transformers 4 and 5 would disagree; make its RoPE settings the same.",
            )
    refuse_unsupported(rope, stated.where)
    kind = rope.get("rope_type", "default" if rope.keys() <= {"rope_theta"} else list(rope))
    if kind == "default":
        return rope.get("rope_theta"), None
    require(
        kind in ("linear", "llama3"),
        f"{stated.where} has the RoPE scaling {kind!r}; only linear and llama3 are computed.",
    )
    keys = {"factor": "factor"} | (LLAMA3_KEYS if kind == "llama3" else {})
    if missing := [key for key in keys.values() if key not in rope]:
        raise InputError(f"The {kind} RoPE scaling of {stated.where} lacks {', '.join(missing)}.")
    return rope.get("rope_theta"), {"kind": kind} | {ours: rope[key] for ours, key in keys.items()}


def _window(config: Mapping[str, Any]) -> int | None:
    if config.get("model_type") == "mistral":
        return config.get("sliding_window", 4096)
    if not config.get("use_sliding_window"):
        return None
    slides = config.get("max_window_layers", 28) < config.get("num_hidden_layers", 32)
    if config.get("layer_types"):
        slides = "sliding_attention" in config["layer_types"]
    return config.get("sliding_window", 4096) if slides else None


def _read_context(stated: Stated) -> int:
    context = stated.setting("context_len", stated.get("max_position_embeddings"))
    window = _window(stated.config)
    if window is None or context <= window:
        return context
    log.warning(
        "%s has a sliding window of %d tokens, so its context is capped there, not at %d.",
        *(stated.where, window, context),
    )
    return window


def _write_config(config: ModelConfig, companions: Companions) -> dict[str, Any]:
    source = companion_json(companions, SOURCE_CONFIG)
    plain = "mistral" if source.get("model_type") == "mistral" else "llama"
    family = "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else plain
    for stale in ("auto_map", "transformers_version", "_name_or_path"):
        source.pop(stale, None)
    context, window = config.context_len, _window(source)
    if window == context:
        context = max(context, source.get("max_position_embeddings", 0))
    elif window and window < context:
        source |= {"sliding_window": None, "use_sliding_window": False}
        source.pop("layer_types", None)
    scaling: dict[str, Any] | None = None
    if (ours := config.rope_scaling) is not None:
        scaling = {"rope_type": ours.kind, "factor": ours.factor}
        scaling |= {
            key: getattr(ours, name) for name, key in LLAMA3_KEYS.items() if ours.kind == "llama3"
        }
    return source | {
        "model_type": family,
        "architectures": [f"{FAMILIES[family]}ForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.ffn_dim,
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": (scaling or {"rope_type": "default"})
        | {"rope_theta": config.rope_theta},
    }


def _fit(snapshot: Snapshot) -> Snapshot:
    require(
        not (snapshot.config.qkv_bias and snapshot.config.qk_norm),
        "No Hugging Face family has both qkv_bias and qk_norm; keep this model in the jax layout.",
    )
    return snapshot


LLAMA = Layout(
    name="llama",
    embed="model.embed_tokens.weight",
    layers="model.layers",
    layer={
        "self_attn.q_proj.weight": ("attention.q",),
        "self_attn.q_proj.bias": ("attention.q_bias",),
        "self_attn.k_proj.weight": ("attention.k",),
        "self_attn.k_proj.bias": ("attention.k_bias",),
        "self_attn.v_proj.weight": ("attention.v",),
        "self_attn.v_proj.bias": ("attention.v_bias",),
        "self_attn.o_proj.weight": ("attention.out",),
        "self_attn.q_norm.weight": ("attention.q_norm",),
        "self_attn.k_norm.weight": ("attention.k_norm",),
        "mlp.gate_proj.weight": ("ffn.gate",),
        "mlp.up_proj.weight": ("ffn.up",),
        "mlp.down_proj.weight": ("ffn.down",),
        "input_layernorm.weight": ("attention_norm",),
        "post_attention_layernorm.weight": ("ffn_norm",),
    },
    norm="model.norm.weight",
    head="lm_head.weight",
    interleaved=False,
    heads_key=("num_attention_heads",),
    tied_key="tie_word_embeddings",
    read_config=_read_config,
    write_config=_write_config,
    fit=_fit,
)
