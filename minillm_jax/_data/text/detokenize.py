"""Tokens to text as they come, so that the pieces, joined, are the decoding of them all."""

import re
from collections.abc import Sequence

from minillm_jax._base.errors import require
from minillm_jax._data.text.tokenizer import Tokenizer

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Holds back only what a later token could change.

    That is part of a character and, with byte fallback, a whole run of bytes, since one bad byte
    spoils its run. `is_valid` says that no bad byte will come.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], is_valid: bool = False) -> None:
        self._tokenizer, self._is_valid = tokenizer, is_valid
        # A decoder may treat a start specially, so new tokens are decoded after some old ones.
        self._before = [token for token in prompt if self._is_shown(token)]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        self._held.append(token)
        is_byte = BYTE_TOKEN.fullmatch(self._tokenizer.backend.id_to_token(token) or "")
        if (is_byte and not self._is_valid) or self.held().endswith(UNFINISHED):
            return ""
        return self.flush()

    def held(self) -> str:
        shown, whole = map(self._tokenizer.decode, (self._before, self._before + self._held))
        if whole.startswith(shown):
            return whole[len(shown) :]
        return self._tokenizer.decode(self._held)  # They would spoil the prompt's last bytes.

    def flush(self) -> str:
        text = self.held()
        self._before, self._held = self._held or self._before, []
        return text

    def _is_shown(self, token: int) -> bool:
        added = self._tokenizer.added.get(token)
        is_known = self._tokenizer.backend.id_to_token(token) is not None
        return is_known and not (added and added.special)


class Continuation:
    """The text that follows a prompt, up to a stop token or to the end of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        opening: str,
        stop_ids: Sequence[int],
        stop_strings: Sequence[str],
    ) -> None:
        require(all(stop_strings), "A stop string is empty; leave it out.")
        self._stream, self._stop_ids, self._stops = (
            TextStream(tokenizer, prompt),
            stop_ids,
            stop_strings,
        )
        self._text, self._taken, self.has_stopped = opening, 0, False
        self._tokenizer = tokenizer

    def add(self, token: int) -> None:
        if self.has_stopped or token in self._stop_ids:
            self.has_stopped = True
            return
        before = len(self._text)
        self._text += self._stream.add(token)
        if self._stops:  # As in transformers, one may start in the prompt or be a special token.
            added = self._tokenizer.added.get(token)
            new = self._stream.held() + (added.content if added and added.special else "")
            self.has_stopped = any(
                stop in self._text[max(before - len(stop) + 1, 0) :] + new for stop in self._stops
            )

    def take(self, is_last: bool = False) -> str:
        """What has not been taken yet."""
        self._text += self._stream.flush() if is_last else ""
        text, self._taken = self._text[self._taken :], len(self._text)
        return text
