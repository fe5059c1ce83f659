"""Each of transformers' causal language models at a tiny size, for tests and benchmarks."""

import itertools
import re
from typing import Any

import torch
import transformers

VOCAB, MOST_PARAMETERS = 97, 2e7
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size|d_model|n_embd|n_embed|emb_dim|embedding_(size|dim)|word_embed_proj_dim": 64,
    r"attention_hidden_size|lru_width|(in|out)put_embedding_size": 64,
    r"(\w+_)?(moe|expert|shared)(_\w+)?_(intermediate|ffn_hidden)_size|expert_ffn_hidden_size": 24,
    r"(\w+_)?intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner": 80,
    r"(num_|n_|decoder_|encoder_)(hidden_|decoder_|encoder_)?layers?|num_blocks": 2,
    r"(num_|n_|decoder_|encoder_)(decoder_|encoder_)?(attention_)?heads?": 4,
    r"(swa_)?num_(key_value|kv)_heads|kv_n_heads|num_query_groups": 2,
    r"(\w+_)?head_dim|d_head|dim_head|kv_channels|attention_head_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w+_lora_rank|hidden_size_per_layer_input|laurel_rank|adapter_rank": 16,
    r"(n|num|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_?groups": 1,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size": 16,
    r"index_topk|indexer_budget": 16,
    r"(mamba_)?(d_state|state_size)|ssm_state_size|(mamba_)?chunk_size": 8,
    r"linear_num_(key|value)_heads": 4,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|context_length": 256,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
"""By the setting's name. Of several that match, the last counts, but an expert's is 24."""
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_num_heads": 8, "mamba_head_dim": 16}
OWN: dict[str, dict[str, Any]] = {
    **{x: {"head_dim": 8} for x in ("axk1", "deepseek_v3", "longcat_flash", "youtu")},
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_ctx": 256},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"num_key_value_heads": 4, "swa_num_key_value_heads": 4, "head_dim": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "feed_forward_size": 80},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "n_mamba_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a family needs besides, to be valid or to have each kind of its layers."""


def kinds() -> list[str]:
    """One for each class."""
    names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({name: kind for kind, name in reversed(names.items())}.values())


def tiny(kind: str, **changes: Any) -> Any:
    """With noise on every weight, since fresh norms and biases hide faults."""
    usual, errors = transformers.AutoConfig.for_model(kind), []
    for derived, grouped in itertools.product((False, True), (True, False)):
        torch.manual_seed(0)
        try:
            config = type(usual)(**_shrunk(usual, derived, grouped) | OWN.get(kind, {}) | changes)
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it has {size:,} parameters")
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
            with torch.no_grad():
                for weight in model.parameters():
                    weight += 0.05 * torch.randn_like(weight)
                if model(torch.randint(VOCAB, (2, 24)), use_cache=False).logits.isfinite().all():
                    return model
        except Exception as error:  # The next way to shrink it may work.
            errors.append(error)
    raise ValueError(f"There is no tiny {kind}: {errors[:1]}")


def _shrunk(config: Any, derived: bool, grouped: bool) -> dict[str, Any]:
    """`derived` leaves lists and unset sizes to the config. `grouped` has fewer KV heads."""
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        sizes = [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]
        if isinstance(value, transformers.PreTrainedConfig):
            own = {key: x for key, x in value.to_dict().items() if key != "per_layer_config"}
            settings[name] = own | _shrunk(value, derived, grouped)
        elif sizes and (type(value) is int or (value is None and derived and "window" not in name)):
            size = 24 if 24 in sizes else MAMBA.get(name, sizes[-1])
            settings[name] = 4 if not grouped and re.search("key_value|kv_.*heads", name) else size
            if name == "num_key_value_heads" and hasattr(config, "kv_lora_rank"):
                settings[name] = 4  # Latent attention has keys for every head.
        elif name in MAMBA:
            settings[name] = MAMBA[name]
        elif re.search("_(id|index)$", name) and type(value) is int and value >= VOCAB:
            settings[name] = 1
        elif name == "is_decoder":
            settings[name] = True
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", 0):
            different = [*{str(x): x for x in value}.values()]
            settings[name] = [different[0], different[-1]]
    return settings
