"""What the families share: the plain Llama's names and keys, and how a config goes out again."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.for_transformers import HARMLESS, NEUTRAL, ForTransformers
from bridge._layouts.layout import Config, Fields
from bridge._layouts.reading import is_harmless
from minillm_jax._base.errors import import_extra
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import SOURCE_CONFIG, Sidecars, sidecar_json
from minillm_jax._io.paths import to_json
from minillm_jax._model.config import ModelConfig

SIZES = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "context_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
DROPOUTS = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")
LEFT_OVER = ("is_llama_config", "max_sequence_length", "max_window_layers")  # No class reads them.
SWITCHED_OFF = (
    *("attention_bias", "mlp_bias", "lm_head_bias", "bias", "rope_interleaved", "use_mrope"),
    *("use_sliding_window", "use_bidirectional_attention", "num_local_experts", "num_experts"),
)
STALE = ("auto_map", "transformers_version", "_name_or_path")


class Part(NamedTuple):
    """Some keys, in both directions."""

    read: Callable[[ConfigReader, Fields], Fields]
    write: Callable[[ModelConfig], Config]


@dataclass(frozen=True, kw_only=True, eq=False)
class Family(ForTransformers):
    """`keys`, `fixed`, `defaults`, `harmless` and `neutral` are added to the plain Llama's."""

    model_type: str
    class_name: str
    parts: tuple[Part, ...]
    usual: Config = field(default_factory=dict)
    """The values that transformers gives the keys which a config lacks."""
    per_expert: Mapping[str, str | tuple[str, ...]] | None = None
    """`layer` with tensors for each expert, as in transformers 4 and in the files of version 5."""
    stacked: "Family | None" = None
    """In the table that is made from `per_expert`, the family that it was made from."""

    name: str = "llama"
    embed: str = "model.embed_tokens.weight"
    layers: str = "model.layers"
    norm: str = "model.norm.weight"
    head: str = "lm_head.weight"
    interleaved: bool = False
    files: tuple[str, str] = ("model.safetensors", "config.json")

    _is_sharded = _is_for_trainer = True

    def __post_init__(self) -> None:
        plain = {"qkv_bias": False, "qk_norm": False, "norm_place": "before"}
        whole = {
            "keys": {**SIZES, **self.keys},
            "fixed": {**plain, **self.fixed},
            "defaults": {"rope_theta": 10_000.0, "norm_eps": 1e-6, **self.defaults},
            "harmless": (*HARMLESS, *LEFT_OVER, *DROPOUTS, *self.harmless),
            "neutral": {**NEUTRAL, **dict.fromkeys(SWITCHED_OFF, False), "is_causal": True}
            | dict(self.neutral),
            "read_config": self._read,
            "write_config": self._write,
            "module": _built,
        }
        for name, value in whole.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    @functools.cached_property
    def unstacked(self) -> "Family":
        if self.per_expert is None:
            return self
        return dataclasses.replace(self, layer=self.per_expert, per_expert=None, stacked=self)

    def _in_memory(self) -> Sequence["Family"]:
        return self.stacked or self, self.unstacked

    def _in_a_folder(self) -> "Family":
        return self.unstacked

    def _read(self, stated: ConfigReader, sizes: Fields) -> Fields:
        stated.get("model_type")  # It has chosen this table.
        for key in filter(stated.get, DROPOUTS):
            stated.notices.append(f"{stated.where} has {key}, which training here leaves out.")
        if stated.get("auto_map"):
            stated.notices.append(
                f"{stated.where} names code of its own in auto_map. That is never run, and the "
                f"model is taken to be transformers' {self.class_name}ForCausalLM."
            )
        return {k: v for part in self.parts for k, v in part.read(stated, sizes).items()}

    def _write(self, config: ModelConfig) -> Config:
        names = {"model_type": self.model_type, "architectures": [f"{self.class_name}ForCausalLM"]}
        return names | {k: v for part in self.parts for k, v in part.write(config).items()}

    def _usual(self) -> Config:
        return {"hidden_act": "silu", **self.usual}

    def _kept(self, config: Config) -> Sidecars:
        return {SOURCE_CONFIG: to_json(config)} if config.get("model_type") else {}

    def _config(self, config: ModelConfig, sidecars: Sidecars) -> dict[str, Any]:
        """The config to write. It keeps those of the source's keys that cannot contradict ours."""
        kept = {
            key: value
            for key, value in sidecar_json(sidecars, SOURCE_CONFIG).items()
            if key not in STALE
            and is_harmless(self, key, value)
            and (value is not None or key.endswith("_token_id"))
        }
        # Some classes would take an id of their own for padding, which may lie past the vocabulary.
        return {"pad_token_id": None} | kept | super()._config(config, sidecars)

    def _config_object(self, snapshot: Snapshot, stated: Config) -> Any:
        """transformers reads the file's own config if it can, so a fault in our reading shows."""
        config, is_whole = snapshot.config, "hidden_size" in stated
        fields = dict(stated) if is_whole else self._config(config, snapshot.sidecars)
        fields |= {"model_type": self.model_type, "tie_word_embeddings": config.tie_embeddings}
        if config.attention_cap:  # Its default kernel leaves the cap out.
            fields["attn_implementation"] = "eager"
        return _transformers().AutoConfig.for_model(**copy.deepcopy(fields))

    def _folder_content(
        self, snapshot: Snapshot, tensors: Lazy
    ) -> tuple[Lazy, dict[str, Any], Sidecars]:
        tensors, config, files = super()._folder_content(snapshot, tensors)
        return tensors, config, {name: x for name, x in files.items() if name != SOURCE_CONFIG}


def _built(config: Any) -> Any:
    from transformers.initialization import no_init_weights

    with no_init_weights():  # Drawing weights that are about to be replaced is slow.
        module = _transformers().AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, dtype="float32"
        )
    module.tie_weights()
    return module


def _transformers() -> Any:
    return import_extra("transformers", "torch", "Checking a Hugging Face model")
