"""Notices for a tokenizer whose files disagree with each other, or with transformers."""

from collections.abc import Iterator
from typing import Any

import tokenizers

from minillm_jax._base.errors import log, require
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._data.text.tokenizer_classes import rebuilt_steps

SAMPLES = (
    "Hello, WORLD'S end: it's 2026 or 1234567.\n\n    if x_1 == (y+10):\r\n\t\treturn   42\n",
    " a leading space, cafe\u0301 and 日本語",
)


def warn_about_tokenizer(tokenizer: Tokenizer) -> None:
    for id_ in tokenizer.bos_ids:
        require(
            tokenizer.backend.id_to_token(id_) is not None,
            f"The tokenizer of {tokenizer.where} starts each text with the id {id_}, which is none "
            f"of its {tokenizer.vocab_size} tokens; mend the post_processor in tokenizer.json.",
        )
    for sentence in _oddities(tokenizer):
        log.warning("%s", sentence)


def _oddities(tokenizer: Tokenizer) -> Iterator[str]:
    backend, config = tokenizer.backend, tokenizer.config
    for id_, token in config.get("added_tokens_decoder", {}).items():
        text = token["content"] if isinstance(token, dict) else token
        if (found := backend.token_to_id(text)) != int(id_):
            yield f"tokenizer_config.json gives {text!r} the id {id_}, but it gets {found}."
            break
    name = str(config.get("tokenizer_class"))
    rebuilt = rebuilt_steps(name.removesuffix("Fast"), config)
    own = (backend.normalizer, backend.pre_tokenizer)
    if name.startswith("Llama") and "ByteLevel" in repr(backend.pre_tokenizer):
        return  # transformers sees that this class is wrong, and reads the file.
    if rebuilt and any(_ids(backend, *own, x) != _ids(backend, *rebuilt, x) for x in SAMPLES):
        yield (
            f"transformers 5 may rebuild a tokenizer whose tokenizer_class is {name}, and then "
            "splits some texts differently. The ids here are those of tokenizer.json; for the same "
            "there, set tokenizer_class to PreTrainedTokenizerFast."
        )


def _ids(backend: tokenizers.Tokenizer, normalizer: Any, splitter: Any, text: str) -> Any:
    text = normalizer.normalize_str(text) if normalizer else text
    words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
    try:
        return [token.id for word in words for token in backend.model.tokenize(word)]
    except Exception:  # It has no unknown token. The library raises nothing narrower.
        return words
