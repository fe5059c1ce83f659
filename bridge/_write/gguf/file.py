"""A model's keys and tensors as a GGUF file, a tensor at a time."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from jax.typing import DTypeLike

from bridge._layouts.table import ROTATED, paired
from bridge._read.load import checked_weights
from bridge._write.gguf.architectures import BY_KEYS, Architecture, architecture_of
from bridge._write.gguf.vocabulary import vocabulary_keys
from minillm_jax._base.errors import log, require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.rope import Rope, frequencies
from minillm_jax._model.rope_scaling import amplitude

Kind = gguf.GGMLQuantizationType
KINDS = {"float32": Kind.F32, "float16": Kind.F16, "bfloat16": Kind.BF16}
Q8_BLOCK = gguf.GGML_QUANT_SIZES[Kind.Q8_0][0]
NAMES = {
    "embed": "token_embd",
    "norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "attention.q": "attn_q",
    "attention.k": "attn_k",
    "attention.v": "attn_v",
    "attention.out": "attn_output",
    "attention.q_norm": "attn_q_norm",
    "attention.k_norm": "attn_k_norm",
    "attention_post_norm": "post_attention_norm",
    "ffn_norm": "ffn_norm",
    "ffn.router": "ffn_gate_inp",
    "ffn.gate": "ffn_gate",
    "ffn.up": "ffn_up",
    "ffn.down": "ffn_down",
    "ffn_post_norm": "post_ffw_norm",
}


def is_quantised(dtype: DTypeLike | None) -> bool:
    return isinstance(dtype, str) and dtype.lower() == "q8_0"


def gguf_writer(
    snapshot: Snapshot, dtype: DTypeLike | None
) -> tuple[Snapshot, Callable[[Snapshot, Path], None]]:
    """The model as it will be stored, and what writes it. All that is refused is refused here."""
    require(not snapshot.optimizer, "A GGUF file holds no optimizer; leave out --with-optimizer.")
    snapshot, architecture = architecture_of(snapshot)
    config, quantise = snapshot.config, is_quantised(dtype)
    keys = vocabulary_keys(Tokenizer(snapshot.sidecars), config.vocab_size)
    keys |= {
        f"{architecture.name}.{key}": value
        for key, value in (_sizes(config) | _rope(config) | {**architecture.keys(config)}).items()
    }
    matrices = {
        name: x
        for name, x in snapshot.weights.items()
        if x.shape[1:] and not name.endswith("router")
    }
    if uneven := {x.shape[-1] for x in matrices.values() if quantise and x.shape[-1] % Q8_BLOCK}:
        log.warning(
            "Q8_0 takes %d columns at a time, so the matrices with %s stay as they are.",
            Q8_BLOCK,
            " or ".join(map(str, sorted(uneven))),
        )
    # llama.cpp adds and multiplies only by float32 vectors. Rounding would sway a router.
    weights = {name: x.astype(np.float32) for name, x in snapshot.weights.items()}
    weights |= matrices if quantise or dtype is None else checked_weights(matrices, dtype)
    write = functools.partial(_write, architecture, keys, quantise)
    return snapshot.replace(weights=weights), write


def _sizes(config: ModelConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "context_length": config.context_len,
        "embedding_length": config.d_model,
        "block_count": config.n_layers,
        "feed_forward_length": config.ffn_dim,
        "expert_count": config.n_experts or None,
        "expert_used_count": config.experts_per_token if config.n_experts else None,
        "attention.head_count": config.n_heads,
        "attention.head_count_kv": config.n_kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
    }


def _rope(config: ModelConfig) -> dict[str, Any]:
    keys: dict[str, Any] = {"dimension_count": config.head_dim, "freq_base": config.rope_theta}
    if (scaling := config.rope_scaling) and scaling.kind != "llama3":
        keys["scaling.type"] = scaling.kind
    if scaling and scaling.kind in BY_KEYS:
        keys["scaling.factor"] = scaling.factor
    if scaling and scaling.kind in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = scaling.original_context_len
    if scaling and scaling.kind == "longrope":
        keys["scaling.attn_factor"] = amplitude(scaling)
        log.warning(
            "llama.cpp chooses longrope's factors by its context size, and we by the text's "
            "length. For our results on texts of up to %d tokens, run it with -c %d.",
            *[scaling.original_context_len] * 2,
        )
    return {f"rope.{key}": value for key, value in keys.items()}


def _tensors(snapshot: Snapshot, architecture: Architecture) -> Lazy:
    config, tensors = snapshot.config, {}
    for name, weight in snapshot.weights.items():
        found = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(_bias)?", name)
        assert found is not None
        layer, part, is_bias = found.groups()
        if architecture.interleaved and ROTATED.fullmatch(name):
            weight = paired(weight, config, to_halves=False)
        if config.norm_offset and name.endswith("norm"):
            weight = weight.map(lambda values: values + 1)
        start, end = f"blk.{layer}." if layer else "", "_exps" if weight.shape[2:] else ""
        tensors[f"{start}{NAMES[part]}{end}.{'bias' if is_bias else 'weight'}"] = weight
    for name, values in _rope_divisors(config).items():
        tensors[f"{name}.weight"] = LazyArray.of(np.array(values, np.float32))
    return tensors


def _rope_divisors(config: ModelConfig) -> dict[str, Any]:
    scaling = config.rope_scaling
    if scaling is None or scaling.kind in BY_KEYS:
        return {}
    if scaling.kind == "longrope":
        long, short = scaling.long_factors, scaling.short_factors
        return {"rope_factors_long": long, "rope_factors_short": short}
    plain, scaled = Rope(config.head_dim, config.rope_theta), Rope.of(config)
    return {"rope_freqs": frequencies(plain, np.float64) / frequencies(scaled, np.float64)}


def _write(
    architecture: Architecture, keys: dict[str, Any], quantise: bool, snapshot: Snapshot, path: Path
) -> None:
    tensors = _tensors(snapshot, architecture)
    kinds = {
        name: Kind.Q8_0
        if quantise and tensor.shape[1:] and tensor.shape[-1] % Q8_BLOCK == 0 and "_inp" not in name
        else KINDS[tensor.dtype.name]
        for name, tensor in tensors.items()
    }
    most = kinds["token_embd.weight"].name
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if most == 'F32' else 'MOSTLY'}_{most}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, _type_of(key, value))
    for name, tensor in tensors.items():
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kinds[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            writer.write_tensor_data(_encoded(name, tensor.read(), kinds[name]))
    finally:
        writer.close()


def _type_of(key: str, value: Any) -> gguf.GGUFValueType:
    """llama.cpp refuses a key of another type than its own, and a config may spell 1.0 as 1."""
    if type(value) not in (int, float):
        return gguf.GGUFValueType.get_type(value)
    is_count = re.search(r"(size|length|count(_kv)?|window|_id)$", key)
    return gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.FLOAT32


def _encoded(name: str, values: np.ndarray, kind: Kind) -> np.ndarray:
    if kind != Kind.Q8_0:
        return np.ascontiguousarray(values).view(np.uint8)
    largest = 127 * float(np.finfo(np.float16).max)  # A block's scale is a float16.
    parts = []
    for rows in np.array_split(values.reshape(-1, values.shape[-1]), 1 + values.size // 2**22):
        wide = rows.astype(np.float32)
        require(np.abs(wide).max() <= largest, f"Q8_0 cannot hold the values of {name}.")
        parts.append(gguf.quantize(wide, kind))
    return np.concatenate(parts)
