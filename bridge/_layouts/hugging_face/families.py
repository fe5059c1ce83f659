"""Each family's tensors and keys. A model is written as the first that computes it."""

import dataclasses

from bridge._layouts.hugging_face import parts
from bridge._layouts.hugging_face.family import Family
from bridge._layouts.hugging_face.parts import EVEN_HEADS, NO_WINDOW, ONE_WINDOW, windows
from bridge._layouts.hugging_face.rope import ORIGINAL, PARTIAL_ROPE, ROPE, ROPE_BY_LAYER_TYPE

ATTENTION = {
    "self_attn.q_proj.weight": "attention.q",
    "self_attn.q_proj.bias": "attention.q_bias",
    "self_attn.k_proj.weight": "attention.k",
    "self_attn.k_proj.bias": "attention.k_bias",
    "self_attn.v_proj.weight": "attention.v",
    "self_attn.v_proj.bias": "attention.v_bias",
    "self_attn.o_proj.weight": "attention.out",
    "self_attn.q_norm.weight": "attention.q_norm",
    "self_attn.k_norm.weight": "attention.k_norm",
}
MLP = {
    "mlp.gate_proj.weight": "ffn.gate",
    "mlp.up_proj.weight": "ffn.up",
    "mlp.down_proj.weight": "ffn.down",
}
NORMS = {"input_layernorm.weight": "attention_norm", "post_attention_layernorm.weight": "ffn_norm"}
LAYER = ATTENTION | MLP | NORMS
ACTIVATION = parts.activation("hidden_act")

LLAMA = Family(
    model_type="llama",
    class_name="Llama",
    layer=LAYER,
    parts=(ROPE, ACTIVATION, NO_WINDOW, EVEN_HEADS),
)
MISTRAL = Family(
    model_type="mistral",
    class_name="Mistral",
    layer=LAYER,
    parts=(ROPE, ACTIVATION, ONE_WINDOW),
    usual={"sliding_window": 4096},
)
MINISTRAL = dataclasses.replace(
    MISTRAL,
    model_type="ministral",
    class_name="Ministral",
    parts=(ROPE, ACTIVATION, windows(lambda *_: True)),
)
QWEN2 = Family(
    model_type="qwen2",
    class_name="Qwen2",
    layer=LAYER,
    parts=(ROPE, ACTIVATION, windows(lambda x, n: n >= x["max_window_layers"], has_switch=True)),
    fixed={"qkv_bias": True},
    usual={"sliding_window": 4096, "max_window_layers": 28},
)
QWEN3 = dataclasses.replace(QWEN2, model_type="qwen3", class_name="Qwen3", fixed={"qk_norm": True})
SMOLLM3 = Family(
    model_type="smollm3",
    class_name="SmolLM3",
    layer=LAYER,
    parts=(
        *(ROPE, ACTIVATION, parts.ROPE_LAYERS),
        windows(lambda x, n: not parts.has_rope(x, n), has_switch=True),
    ),
    defaults={"rope_theta": 2e6},
    usual={"no_rope_layer_interval": 4},
)
GRANITE = Family(
    model_type="granite",
    class_name="Granite",
    layer=LAYER,
    parts=(ROPE, ACTIVATION, NO_WINDOW, parts.ATTENTION_MULTIPLIER),
    keys={
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    },
    usual={"attention_multiplier": 1.0},
)
PHI3 = Family(
    model_type="phi3",
    class_name="Phi3",
    layer={
        "self_attn.o_proj.weight": "attention.out",
        "self_attn.qkv_proj.weight": ("attention.q", "attention.k", "attention.v"),
        "mlp.gate_up_proj.weight": ("ffn.gate", "ffn.up"),
        "mlp.down_proj.weight": "ffn.down",
        **NORMS,
    },
    parts=(PARTIAL_ROPE, ACTIVATION, ONE_WINDOW),
    defaults={"norm_eps": 1e-5},
    neutral={"full_attn_mod": 1, "interpolate_factor": 1},
    usual={ORIGINAL: 4096},
)
OLMO2 = Family(
    model_type="olmo2",
    class_name="Olmo2",
    layer={
        **ATTENTION | MLP,
        "post_attention_layernorm.weight": "attention_post_norm",
        "post_feedforward_layernorm.weight": "ffn_post_norm",
    },
    parts=(ROPE, ACTIVATION, NO_WINDOW),
    fixed={"norm_place": "after", "qk_norm": True, "qk_norm_across_heads": True},
    defaults={"norm_eps": 1e-5},
)

GEMMAS_PARTS = (parts.activation("hidden_activation"), parts.GEMMAS_SCALES, EVEN_HEADS)
GEMMAS_USUAL = {
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
GEMMA2 = Family(
    model_type="gemma2",
    class_name="Gemma2",
    layer={
        **ATTENTION | MLP,
        "input_layernorm.weight": "attention_norm",
        "post_attention_layernorm.weight": "attention_post_norm",
        "pre_feedforward_layernorm.weight": "ffn_norm",
        "post_feedforward_layernorm.weight": "ffn_post_norm",
    },
    parts=(ROPE, *GEMMAS_PARTS, windows(lambda _, n: n % 2 == 0)),
    keys={"attention_cap": "attn_logit_softcapping", "logit_cap": "final_logit_softcapping"},
    fixed={"norm_place": "both", "norm_offset": True},
    harmless=("hidden_act", "sliding_window_size"),
    usual=GEMMAS_USUAL | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
)
GEMMA3 = Family(
    model_type="gemma3_text",
    class_name="Gemma3",
    layer=GEMMA2.layer,
    parts=(
        *(ROPE_BY_LAYER_TYPE, *GEMMAS_PARTS),
        windows(lambda x, n: (n + 1) % x["sliding_window_pattern"]),
    ),
    buffers=("*vision_tower.*", "*multi_modal_projector.*"),
    keys={"logit_cap": "final_logit_softcapping"},
    fixed={"norm_place": "both", "norm_offset": True, "qk_norm": True},
    defaults={"rope_theta": 1e6},
    harmless=("hidden_act", "attn_logit_softcapping", "_sliding_window_pattern"),
    usual=GEMMAS_USUAL | {"sliding_window_pattern": 6},
)

ROUTER = {"mlp.gate.weight": "ffn.router"}
EXPERTS: dict[str, str | tuple[str, ...]] = {
    "mlp.experts.gate_up_proj": ("ffn.gate", "ffn.up"),
    "mlp.experts.down_proj": "ffn.down",
}
EACH_MLP = {key.replace("mlp.", "mlp.experts.*."): ours for key, ours in MLP.items()}
MIXTRAL = Family(
    model_type="mixtral",
    class_name="Mixtral",
    layer={**ATTENTION, **ROUTER, **EXPERTS, **NORMS},
    per_expert={
        **ATTENTION,
        "block_sparse_moe.gate.weight": "ffn.router",
        "block_sparse_moe.experts.*.w1.weight": "ffn.gate",
        "block_sparse_moe.experts.*.w2.weight": "ffn.down",
        "block_sparse_moe.experts.*.w3.weight": "ffn.up",
        **NORMS,
    },
    parts=(ROPE, ACTIVATION, parts.experts("num_local_experts", always_normed=True), ONE_WINDOW),
    defaults={"rope_theta": 1e6, "norm_eps": 1e-5},
    usual={"num_experts_per_tok": 2, "router_aux_loss_coef": 0.001},
)
SOME_EXPERTS = parts.experts("num_experts", "num_local_experts")
QWEN3_MOE = Family(
    model_type="qwen3_moe",
    class_name="Qwen3Moe",
    layer={**ATTENTION, **EXPERTS, **ROUTER, **NORMS},
    per_expert=ATTENTION | ROUTER | EACH_MLP | NORMS,
    parts=(ROPE, ACTIVATION, SOME_EXPERTS, parts.SWITCHED_WINDOW),
    keys={"ffn_dim": "moe_intermediate_size"},
    fixed={"qk_norm": True},
    harmless=("intermediate_size",),  # That of dense layers, of which there may be none.
    neutral={"decoder_sparse_step": 1},
    usual={"num_experts_per_tok": 8, "norm_topk_prob": False, "router_aux_loss_coef": 0.001}
    | {"sliding_window": 4096},
)
OLMOE = Family(
    model_type="olmoe",
    class_name="Olmoe",
    layer=MIXTRAL.layer,
    per_expert=QWEN3_MOE.per_expert,
    parts=(ROPE, ACTIVATION, SOME_EXPERTS, parts.SQUARE_QUERIES, NO_WINDOW),
    fixed={"qk_norm": True, "qk_norm_across_heads": True},
    defaults={"norm_eps": 1e-5},
    usual={"num_experts_per_tok": 8, "norm_topk_prob": False, "router_aux_loss_coef": 0.01},
)

FAMILIES = {
    family.model_type: family
    for family in (
        *(LLAMA, MISTRAL, MINISTRAL, QWEN2, QWEN3, SMOLLM3, GRANITE, PHI3, OLMO2, GEMMA2, GEMMA3),
        *(MIXTRAL, QWEN3_MOE, OLMOE),
    )
}
