"""A tiny model of each family, with every option that it has in use."""

import json
from pathlib import Path

from tests.pytorch import hugging_face

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    ORIGINAL: 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "rope_theta": 1e4}
FINER = {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
SLIDING = {"use_sliding_window": True, "sliding_window": 16}
GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 12, "pad_token_id": None}
TWO_EXPERTS = {"num_experts_per_tok": 2}
QWEN3_MOE = TWO_EXPERTS | {"num_experts": 5, "moe_intermediate_size": 32, "norm_topk_prob": True}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def longrope(pairs, **more):
    factors = {
        "short_factor": [1 + 0.1 * n for n in range(pairs)],
        "long_factor": [1 + 2.0 * n for n in range(pairs)],
    }
    rope = {"rope_type": "longrope", "rope_theta": 1e4, ORIGINAL: 48} | factors | more
    return {"rope_parameters": rope, ORIGINAL: 48, "pad_token_id": None}


MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "head_dim": 16}),
    "linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "llama3": ("llama", {"head_dim": 32, "rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
    "yarn": ("qwen2", {"head_dim": 32, "rope_parameters": YARN}),
    "finer yarn": ("llama", {"head_dim": 32, "rope_parameters": YARN | FINER}),
    "mistral": ("mistral", {"sliding_window": 16}),
    "plain mistral": ("mistral", {"sliding_window": None}),
    "ministral": (
        "ministral",
        {"sliding_window": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "plain qwen2": ("qwen2", {"sliding_window": 16, "use_sliding_window": False}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "smollm3": ("smollm3", SLIDING | {"num_hidden_layers": 4, "pad_token_id": None}),
    "granite": (
        "granite",
        {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"logits_scaling": 8.0, "attention_multiplier": 0.25},
    ),
    "phi3": ("phi3", {"sliding_window": 16, "pad_token_id": None}),
    "longrope": ("phi3", longrope(3, partial_rotary_factor=0.75)),
    "olmo2": ("olmo2", {"pad_token_id": None}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": BY_LAYER}),
    "mixtral": ("mixtral", TWO_EXPERTS | {"num_local_experts": 5, "sliding_window": 16}),
    "qwen3 moe": ("qwen3_moe", QWEN3_MOE | SLIDING),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 3, "pad_token_id": None}),
}
ONE_OF_EACH = ["qwen2", "smollm3", "granite", "longrope", "olmo2", "gemma2", "gemma3"]
MIXTURES = ["mixtral", "qwen3 moe", "olmoe"]


def member(name, **changes):
    family, options = MODELS[name]
    eager = {"attn_implementation": "eager"}  # SDPA leaves Gemma 2's cap out.
    return hugging_face(family, **json.loads(json.dumps(eager | options | changes)))


def edit_config(folder, drop=(), **changes):
    path = Path(folder, "config.json")
    stated = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: stated[key] for key in stated if key not in drop}))
