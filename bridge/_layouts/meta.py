"""Meta's own Llama checkpoints, and llama2.c's, which have the same names."""

import math
from collections.abc import Collection
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.layout import Config, Fields, Layout
from minillm_jax._base.errors import require
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.config import ModelConfig

ROPE_FACTOR = 8.0  # Written into Meta's code.
SIZES = {"d_model": "dim"} | {name: name for name in ("n_layers", "n_heads", "n_kv_heads")}


def _read_sizes(stated: ConfigReader, sizes: Fields) -> dict[str, Any]:
    multiple, factor = stated.number("multiple_of"), stated.number("ffn_dim_multiplier") or 1
    width = int(factor * (8 * sizes["d_model"] // 3))
    rounded = multiple and multiple * math.ceil(width / multiple)
    return {
        "vocab_size": None if stated.get("vocab_size") == -1 else stated.get("vocab_size"),
        "ffn_dim": stated.get("hidden_dim") or rounded,
        **{name: stated.get(name) for name in ("head_dim", "norm_eps", "rope_theta")},
        "context_len": stated.get("max_seq_len"),
    }


def _read_metas(stated: ConfigReader, sizes: Fields) -> Fields:
    if not stated.get("use_scaled_rope"):
        return _read_sizes(stated, sizes)
    require(
        stated.hints.rope_factor is not None,
        f"{stated.where} has use_scaled_rope, but not its factor. Give --rope-factor (rope_factor= "
        "in Python): 8 for Llama 3.1 and 3.3, and 32 for Llama 3.2 1B and 3B.",
    )
    scaling = {"kind": "llama3", "factor": stated.setting("rope_factor", None)}
    return _read_sizes(stated, sizes) | {"rope_scaling": scaling}


def _write_metas(config: ModelConfig) -> Config:
    """Any width up to `multiple_of` is rounded up to that."""
    usual = 8 * config.d_model // 3
    narrower = {"ffn_dim_multiplier": config.ffn_dim / usual} if config.ffn_dim < usual else {}
    scaled = {"use_scaled_rope": True} if config.rope_scaling else {}
    return {"vocab_size": config.vocab_size, "multiple_of": config.ffn_dim} | narrower | scaled


class Meta(Layout):
    def _unsaid(self, config: ModelConfig) -> dict[str, Any]:
        return {"rope_factor": ROPE_FACTOR} if config.rope_scaling else {}


META = Meta(
    name="meta",
    embed="tok_embeddings.weight",
    layers="layers",
    layer={
        "attention.wq.weight": "attention.q",
        "attention.wk.weight": "attention.k",
        "attention.wv.weight": "attention.v",
        "attention.wo.weight": "attention.out",
        "feed_forward.w1.weight": "ffn.gate",
        "feed_forward.w2.weight": "ffn.down",
        "feed_forward.w3.weight": "ffn.up",
        "attention_norm.weight": "attention_norm",
        "ffn_norm.weight": "ffn_norm",
    },
    norm="norm.weight",
    head="output.weight",
    interleaved=True,
    buffers=("*rope.freqs", "*.attention.mask", "freqs_c[io]s", "freqs_sin"),
    keys=SIZES | {"norm_eps": "norm_eps", "rope_theta": "rope_theta"},
    fixed={"tie_embeddings": False, "head_dim": 0},
    defaults={"rope_theta": 10_000.0, "norm_eps": 1e-5, "context_len": 2048},
    harmless=("max_batch_size",),
    read_config=_read_metas,
    write_config=_write_metas,
    files=("consolidated.00.pth", "params.json"),
)


class Llama2C(Layout):
    def _is_signed(self, config: Config, marks: Collection[str]) -> bool:
        return "model_args" in marks or {"dropout", "multiple_of"} <= config.keys()

    def _file_content(self, snapshot: Snapshot, tensors: Lazy) -> dict[str, Any]:
        return {
            "model": tensors,
            "model_args": self._config(snapshot.config, {}),
            "iter_num": (snapshot.step or 0) if snapshot.optimizer else 0,
            "best_val_loss": math.inf,
            "config": {},
        }


def _read_llama2cs(stated: ConfigReader, sizes: Fields) -> Fields:
    if stated.get("dropout"):
        stated.notices.append("llama2.c's dropout acts on the embeddings too, and ours does not.")
    return _read_sizes(stated, sizes)


def _write_llama2cs(config: ModelConfig) -> Config:
    """Its training script reads no `hidden_dim`, so a width below the usual one is padded."""
    usual = 8 * config.d_model // 3
    return {"multiple_of": config.ffn_dim if config.ffn_dim >= usual else 32}


LLAMA2C = Llama2C(
    name="llama2c",
    **{name: getattr(META, name) for name in ("embed", "layers", "layer", "norm", "head")},
    interleaved=True,
    buffers=META.buffers,
    keys=SIZES | {"vocab_size": "vocab_size", "context_len": "max_seq_len", "dropout": "dropout"},
    fixed={"tie_embeddings": True, "head_dim": 0, "rope_theta": 10_000.0, "norm_eps": 1e-5},
    read_config=_read_llama2cs,
    write_config=_write_llama2cs,
)
