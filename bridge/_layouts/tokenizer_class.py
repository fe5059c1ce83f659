"""Makes transformers read an exported tokenizer as we do.

We run tokenizer.json as it is. Under a class's name, transformers 5 takes only its vocabulary and
merges, and transformers 4 rebuilds what is put around a text. Both are repeated here and compared.
"""

from collections.abc import Sequence
from typing import Any

import tokenizers

from bridge._layouts.probe_texts import ORDINARY, PROBES
from minillm_jax._base.errors import log, require
from minillm_jax._data.text.tokenizer import TOKENIZER_CONFIG, Sidecars, Tokenizer, sidecar_json
from minillm_jax._data.text.tokenizer_classes import rebuilt_steps
from minillm_jax._io.paths import to_json

AS_IT_IS = "PreTrainedTokenizerFast"
FORCED_IN_5 = {"qwen2": "Qwen2Tokenizer"}
FORCED_IN_5 |= dict.fromkeys(("mistral", "ministral", "phi3", "granite", "olmo2"), AS_IT_IS)
"""For these model types, whatever class the tokenizer's config names."""
OF_A_CLASS = ("add_bos_token", "add_eos_token", "auto_map")
ADDS_BOS_IN_4 = {"LlamaTokenizer": True, "GemmaTokenizer": True, "GPTNeoXTokenizer": False}


def as_we_tokenize(tokenizer: Tokenizer, model_type: str | None) -> Sidecars:
    """The files to change. A class that parts from us only on rare text stays, with a notice."""
    stated = sidecar_json(tokenizer.files, TOKENIZER_CONFIG)
    config = _for_both_versions(stated, tokenizer)
    if _fault_in_4(tokenizer, config) or _fault_in_5(tokenizer, config, model_type, ORDINARY):
        config = _without_a_class(config, tokenizer)
    fault = _fault_in_5(tokenizer, config, model_type, ORDINARY)
    require(
        not fault,
        f"For a {model_type} model, transformers 5 {fault}. To export the weights alone, give "
        "--tokenizer none, and load the tokenizer with PreTrainedTokenizerFast.",
    )
    special = next((token.content for token in tokenizer.added.values()), "")
    if fault := _fault_in_5(tokenizer, config, model_type, [*PROBES, f"a{special}b {special} c"]):
        log.warning(
            "In transformers 5, AutoTokenizer %s. For our ids on such text too, load this "
            "tokenizer with PreTrainedTokenizerFast(tokenizer_file=...).",
            fault,
        )
    return {} if config == stated else {TOKENIZER_CONFIG: to_json(config)}


def _for_both_versions(stated: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    config = dict(stated)
    # With none the model's type would choose one, and transformers 4 lacks the second.
    if config.get("tokenizer_class") in (None, "TokenizersBackend"):
        config = _without_a_class(config, tokenizer)
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    # Both would set it from the config.
    spaced = getattr(tokenizer.backend.pre_tokenizer, "add_prefix_space", None)
    if spaced is not None and spaced != bool(config.get("add_prefix_space")):
        config["add_prefix_space"] = spaced
    return config


def _without_a_class(config: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    usual = tokenizer.named_tokens | {"model_input_names": ["input_ids", "attention_mask"]}
    own = {key: x for key, x in config.items() if key not in OF_A_CLASS}
    return usual | own | {"tokenizer_class": AS_IT_IS}


def _class_of(config: dict[str, Any]) -> str:
    name = str(config["tokenizer_class"])
    return name if name == AS_IT_IS else name.removesuffix("Fast")


def _fault_in_4(tokenizer: Tokenizer, config: dict[str, Any]) -> bool:
    """Whether it puts other special tokens around a text."""
    if (name := _class_of(config)) not in ADDS_BOS_IN_4:
        return False
    marks = config.get("add_bos_token", ADDS_BOS_IN_4[name]), config.get("add_eos_token")
    added = tokenizer.backend.encode("").special_tokens_mask
    return tuple(map(bool, marks)) != (bool(tokenizer.bos_ids), len(added) > len(tokenizer.bos_ids))


def _fault_in_5(
    tokenizer: Tokenizer, config: dict[str, Any], model_type: str | None, texts: Sequence[str]
) -> str | None:
    name = FORCED_IN_5.get(model_type or "", _class_of(config))
    is_byte_level = "ByteLevel" in str(tokenizer.backend.pre_tokenizer)
    if name == AS_IT_IS or (name == "LlamaTokenizer" and is_byte_level):
        return None
    steps = rebuilt_steps(name, config)
    if steps is None or not isinstance(tokenizer.backend.model, tokenizers.models.BPE):
        return f"builds a {name}, which may give other token ids than we do"
    theirs = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    theirs.normalizer, theirs.pre_tokenizer = steps
    theirs.model.ignore_merges = False
    for text in texts:
        if theirs.encode(text).ids != tokenizer.backend.encode(text).ids:
            return f"builds a {name}, which gives other token ids than we do for {text!r:.60}"
    return None
