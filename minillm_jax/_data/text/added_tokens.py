"""The tokens that only a tokenizer's config lists, added as transformers adds them."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from minillm_jax._base.errors import InputError

NAMED = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def add_stated_tokens(
    backend: tokenizers.Tokenizer, config: Mapping[str, Any], older_list: Mapping[str, Any]
) -> None:
    """`older_list` is added_tokens.json, which `added_tokens_decoder` has replaced."""
    try:
        more = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        stated = [config.get(f"{name}_token") for name in NAMED]
        stated += more.values() if isinstance(more, dict) else more
        named = [_token(value, special=True) for value in stated if value]
        specials = {token.content for token in named}
        listed = {int(id_): _token(x) for id_, x in config.get("added_tokens_decoder", {}).items()}
        there = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        if "added_tokens_decoder" not in config:
            listed = {
                id_: _token(text, special=text in specials)
                for text, id_ in older_list.items()
                if text not in there
            }
        new = [x for _, x in sorted(listed.items()) if repr(x) != repr(there.get(x.content))]
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(
            f"The tokens that tokenizer_config.json lists cannot be read ({error}); repair it."
        ) from None
    for token in new:
        token.special |= token.content in specials
    known = there.keys() | {token.content for token in new}
    backend.add_tokens(new + [token for token in named if token.content not in known])


def _token(value: Any, special: bool = False) -> tokenizers.AddedToken:
    if isinstance(value, str):
        return tokenizers.AddedToken(value, special=special, normalized=not special)
    options = {name: value[name] for name in OPTIONS if name in value}
    options["special"] = special or options.get("special", False)
    return tokenizers.AddedToken(**options)
