"""The public face of a model's tokenizer and its chat template."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax import nnx

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.run_folder import find_run
from minillm_jax._checkpoint.sidecars import sidecars_of
from minillm_jax._data.chat.prompts import stop_ids
from minillm_jax._data.chat.template import ChatTemplate
from minillm_jax._data.text import tokenizer as files
from minillm_jax._data.text.coverage import encode_prompt
from minillm_jax._io.paths import PathLike, locate

# With its space, it shows whether a template trims the message that it ends.
END_OF_MESSAGE = "\ue000end\ue001 "


class Tokenizer:
    """The tokenizer of a model that was loaded or trained here, or of a run, a folder or a Hub id.

    `chat_template` names a Jinja file to use in place of its own.
    """

    def __init__(
        self, source: nnx.Module | PathLike, *, chat_template: PathLike | None = None
    ) -> None:
        if isinstance(source, nnx.Module):
            own = files.Tokenizer.of_model(sidecars_of(source) or {}, None)
            require(own, "The model came with no tokenizer; name one by its path or its Hub id.")
        else:
            run = find_run(locate(source))
            own = files.Tokenizer.open(os.fspath(run[0].path if run else source))
        assert own is not None
        self._words = own.with_chat_template(os.fspath(chat_template) if chat_template else None)

    @classmethod
    def _of(cls, words: files.Tokenizer) -> "Tokenizer":
        (made := object.__new__(cls))._words = words
        return made

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """The ids. With `bos`, they begin with the tokenizer's BOS, once, if it uses one."""
        ids = encode_prompt(self._words, text)
        return self._words.with_bos(ids) if bos else ids

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text. Special tokens are left out, unless `special` is set."""
        return self._words.decode(ids, special=special)

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """A conversation's text, as transformers renders it. Encode that with `bos=False`.

        `variables`, such as `tools`, go to the template.
        """
        template = ChatTemplate(self._words, bool(variables.get("tools")))
        if not continue_final_message:
            return template.render(messages, variables, add_generation_prompt)
        require(
            messages and isinstance(messages[-1].get("content"), str) and not add_generation_prompt,
            "continue_final_message needs a last message of text, and no generation prompt.",
        )
        last = {**messages[-1], "content": messages[-1]["content"] + END_OF_MESSAGE}
        text = template.render([*messages[:-1], last], variables)
        before, found, after = text.rpartition(END_OF_MESSAGE.strip())
        require(found, "The chat template leaves out the last message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the default one."""
        return self._words.chat_templates.get("default")

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a text or an answer, for `generate`'s `eos_id`."""
        return list(dict.fromkeys(stop_ids(self._words, chat=True)))

    @property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return self._words.vocab_size
