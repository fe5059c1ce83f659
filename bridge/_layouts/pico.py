"""Pico Decoder."""

from typing import Any

from bridge._layouts.reshape import require_fixed, widened
from bridge._layouts.stated import Stated
from bridge._layouts.table import Layout
from minillm_jax._data.tokenizer import Companions
from minillm_jax._model.config import ModelConfig
from minillm_jax._storage.snapshot import Snapshot


def _read_config(stated: Stated) -> ModelConfig:
    n_heads = stated.setting("n_heads", stated.get("attention_n_heads"))
    keys, width = (stated.dimension("layers.0.attention.k_proj.weight", axis) for axis in (0, 1))
    return stated.build(
        vocab_size=stated.size("vocab_size", "embedding_proj.weight"),
        d_model=stated.size("d_model", "embedding_proj.weight", 1),
        n_layers=stated.get("n_layers") or stated.n_layers,
        n_heads=n_heads,
        n_kv_heads=stated.config.get("attention_n_kv_heads", n_heads * keys // width) or n_heads,
        ffn_dim=stated.size("activation_hidden_dim", "layers.0.swiglu.w_0.weight"),
        context_len=stated.setting("context_len", stated.get("max_seq_len")),
        rope_theta=stated.setting("rope_theta", stated.get("position_emb_theta"), 10_000.0),
        norm_eps=stated.setting("norm_eps", stated.get("norm_eps"), 1e-6),
        tie_embeddings=False,
        init="pico",
    )


def _write_config(config: ModelConfig, _: Companions) -> dict[str, Any]:
    return {
        "model_type": "pico_decoder",
        "architectures": ["PicoDecoderHF"],
        "auto_map": {
            "AutoConfig": "pico_hf.PicoDecoderHFConfig",
            "AutoModel": "pico_hf.PicoDecoderHF",
            "AutoModelForCausalLM": "pico_hf.PicoDecoderHF",
        },
        "vocab_size": config.vocab_size,
        "d_model": config.d_model,
        "n_layers": config.n_layers,
        "attention_n_heads": config.n_heads,
        "attention_n_kv_heads": config.n_kv_heads,
        "activation_hidden_dim": config.ffn_dim,
        "max_seq_len": config.context_len,
        "position_emb_theta": config.rope_theta,
        "norm_eps": config.norm_eps,
        "batch_size": 1024,  # Unused, but the original reads it.
    }


def _fit(snapshot: Snapshot) -> Snapshot:
    require_fixed(snapshot.config, "pico")
    return widened(snapshot, untie=True)


PICO = Layout(
    name="pico",
    embed="embedding_proj.weight",
    layers="layers",
    layer={
        "attention.q_proj.weight": ("attention.q",),
        "attention.k_proj.weight": ("attention.k",),
        "attention.v_proj.weight": ("attention.v",),
        "attention.o_proj.weight": ("attention.out",),
        "swiglu.w_0.weight": ("ffn.gate",),
        "swiglu.w_1.weight": ("ffn.up",),
        "swiglu.w_2.weight": ("ffn.down",),
        "attention_norm.weight": ("attention_norm",),
        "swiglu_norm.weight": ("ffn_norm",),
    },
    norm="output_norm.weight",
    head="de_embedding_proj.weight",
    interleaved=True,
    heads_key=("attention_n_heads",),
    read_config=_read_config,
    write_config=_write_config,
    fit=_fit,
)
