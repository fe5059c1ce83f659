"""An exported tokenizer.json that gives our ids by itself, to a program that reads only that."""

import tokenizers

from minillm_jax._data.text.tokenizer import TOKENIZER, Sidecars, Tokenizer


def with_whole_tokenizer(sidecars: Sidecars) -> Sidecars:
    """With the tokens that only its config lists, and without any truncation or padding."""
    if TOKENIZER not in sidecars:
        return sidecars
    ours = Tokenizer(sidecars).backend
    alone = tokenizers.Tokenizer.from_str(sidecars[TOKENIZER].decode("utf-8-sig"))
    is_whole = alone.to_str() == ours.to_str() and sidecars[TOKENIZER][:3] != b"\xef\xbb\xbf"
    return sidecars if is_whole else sidecars | {TOKENIZER: ours.to_str().encode()}
