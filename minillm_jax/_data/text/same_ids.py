"""Whether two tokenizers give every text the same ids, however their files are written."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from minillm_jax._io.documents import parse_json

Tokenizer = Any  # That of `tokenizer.py`, which imports this file.
Step = dict[str, Any]

WITHOUT_EFFECT = ("trim_offsets", "dropout")


def difference(one: Tokenizer, other: Tokenizer) -> str | None:
    """The first part in which they differ."""
    if one.files == other.files:
        return None
    named = {*one.named_tokens.values(), *other.named_tokens.values()}
    first, second = _parts(one, named), _parts(other, named)
    return next((name for name in first if first[name] != second[name]), None)


def difference_from_files(tokenizer: Tokenizer, files: Mapping[str, bytes]) -> str | None:
    """From those that a model has in place of a tokenizer.json, as far as they tell."""
    if {"vocab.json", "merges.txt"} <= files.keys():
        vocabulary = parse_json(files["vocab.json"], "The model's vocab.json")
        lines = files["merges.txt"].decode("utf-8-sig", "replace").splitlines()
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        if any(tokenizer.backend.token_to_id(token) != id_ for token, id_ in vocabulary.items()):
            return "vocabulary"
        return "merges" if merges != _parts(tokenizer, set())["merges"] else None
    if (pieces := files.get("tokenizer.model", b"")).startswith(b"\n"):  # SentencePiece's.
        at, own = 0, tokenizer.backend.get_vocab(with_added_tokens=False)
        for token in (x for x in sorted(own, key=own.__getitem__) if own[x] not in tokenizer.added):
            if (at := pieces.find(token.encode() + b"\x15", at) + 1) == 0:  # Its score follows.
                return "vocabulary"
    return None


def steps_of(step: Step | None) -> Iterator[Step]:
    """Yields the steps of a normalizer or a pre-tokenizer."""
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from steps_of(inner)
    elif step:
        yield step


def _parts(tokenizer: Tokenizer, named: set[str]) -> dict[str, Any]:
    """Which tokens are `named` as EOS or padding is the config's choice, and may differ."""
    spec = json.loads(tokenizer.backend.to_str())
    normalizer = list(map(_in_effect, steps_of(spec["normalizer"])))
    return {
        "vocabulary": tokenizer.backend.get_vocab(),
        "merges": spec["model"].pop("merges", None),
        "normalizer": normalizer,
        "pre-tokenizer": list(map(_in_effect, steps_of(spec["pre_tokenizer"]))),
        "model": _in_effect(spec["model"]),
        "added tokens": {
            x.content: (x.lstrip, x.rstrip, x.single_word, bool(normalizer) and x.normalized)
            for x in tokenizer.added.values()
            if x.content not in named
        },
        "BOS token": tokenizer.bos_ids,
    }


def _in_effect(step: Step) -> Step:
    """A vocabulary of ids alone is compared with the added tokens in it."""
    return {
        key: value
        for key, value in step.items()
        if value and key not in WITHOUT_EFFECT and not (key == "vocab" and isinstance(value, dict))
    }
