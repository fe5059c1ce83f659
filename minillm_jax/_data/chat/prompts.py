"""A prompt as the ids that a model is to continue."""

from collections.abc import Mapping
from typing import Any

from minillm_jax._base.errors import require
from minillm_jax._data.chat.answers import end_of_turn_ids
from minillm_jax._data.chat.template import ChatTemplate, Messages
from minillm_jax._data.text.coverage import encode_prompt
from minillm_jax._data.text.tokenizer import Tokenizer


def prompt_ids(text: str, words: Tokenizer, chat: bool, system: str | None = None) -> list[int]:
    if not chat:  # An empty prompt starts a new document.
        return words.with_bos(encode_prompt(words, text)) or words.eos_ids[:1]
    return conversation_ids([{"role": "user", "content": text}], words, system)


def conversation_ids(
    turns: Messages, words: Tokenizer, system: str | None = None, variables: Mapping[str, Any] = {}
) -> list[int]:
    """Up to where the assistant is about to speak."""
    opening = [{"role": "system", "content": system}] if system else []
    template = ChatTemplate(words, bool(variables.get("tools")))
    rendered = template.render([*opening, *turns], variables, True)
    require(
        not system or system.strip() in rendered,
        f"The chat template from {words.where} leaves out --system; put it in the prompt.",
    )
    return encode_prompt(words, rendered)


def stop_ids(words: Tokenizer, chat: bool) -> list[int]:
    return words.eos_ids + (end_of_turn_ids(words) if chat else [])
