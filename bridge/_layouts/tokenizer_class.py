"""Whether transformers will read an exported tokenizer as we do.

We run tokenizer.json as it is. Under a class's name, transformers 5 takes only its vocabulary and
merges, and transformers 4 rebuilds what is put around a text. Both are repeated here and compared.
"""

from typing import Any

import tokenizers

from bridge._probe_texts import PROBES
from minillm_jax._data.tokenizer import TOKENIZER_CONFIG, Companions, Tokenizer, companion_json
from minillm_jax._data.tokenizer_classes import rebuilt_steps
from minillm_jax._errors import log
from minillm_jax._files import to_json

AS_IT_IS = "PreTrainedTokenizerFast"
FORCED_IN_5 = {"qwen2": "Qwen2Tokenizer"}
FORCED_IN_5 |= dict.fromkeys(("mistral", "ministral", "phi3", "granite", "olmo2"), AS_IT_IS)
"""For these model types, whatever class the tokenizer's config names."""
ADDS_BOS_IN_4 = {"LlamaTokenizer": True, "GemmaTokenizer": True, "GPTNeoXTokenizer": False}


def as_we_tokenize(tokenizer: Tokenizer, model_type: str) -> Companions:
    """The files to change. What no change can mend gets a notice."""
    stated = companion_json(tokenizer.files, TOKENIZER_CONFIG)
    config = _for_both_versions(stated, tokenizer)
    named = str(config["tokenizer_class"])
    named = named if named == AS_IT_IS else named.removesuffix("Fast")
    in_5 = FORCED_IN_5.get(model_type, named)
    faults = {4: _fault_in_4(tokenizer, named, config), 5: _fault_in_5(tokenizer, in_5, config)}
    for version, fault in faults.items():
        if fault:
            log.warning(
                "In transformers %d, AutoTokenizer %s. For our ids, load this tokenizer with "
                "PreTrainedTokenizerFast(tokenizer_file=...).",
                *(version, fault),
            )
    return {} if config == stated else {TOKENIZER_CONFIG: to_json(config)}


def _for_both_versions(stated: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    config = dict(stated)
    # With none the model's type would choose one, and transformers 4 lacks the second.
    if config.get("tokenizer_class") in (None, "TokenizersBackend"):
        config = {"model_input_names": ["input_ids", "attention_mask"]} | config
        config = tokenizer.named_tokens | config | {"tokenizer_class": AS_IT_IS}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if getattr(tokenizer.backend.pre_tokenizer, "add_prefix_space", False):
        config["add_prefix_space"] = True  # Both would switch it off.
    return config


def _fault_in_4(tokenizer: Tokenizer, name: str, config: dict[str, Any]) -> str | None:
    backend = tokenizer.backend
    if name in ADDS_BOS_IN_4:
        marks = config.get("add_bos_token", ADDS_BOS_IN_4[name]), config.get("add_eos_token")
        added = backend.encode("").special_tokens_mask
        ours = bool(tokenizer.bos_ids), len(added) > len(tokenizer.bos_ids)
        if tuple(map(bool, marks)) != ours:
            return f"puts other special tokens around a text than we do, as {name} decides"
    if (
        config.get("add_prefix_space")
        and getattr(backend.pre_tokenizer, "add_prefix_space", 1) == 0
    ):
        return "puts a space before each text, as add_prefix_space asks, and we do not"
    return None


def _fault_in_5(tokenizer: Tokenizer, name: str, config: dict[str, Any]) -> str | None:
    is_byte_level = "ByteLevel" in str(tokenizer.backend.pre_tokenizer)
    if name == AS_IT_IS or (name == "LlamaTokenizer" and is_byte_level):
        return None
    steps = rebuilt_steps(name, config)
    if steps is None or not isinstance(tokenizer.backend.model, tokenizers.models.BPE):
        return f"builds a {name}, which may give other token ids than we do"
    theirs = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    theirs.normalizer, theirs.pre_tokenizer = steps
    theirs.model.ignore_merges = False
    special = next((token.content for token in tokenizer.added.values()), "")
    for text in (*PROBES, f"a{special}b {special} c"):
        if theirs.encode(text).ids != tokenizer.backend.encode(text).ids:
            return f"builds a {name}, which gives other token ids than we do for {text!r:.60}"
    return None
