"""The llama layout itself, which chooses a family for each checkpoint and each model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.hugging_face.families import FAMILIES, GEMMA3, LLAMA, MINISTRAL, MISTRAL
from bridge._layouts.hugging_face.family import Family, Part
from bridge._layouts.hugging_face.migrations import with_restored_windows
from bridge._layouts.layout import Config, Fields, Layout
from minillm_jax._base.errors import InputError, require
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import SOURCE_CONFIG, Sidecars, sidecar_json

WITH_VISION, CLASS_WITH_VISION = "gemma3", "Gemma3ForConditionalGeneration"
OF_VISION = ("text_config", "vision_config", "mm_tokens_per_image")
TEXT_DEFAULTS = {"num_attention_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6}
IN_MEMORY_WITH_VISION = dataclasses.replace(
    GEMMA3,
    embed="model.language_model.embed_tokens.weight",
    layers="model.language_model.layers",
    norm="model.language_model.norm.weight",
)


class Built(dict[str, Any]):
    """The config of a live module, whose class is settled."""


def refuse_other_models(config: Config, where: object, others: Sequence[str] = ()) -> None:
    """What can be told before any tensor is read."""
    for key in ("quantization_config", "quantization"):
        require(
            not config.get(key),
            f"{where} has {key} {config.get(key)!r:.60}, and quantised weights cannot be kept "
            "exactly; take the model in float32, bfloat16 or float16.",
        )
    kind = config.get("model_type")
    require(
        kind in (None, *FAMILIES, WITH_VISION, *others),
        f"{where} has model_type {kind!r:.60}, which the decoder does not compute. It reads "
        f"{', '.join(FAMILIES)}. If this is one of them by another name, put that in its config; "
        "if only its tensors' names differ, see bridge.Layout.",
    )


class HuggingFace(Family):
    def _variants(self, sidecars: Sidecars) -> Sequence[Layout]:
        source = _family_of(sidecar_json(sidecars, SOURCE_CONFIG))
        return sorted(FAMILIES.values(), key=lambda family: family is not source)

    def _spellings(self) -> Sequence[Layout]:
        unstacked = (family.unstacked for family in FAMILIES.values() if family.per_expert)
        return *FAMILIES.values(), *unstacked, IN_MEMORY_WITH_VISION

    def _own_config(self, configs: Sequence[Config]) -> Config:
        whole = next((one for one in configs if one.get("model_type") == WITH_VISION), None)
        if whole is None:
            return super()._own_config(configs)
        shared = {k: x for k, x in whole.items() if k not in OF_VISION and "_token_index" not in k}
        text = {key: x for key, x in (whole.get("text_config") or {}).items() if x is not None}
        # With vision, the class applies no final cap.
        kind = {"model_type": GEMMA3.model_type, "final_logit_softcapping": None}
        return TEXT_DEFAULTS | text | {k: x for k, x in shared.items() if x is not None} | kind

    def _variant_for(self, config: Config, likeliest: Sequence[Layout]) -> Layout:
        named = _family_of(config)
        if named is GEMMA3 and IN_MEMORY_WITH_VISION in likeliest:
            return IN_MEMORY_WITH_VISION
        if named and named.unstacked in likeliest:
            named = named.unstacked
        if named and config.get("num_attention_heads") is not None:
            return named
        family = named or likeliest[0]
        assert isinstance(family, Family)
        parts = family.parts if named else (Part(_read_nameless, lambda _: {}), *family.parts)
        unsure = dataclasses.replace(family, parts=parts)
        if not named:  # Qwen's biases and norms show in the tensors.
            fixed = {k: x for k, x in family.fixed.items() if k not in ("qkv_bias", "qk_norm")}
            object.__setattr__(unsure, "fixed", fixed if family is LLAMA else family.fixed)
        if config.get("num_attention_heads") is None:  # A trainer's config says nothing.
            object.__setattr__(unsure, "defaults", {})
        return unsure

    def _prepared(self, snapshot: Snapshot) -> Snapshot:
        return with_restored_windows(snapshot, _family_of)


class Transformers4(HuggingFace):
    """Its modules have tensors for each expert, and so must a state dict and an optimizer."""

    def _variants(self, sidecars: Sidecars) -> Sequence[Layout]:
        return [family._in_a_folder() for family in super()._variants(sidecars)]


def _family_of(config: Config) -> Family | None:
    kind, classes = config.get("model_type"), config.get("architectures")
    if kind is None:
        return next(
            (x for x in FAMILIES.values() if classes == [f"{x.class_name}ForCausalLM"]), None
        )
    family = FAMILIES.get(str(kind))
    # As transformers' AutoConfig decides.
    by_layer = family is MISTRAL and "layer_types" in config and not isinstance(config, Built)
    return MINISTRAL if by_layer else family


def _read_nameless(stated: ConfigReader, sizes: Fields) -> Fields:
    refuse_other_models(stated, stated.where)
    if stated.get("architectures"):
        raise stated.refusal("architectures", f"and no model_type; {', '.join(FAMILIES)} are read")
    if sizes["norm_place"] != "before" or sizes["n_experts"]:
        what = "experts" if sizes["n_experts"] else "Gemma's or OLMo's norms"
        raise InputError(
            f"{stated.where} has {what}, and no model_type to say which family it is; put its "
            "config.json beside it."
        )
    stated.notices.append(
        f"{stated.where} has no model_type, so it is taken to have no window, no scales and RoPE "
        "on all of every head. Its tensors cannot tell; put its config.json beside it to be sure."
    )
    return {}


HUGGING_FACE = HuggingFace(
    model_type="llama", class_name="Llama", layer=LLAMA.layer, parts=LLAMA.parts
)
TRANSFORMERS4 = Transformers4(
    name="transformers4",
    model_type="llama",
    class_name="Llama",
    layer=LLAMA.layer,
    parts=LLAMA.parts,
)
