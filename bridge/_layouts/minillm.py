"""mini-llm's `GPT`."""

import math
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.layout import Config, Fields, Layout
from minillm_jax._model.config import ModelConfig, minillm_ffn_dim


def _read_config(stated: ConfigReader, sizes: Fields) -> Fields:
    ffn_mult = stated.number("ffn_mult")
    return {
        "ffn_dim": ffn_mult and minillm_ffn_dim(sizes["d_model"], ffn_mult),
        # Only a fork has these, and then they must agree with the tensors.
        **{name: stated.get(name) for name in ("rope_theta", "norm_eps", "n_kv_heads", "head_dim")},
    }


def _write_config(config: ModelConfig) -> Config:
    width = 64 * math.ceil(config.ffn_dim / 64)
    usual = minillm_ffn_dim(config.d_model, 8 / 3) == width
    return {"ffn_mult": 8 / 3 if usual else width / config.d_model}


def _twin(config: Any) -> Any:
    from bridge.twins import GPT

    return GPT(config)


MINILLM = Layout(
    name="minillm",
    embed="embed.weight",
    layers="blocks",
    layer={
        "norm1.weight": "attention_norm",
        "attn.qkv.weight": ("attention.q", "attention.k", "attention.v"),
        "attn.proj.weight": "attention.out",
        "norm2.weight": "ffn_norm",
        "ffn.w_gate.weight": "ffn.gate",
        "ffn.w_up.weight": "ffn.up",
        "ffn.w_down.weight": "ffn.down",
    },
    norm="norm.weight",
    head="head.weight",
    interleaved=True,
    keys={
        "vocab_size": "vocab_size",
        "context_len": ("context_len", "block_size"),
        "d_model": ("d_model", "n_embd"),
        "n_heads": ("n_heads", "n_head"),
        "n_layers": ("n_layers", "n_layer"),
        "dropout": "dropout",
        "tie_embeddings": "tie_embeddings",
    },
    fixed={"rope_theta": 10_000.0, "norm_eps": 1e-6, "n_kv_heads": 0, "head_dim": 0},
    harmless=("architectures", "transformers_version", "*dtype", "name"),
    neutral={"model_type": "minillm", "bias": False},
    read_config=_read_config,
    write_config=_write_config,
    module=_twin,
)
