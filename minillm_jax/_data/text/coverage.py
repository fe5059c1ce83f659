"""The text that a tokenizer loses: what it drops, and what it gives its unknown token for."""

import json
from collections import Counter
from collections.abc import Container

import tokenizers

from minillm_jax._base.errors import log
from minillm_jax._data.report import cannot_encode
from minillm_jax._data.text.pieces import located_ids
from minillm_jax._data.text.tokenizer import Tokenizer


class Coverage:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, backend = tokenizer, tokenizer.backend
        unknown = getattr(backend.model, "unk_token", None)
        self._unknown = backend.token_to_id(unknown) if unknown else None
        if isinstance(backend.model, tokenizers.models.Unigram):
            self._unknown = json.loads(backend.to_str())["model"]["unk_id"]
        self._may_drop = isinstance(backend.model, tokenizers.models.BPE) and unknown is None
        self._tried: set[str] = set()
        self._dropped: set[str] = set()

    def lost(self, text: str, ids: Container[int]) -> Counter[str]:
        """Each character or word of `text` that `ids` do not hold, and how often."""
        lost: Counter[str] = Counter()
        characters = set(text)
        self._dropped.update(filter(self._is_dropped, characters - self._tried))
        self._tried |= characters
        if dropped := characters & self._dropped:
            plain = self._tokenizer.added_tokens.sub("", text)
            lost.update({character: plain.count(character) for character in sorted(dropped)})
        if self._unknown is not None and self._unknown in ids:
            all_ids, offsets = located_ids(text, self._tokenizer)
            spans = dict.fromkeys(map(tuple, offsets[all_ids == self._unknown].tolist()))
            words = (text[start:end] for start, end in spans)
            spelling = self._tokenizer.backend.id_to_token(self._unknown)
            lost.update(word for word in words if word.strip() != spelling)
        return +lost

    def _is_dropped(self, character: str) -> bool:
        backend = self._tokenizer.backend
        text = backend.normalizer.normalize_str(character) if backend.normalizer else character
        splitter = backend.pre_tokenizer
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        if not any(words):  # Spaces that only part words are not text that is lost.
            return not character.isspace()
        return self._may_drop and not all(
            backend.model.tokenize(symbol) for symbol in "".join(words)
        )


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """With a notice for what is lost, and without BOS."""
    ids = tokenizer.encode(text)
    if lost := Coverage(tokenizer).lost(text, ids):
        log.warning("%s", cannot_encode(lost))
    return ids
