"""litgpt's `GPT`, with the options that its Llama, Qwen, Gemma, OLMo 2 and Phi-3 use."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.layout import Config, Fields, Layout
from bridge._layouts.reading import unknown_keys
from bridge._layouts.tokenizer_class import AS_IT_IS
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import TOKENIZER_CONFIG, Sidecars, Tokenizer, sidecar_json
from minillm_jax._io.paths import to_json
from minillm_jax._model.config import ModelConfig, layer_windows, shortest_pattern

LLAMA_STYLE = {"norm_class_name": "RMSNorm", "bias": False, "parallel_residual": False}
USUAL = {  # GPT-NeoX's.
    **{"norm_class_name": "LayerNorm", "bias": True, "parallel_residual": True},
    **{"mlp_class_name": "GptNeoxMLP", "gelu_approximate": "none", "rotary_percentage": 0.25},
    **{"norm_1": True, "norm_2": True, "rope_condense_ratio": 1},
}
MLPS = {"silu": ("LLaMAMLP", "none"), "gelu_tanh": ("GemmaMLP", "tanh")}
NORM_KEYS = ("norm_1", "norm_2", "post_attention_norm", "post_mlp_norm")
NORMS = {"before": (1, 1, 0, 0), "after": (0, 0, 1, 1), "both": (1, 1, 1, 1)}
LLAMA3_KEYS = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_max_seq_len": "original_context_len",
}
QKV, BIASES = (tuple(f"attention.{x}{end}" for x in "qkv") for end in ("", "_bias"))


def _read_config(stated: ConfigReader, sizes: Fields) -> Fields:
    if not stated.config:
        stated.notices.append(f"{stated.where} has no config, so it is taken to be a plain Llama.")
        return {}
    for key, value in LLAMA_STYLE.items():
        if stated[key] != value:
            raise stated.refusal(key, f"and the decoder computes only {value}")
    mlp, approximate = stated["mlp_class_name"], stated["gelu_approximate"]
    activation = {one: name for name, one in MLPS.items()}.get(
        (mlp, "none" if mlp == "LLaMAMLP" else approximate)
    )
    if activation is None:
        raise stated.refusal("mlp_class_name", "and only LLaMAMLP and tanh's GemmaMLP are computed")
    places = {flags: place for place, flags in NORMS.items()}
    place = places.get(tuple(bool(stated.get(key)) for key in NORM_KEYS))  # type: ignore[arg-type]
    if place is None:
        raise unknown_keys({key: stated.get(key) for key in NORM_KEYS}, stated.where)
    name = stated.get("name") or (stated.get("hf_config") or {}).get("name", "")
    scalar, norm_type = stated.number("attention_scores_scalar"), stated.get("norm_qk_type")
    return _read_positions(stated, sizes) | {
        "activation": activation,
        "norm_place": place,
        "norm_offset": "Gemma" in name,  # That is how its code tells.
        "qk_norm_across_heads": sizes["qk_norm"] and norm_type == "olmo2",
        "attention_scale": scalar and scalar**-0.5,
        "embedding_scale": math.sqrt(sizes["d_model"]) if stated.get("scale_embeddings") else None,
    }


def _read_positions(stated: ConfigReader, sizes: Fields) -> dict[str, Any]:
    def layers(key: str) -> list[bool]:
        return [bool(one) for one in stated.get(key) or [1] * sizes["n_layers"]][
            : sizes["n_layers"]
        ]

    window, slides = stated.number("sliding_window_size") or 0, layers("sliding_window_indices")
    local_theta, is_local = stated.number("rope_local_base_freq"), layers("rope_indices")
    if local_theta and is_local != [bool(window) and one for one in slides]:
        raise stated.refusal("rope_indices", "which are not the layers with a window")
    ratio, adjustments = stated["rope_condense_ratio"], stated.get("rope_adjustments") or {}
    scaling = {"kind": "linear", "factor": ratio} if ratio != 1 else None
    if scaling and (adjustments or local_theta):
        raise stated.refusal("rope_condense_ratio", "together with other changes to RoPE")
    if adjustments:
        if set(adjustments) not in ({"factor"}, set(LLAMA3_KEYS)):
            raise stated.refusal("rope_adjustments", "and only linear and Llama 3's are computed")
        scaling = {LLAMA3_KEYS[key]: value for key, value in adjustments.items()}
        scaling["kind"] = "linear" if len(adjustments) == 1 else "llama3"
    return {
        "windows": shortest_pattern([window * one for one in slides], 0),
        "window_rope_theta": local_theta,
        "rope_scaling": scaling,
        "rope_dim": int(stated["rotary_percentage"] * sizes["head_dim"]) % sizes["head_dim"],
    }


def _write_config(config: ModelConfig) -> Config:
    windows, scaling = layer_windows(config), config.rope_scaling
    slides = [int(window > 0) for window in windows] if any(windows) else None
    local_theta = config.window_rope_theta if slides else None
    adjusted = list(LLAMA3_KEYS) if scaling and scaling.kind == "llama3" else ["factor"]
    return {
        "name": "Gemma-style" if config.norm_offset else "minillm-jax",
        "vocab_size": config.vocab_size,
        **LLAMA_STYLE,
        **dict(zip(("mlp_class_name", "gelu_approximate"), MLPS[config.activation], strict=True)),
        **dict(zip(NORM_KEYS, map(bool, NORMS[config.norm_place]), strict=True)),
        "norm_qk_type": "olmo2" if config.qk_norm_across_heads else "default",
        "attention_scores_scalar": config.attention_scale and round(config.attention_scale**-2, 6),
        "scale_embeddings": config.embedding_scale != 1,
        "sliding_window_size": max(windows) or None,
        "sliding_window_indices": slides,
        "rope_local_base_freq": local_theta,
        "rope_indices": list(slides) if slides and local_theta else None,
        "rotary_percentage": (config.rope_dim or config.head_dim) / config.head_dim,
        "rope_adjustments": scaling and {k: getattr(scaling, LLAMA3_KEYS[k]) for k in adjusted},
    }


class LitGPT(Layout):
    _head_is_first = True

    def _usual(self) -> Config:
        return USUAL

    def _folder_content(
        self, snapshot: Snapshot, tensors: Lazy
    ) -> tuple[Lazy, dict[str, Any], Sidecars]:
        """Its tokenizer adds BOS, or takes it away, as the config says."""
        tensors, config, files = super()._folder_content(snapshot, tensors)
        if words := Tokenizer.of_model(files, None):
            stated = sidecar_json(files, TOKENIZER_CONFIG)
            needed = {"tokenizer_class": AS_IT_IS} | words.named_tokens | stated
            needed["add_bos_token"] = bool(words.bos_ids)
            if words.bos_ids:
                needed["bos_token"] = words.backend.id_to_token(words.bos_ids[0])
            files = files | {TOKENIZER_CONFIG: to_json(needed)}
        return tensors, config, files

    def _spellings(self) -> Sequence[Layout]:
        return self, dataclasses.replace(self, layer=_layer("attn"), qkv_by_group=True)  # Older.

    def _variant_for(self, config: Config, likeliest: Sequence[Layout]) -> Layout:
        return dataclasses.replace(likeliest[0], interleaved=bool(config.get("rope_interleave")))


def _layer(qkv: str) -> dict[str, str | tuple[str, ...]]:
    return {
        "norm_1.weight": "attention_norm",
        f"attn.{qkv}.weight": QKV,
        f"attn.{qkv}.bias": BIASES,
        "attn.proj.weight": "attention.out",
        "attn.norm_q.weight": "attention.q_norm",
        "attn.norm_k.weight": "attention.k_norm",
        "post_attention_norm.weight": "attention_post_norm",
        "norm_2.weight": "ffn_norm",
        "mlp.fc_1.weight": "ffn.gate",
        "mlp.fc_2.weight": "ffn.up",
        "mlp.proj.weight": "ffn.down",
        "post_mlp_norm.weight": "ffn_post_norm",
    }


LITGPT = LitGPT(
    name="litgpt",
    embed="transformer.wte.weight",
    layers="transformer.h",
    layer=_layer("qkv"),
    norm="transformer.ln_f.weight",
    head="lm_head.weight",
    interleaved=False,
    keys={
        "vocab_size": "padded_vocab_size",
        "context_len": "block_size",
        "d_model": "n_embd",
        "n_layers": "n_layer",
        "n_heads": "n_head",
        "n_kv_heads": "n_query_groups",
        "head_dim": "head_size",
        "ffn_dim": "intermediate_size",
        "norm_eps": "norm_eps",
        "rope_theta": "rope_base",
        "qkv_bias": "attn_bias",
        "qk_norm": "norm_qk",
        "attention_cap": "attention_logit_softcapping",
        "logit_cap": "final_logit_softcapping",
    },
    fixed={"tie_embeddings": False},
    defaults={"rope_theta": 10_000.0, "norm_eps": 1e-5},
    harmless=("hf_config", "vocab_size", "padding_multiple", "rope_n_elem", "rope_interleave"),
    neutral={"n_expert": 0, "n_expert_per_token": 0, "routed_scaling_factor": 1}
    | dict.fromkeys(("shared_attention_norm", "lm_head_bias", "norm_topk_prob"), False),
    read_config=_read_config,
    write_config=_write_config,
    files=("lit_model.pth", "model_config.yaml"),
)
