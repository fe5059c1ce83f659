"""An exported tokenizer.json that gives our ids by itself, to a program that reads only that."""

import tokenizers

from minillm_jax._data.tokenizer import TOKENIZER, Companions, Tokenizer


def with_whole_tokenizer(companions: Companions) -> Companions:
    """With the tokens that only its config lists, and without any truncation or padding."""
    if TOKENIZER not in companions:
        return companions
    ours = Tokenizer(companions).backend
    alone = tokenizers.Tokenizer.from_str(companions[TOKENIZER].decode("utf-8-sig"))
    is_whole = alone.to_str() == ours.to_str() and companions[TOKENIZER][:3] != b"\xef\xbb\xbf"
    return companions if is_whole else companions | {TOKENIZER: ours.to_str().encode()}
