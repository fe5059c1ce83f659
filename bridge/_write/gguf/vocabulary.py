"""A tokenizer as GGUF's keys. llama.cpp splits in a few fixed ways, so others are refused."""

import json
import re
from typing import Any

from gguf import TokenType

from minillm_jax._base.errors import log, require
from minillm_jax._data.chat.answers import end_of_turn_ids
from minillm_jax._data.text.detokenize import BYTE_TOKEN
from minillm_jax._data.text.same_ids import Step, steps_of
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._data.text.tokenizer_classes import QWENS_SPLIT

DIGITS = r"\p{N}"
GPT2S_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3S_SPLIT = QWENS_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
SPLITS = {
    ((GPT2S_SPLIT,), False): "gpt-2",
    ((DIGITS, GPT2S_SPLIT), False): "smollm",
    ((LLAMA3S_SPLIT,), True): "llama-bpe",
    ((LLAMA3S_SPLIT,), False): "dbrx",
    ((QWENS_SPLIT,), False): "qwen2",
}
"""llama.cpp's names, by the patterns and by whether a word in the vocabulary skips the merges."""
SPACE = "\u2581"
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
MARK_START = {"type": "Prepend", "prepend": SPACE}
METASPACE = {"type": "Metaspace", "replacement": SPACE, "split": False}
"""As transformers 5 writes the two above."""


def vocabulary_keys(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    spec = json.loads(tokenizer.backend.to_str())
    model = spec["model"]
    _require_same(model["type"] == "BPE", f"is a {model['type']} model, and not a BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        _require_same(not model[option], f"has a {option}")
    for token in tokenizer.added.values():
        for option in ("lstrip", "rstrip", "single_word"):
            _require_same(not getattr(token, option), f"has {option} on {token.content!r}")
    tokenizer.require_embedded(model["vocab"].values(), rows, "The tokenizer")
    tokens, types = zip(*(_entry(tokenizer, model, id_) for id_ in range(rows)), strict=True)
    keys = {"tokens": list(tokens), "token_type": list(map(int, types))}
    steps = [list(steps_of(spec[part])) for part in ("normalizer", "pre_tokenizer")]
    if model["byte_fallback"]:
        keys |= _sentencepiece(tokenizer, model, list(tokens), *steps)
    else:
        keys |= _byte_level(model, *steps)
    keys |= _special_ids(tokenizer, rows)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer)


def _require_same(condition: object, reason: str) -> None:
    require(
        condition,
        f"llama.cpp would split a text into other tokens than this tokenizer, which {reason}. "
        "Convert to llama instead, or train with a tokenizer that it has.",
    )


def _entry(tokenizer: Tokenizer, model: Step, id_: int) -> tuple[str, TokenType]:
    text = tokenizer.backend.id_to_token(id_)
    if text is None:
        return f"[PAD{id_}]", TokenType.UNUSED
    if text == model["unk_token"] and model["byte_fallback"]:
        return text, TokenType.UNKNOWN
    if id_ in tokenizer.added:
        return text, TokenType.CONTROL if tokenizer.added[id_].special else TokenType.USER_DEFINED
    is_byte = model["byte_fallback"] and BYTE_TOKEN.fullmatch(text)
    return text, TokenType.BYTE if is_byte else TokenType.NORMAL


def _byte_level(model: Step, normalizers: list[Step], splits: list[Step]) -> dict[str, Any]:
    changes = [step["type"] for step in normalizers]
    _require_same(set(changes) <= {"NFC"}, f"first changes it by {' and '.join(changes)}")
    _require_same(splits and splits[-1]["type"] == "ByteLevel", "does not end by splitting bytes")
    _require_same(not splits[-1]["add_prefix_space"], "puts a space before it")
    patterns = tuple(pattern for pattern in map(_pattern, splits) if pattern)
    name = SPLITS.get((patterns, model["ignore_merges"]))
    _require_same(name, f"has a split that it lacks ({' then '.join(patterns) or 'none':.200})")
    if changes:
        log.warning("llama.cpp does not compose accents (NFC) as this tokenizer does; do it first.")
    # It needs a merge. No text can reach this one, as bytes are spelt in other letters.
    merges = [" ".join(pair) for pair in model["merges"]] or [f"{SPACE} {SPACE}"]
    return {"model": "gpt2", "pre": name, "merges": merges}


def _pattern(step: Step) -> str | None:
    if step["type"] == "ByteLevel":
        return GPT2S_SPLIT if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return DIGITS
    pattern, how = step.get("pattern", {}).get("Regex"), (step.get("behavior"), step.get("invert"))
    # What a pattern leaves between its matches is removed, but those that we know leave nothing.
    is_kept = how == ("Isolated", False) or (how == ("Removed", True) and pattern != DIGITS)
    return pattern if pattern and is_kept else json.dumps(step)


def _sentencepiece(
    tokenizer: Tokenizer,
    model: Step,
    tokens: list[str],
    normalizers: list[Step],
    splits: list[Step],
) -> dict[str, Any]:
    """llama.cpp has no merges here. It joins two pieces that spell a token, best score first."""
    added = tokenizer.added.values()
    is_normalized = normalizers and any(token.normalized for token in added)
    _require_same(not is_normalized, "looks for added tokens after spaces")
    if not normalizers and len(splits) == 1 and splits[0].items() >= METASPACE.items():
        normalizers = ([MARK_START] if splits[0]["prepend_scheme"] != "never" else []) + [
            MARK_SPACES
        ]
        splits = []
        if normalizers[1:]:
            log.warning(
                "llama.cpp puts a space at the start of every text and after each special token. "
                "This tokenizer leaves some of those out, so its ids can differ there."
            )
    has_prefix = normalizers == [MARK_START, MARK_SPACES]
    _require_same(
        (has_prefix or normalizers == [MARK_SPACES])
        and all(step.get("pattern") == {"String": " "} for step in splits),  # No space is left.
        "marks spaces otherwise, or splits between them",
    )
    _require_same(not model["ignore_merges"], "skips the merges for a word that it knows")
    _require_same(sum(map(bool, map(BYTE_TOKEN.fullmatch, tokens))) == 256, "lacks some bytes")
    places: dict[str, list[int]] = {}
    for rank, pair in enumerate(model["merges"]):
        places.setdefault("".join(pair), []).append(rank)
    pieces = {*places, *(token for token in tokens if len(token) == 1)}
    merges, whole = set(map(tuple, model["merges"])), {token.content for token in added}
    for token in (x for x in tokens if x not in whole or SPACE in x):  # Others are found first.
        pairs = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        ranks = places.get(token, [0])
        # Gemma's runs of spaces grow by one at a time, so only that merge of each ever applies.
        is_a_run = len(set(token)) == 1 and ranks[0] <= places.get(token[:2], [-1])[0]
        is_a_run = is_a_run and model["merges"][ranks[0]] == [token[:-1], token[0]]
        _require_same(
            (ranks[-1] - ranks[0] < len(ranks) or is_a_run)
            and (token in whole or all(x in merges for x in pairs if pieces.issuperset(x))),
            f"does not merge {token!r} as SentencePiece would",
        )
    return {
        "model": "llama",
        "scores": [-float(places.get(token, [len(merges)])[0]) for token in tokens],
        "add_space_prefix": has_prefix,
        "unknown_token_id": model["vocab"].get(model["unk_token"]),
    }


def _special_ids(tokenizer: Tokenizer, rows: int) -> dict[str, Any]:
    """Left out, they would be ids of llama.cpp's choice, which here are ordinary tokens."""
    ends = [x for x in dict.fromkeys(tokenizer.eos_ids + end_of_turn_ids(tokenizer)) if x < rows]
    require(ends, "llama.cpp needs a token to stop at; set eos_token in tokenizer_config.json.")
    _require_same(len(tokenizer.bos_ids) < 2, "puts several tokens before it")
    if ends[3:]:
        log.warning("A GGUF file names three tokens to stop at, so it leaves out %s.", ends[3:])
    named = tokenizer.backend.token_to_id(tokenizer.named_tokens.get("bos_token", ""))
    start = next(id_ for id_ in (*tokenizer.bos_ids, named, ends[0]) if id_ is not None)
    return {
        "bos_token_id": start,
        "add_bos_token": bool(tokenizer.bos_ids),
        "add_eos_token": False,
        **dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), ends, strict=False)),
    }


def _templates(tokenizer: Tokenizer) -> dict[str, Any]:
    named = {re.sub(r"\W", "_", name): text for name, text in tokenizer.chat_templates.items()}
    keys = {"tokenizer.chat_template": named.pop("default", None)}
    others = {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | others | {"tokenizer.chat_templates": list(named) or None}
