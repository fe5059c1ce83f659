"""Pico Decoder."""

import importlib.resources
from pathlib import Path
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.for_transformers import HARMLESS, NEUTRAL, ForTransformers
from bridge._layouts.layout import Config, Fields
from bridge._layouts.pico_analysis import write_for_analysis
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._model.config import ModelConfig
from minillm_jax._train.settings.recipe import PICO_RECIPE

CODE = ("pico.py", "pico_hf.py")
MODEL_TYPES = ("pico_decoder", "pico")


class Pico(ForTransformers):
    _own_recipe = PICO_RECIPE

    def _folder_content(
        self, snapshot: Snapshot, tensors: Lazy
    ) -> tuple[Lazy, dict[str, Any], Sidecars]:
        """transformers needs the model's code."""
        tensors, config, files = super()._folder_content(snapshot, tensors)
        twins = importlib.resources.files("bridge") / "twins"
        code = {name: (twins / name).read_bytes() for name in CODE}
        return {f"pico_decoder.{name}": x for name, x in tensors.items()}, config, files | code

    def _add_records(self, folder: Path, snapshot: Snapshot) -> None:
        if snapshot.run:
            write_for_analysis(folder, snapshot.run, self._config(snapshot.config, {}))


def _read_config(stated: ConfigReader, _: Fields) -> Fields:
    if stated.get("model_type") not in (None, *MODEL_TYPES):
        raise stated.refusal("model_type", "but Pico's tensors; see --ignore-keys")
    return {}


def _write_config(_: ModelConfig) -> Config:
    return {
        "model_type": MODEL_TYPES[0],
        "architectures": ["PicoDecoderHF"],
        "auto_map": {
            "AutoConfig": "pico_hf.PicoDecoderHFConfig",
            "AutoModel": "pico_hf.PicoDecoderHF",
            "AutoModelForCausalLM": "pico_hf.PicoDecoderHF",
        },
        "batch_size": 1024,  # Unused, but the original reads it.
    }


def _twin(config: Any) -> Any:
    from bridge.twins import PicoDecoder

    return PicoDecoder(config)


PICO = Pico(
    name="pico",
    embed="embedding_proj.weight",
    layers="layers",
    layer={
        "attention.q_proj.weight": "attention.q",
        "attention.k_proj.weight": "attention.k",
        "attention.v_proj.weight": "attention.v",
        "attention.o_proj.weight": "attention.out",
        "swiglu.w_0.weight": "ffn.gate",
        "swiglu.w_1.weight": "ffn.up",
        "swiglu.w_2.weight": "ffn.down",
        "attention_norm.weight": "attention_norm",
        "swiglu_norm.weight": "ffn_norm",
    },
    norm="output_norm.weight",
    head="de_embedding_proj.weight",
    interleaved=True,
    keys={
        "vocab_size": "vocab_size",
        "d_model": "d_model",
        "n_layers": "n_layers",
        "n_heads": "attention_n_heads",
        "n_kv_heads": "attention_n_kv_heads",
        "ffn_dim": "activation_hidden_dim",
        "context_len": "max_seq_len",
        "rope_theta": "position_emb_theta",
        "norm_eps": "norm_eps",
    },
    fixed={"tie_embeddings": False, "head_dim": 0, "init": "pico"},
    defaults={"rope_theta": 10_000.0, "norm_eps": 1e-6},
    # transformers 4 says of every model that it ties its head. Pico's class never does.
    harmless=(*HARMLESS, "batch_size", "tie_word_embeddings"),
    neutral=NEUTRAL,
    read_config=_read_config,
    write_config=_write_config,
    files=("model.safetensors", "config.json"),
    module=_twin,
)
