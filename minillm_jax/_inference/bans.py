"""Tokens that a generation config rules out, as transformers rules them out."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


@dataclass(frozen=True)
class Bans:
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    """Only as the first new token."""
    min_new_tokens: int = 0
    """EOS is ruled out until there are so many."""
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    no_repeat_ngram_size: int = 0

    @property
    def need_history(self) -> bool:
        return bool(self.no_repeat_ngram_size or self.bad_words_ids)

    def now(
        self,
        made: Int[Array, ""],
        history: Int[Array, "batch time"] | None,
        eos_ids: tuple[int, ...],
        vocab_size: int,
    ) -> Bool[Array, "#batch vocab"]:
        """`history` ends with each row's tokens so far, and has -1 before them."""

        def among(ids: tuple[int, ...]) -> Bool[np.ndarray, "1 vocab"]:
            return np.isin(np.arange(vocab_size), ids)[None]

        banned = among(self.suppress_tokens) | ((made == 0) & among(self.begin_suppress_tokens))
        banned |= (made < self.min_new_tokens) & among(eos_ids)
        if history is None:
            return banned
        time, size = history.shape[1], self.no_repeat_ngram_size
        for *start, last in self.bad_words_ids:
            if len(start) <= time and (start or last not in eos_ids):
                follows = (history[:, time - len(start) :] == np.array(start, int)).all(-1)
                banned |= follows[:, None] & among((last,))
        if 0 < size <= time:
            ngrams = history[:, np.arange(time - size + 1)[:, None] + np.arange(size)]
            begins_alike = (ngrams[..., :-1] == history[:, None, time - size + 1 :]).all(-1)
            ends = jnp.where(begins_alike & (ngrams[..., 0] >= 0), ngrams[..., -1], vocab_size)
            banned = jnp.broadcast_to(banned, (len(history), vocab_size))
            banned = banned.at[np.arange(len(history))[:, None], ends].set(True, mode="drop")
        return banned
