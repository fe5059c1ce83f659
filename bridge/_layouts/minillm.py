"""mini-llm's `GPT`."""

import math
from typing import Any

from bridge._layouts.reshape import require_fixed, widened
from bridge._layouts.stated import Stated
from bridge._layouts.table import Layout
from minillm_jax._data.tokenizer import Companions
from minillm_jax._errors import require
from minillm_jax._model.config import ModelConfig, minillm_ffn_dim
from minillm_jax._storage.snapshot import Snapshot

THETA, EPS = 10_000.0, 1e-6  # Written into its code.
HEADS = ("n_heads", "n_head")
GATE = "blocks.0.ffn.w_gate.weight"


def _read_config(stated: Stated) -> ModelConfig:
    d_model, ffn_mult = stated.size("d_model", "embed.weight", 1), stated.get("ffn_mult")
    require(
        ffn_mult is None or {type(ffn_mult), type(d_model)} <= {int, float},
        f"ffn_mult and d_model in {stated.where} must be numbers.",
    )
    return stated.build(
        vocab_size=stated.size("vocab_size", "embed.weight"),
        d_model=d_model,
        n_layers=stated.get("n_layers") or stated.n_layers,
        n_heads=stated.setting("n_heads", stated.get(*HEADS)),
        context_len=stated.setting("context_len", stated.get("context_len", "block_size")),
        ffn_dim=minillm_ffn_dim(d_model, ffn_mult) if ffn_mult else stated.dimension(GATE),
        dropout=stated.get("dropout") or 0.0,
        tie_embeddings=stated.tied,
        # Only a fork has others.
        rope_theta=stated.hints.rope_theta or stated.get("rope_theta") or THETA,
        norm_eps=stated.hints.norm_eps or stated.get("norm_eps") or EPS,
    )


def _write_config(config: ModelConfig, _: Companions) -> dict[str, Any]:
    usual = minillm_ffn_dim(config.d_model, 8 / 3) == config.ffn_dim
    return {
        "vocab_size": config.vocab_size,
        "context_len": config.context_len,
        "d_model": config.d_model,
        "n_heads": config.n_heads,
        "n_layers": config.n_layers,
        "ffn_mult": 8 / 3 if usual else config.ffn_dim / config.d_model,
        "dropout": config.dropout,
        "tie_embeddings": config.tie_embeddings,
    }


def _fit(snapshot: Snapshot) -> Snapshot:
    config = snapshot.config
    require_fixed(config, "minillm", rope_theta=THETA, norm_eps=EPS)
    return widened(snapshot, n_kv_heads=config.n_heads, ffn_dim=64 * math.ceil(config.ffn_dim / 64))


MINILLM = Layout(
    name="minillm",
    embed="embed.weight",
    layers="blocks",
    layer={
        "norm1.weight": ("attention_norm",),
        "attn.qkv.weight": ("attention.q", "attention.k", "attention.v"),
        "attn.proj.weight": ("attention.out",),
        "norm2.weight": ("ffn_norm",),
        "ffn.w_gate.weight": ("ffn.gate",),
        "ffn.w_up.weight": ("ffn.up",),
        "ffn.w_down.weight": ("ffn.down",),
    },
    norm="norm.weight",
    head="head.weight",
    interleaved=True,
    heads_key=HEADS,
    tied_key="tie_embeddings",
    read_config=_read_config,
    write_config=_write_config,
    fit=_fit,
)
