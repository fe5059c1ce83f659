"""What transformers 5 makes of a tokenizer whose config names one of its classes."""

from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

QWENS_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def rebuilt_steps(name: str, config: dict[str, Any]) -> tuple[Any, Any] | None:
    """The normalizer and the pre-tokenizer that the class uses, whatever tokenizer.json says."""
    spaced = config.get("add_prefix_space")
    scheme = "never" if spaced is False else "always" if config.get("legacy") else "first"
    qwens = [
        pre_tokenizers.Split(tokenizers.Regex(QWENS_SPLIT), "isolated"),
        pre_tokenizers.ByteLevel(bool(spaced), use_regex=False),
    ]
    return {
        "GPT2Tokenizer": (None, pre_tokenizers.ByteLevel(bool(spaced))),
        "GPTNeoXTokenizer": (normalizers.NFC(), pre_tokenizers.ByteLevel(bool(spaced))),
        "Qwen2Tokenizer": (normalizers.NFC(), pre_tokenizers.Sequence(qwens)),
        "LlamaTokenizer": (None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)),
        "GemmaTokenizer": (normalizers.Replace(" ", "▁"), None),
    }.get(name)
