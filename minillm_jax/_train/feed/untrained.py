"""The tokens that LoRA alone could not learn, since the model has never been trained on them.

Such a token's row is only ever pushed down, as all the others like it are, so they end up alike. A
frozen head then cannot make the end of a turn likelier than a spare token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from minillm_jax._base.errors import log, some_of
from minillm_jax._data.store.store import MOST_COUNTED
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._model import traits
from minillm_jax._train.feed.sources import DataSet
from minillm_jax._train.methods.rows import token_tables
from minillm_jax._train.setup.job import Job

ALIKE = 0.1
"""Of a usual row's distance from the mean. SmolLM2-135M's end of a turn is 0.02 from another row,
and 0.2 once it is tuned for chat. Ordinary tokens are 0.5 or more from any other."""


def tokens_to_learn(job: Job, words: Tokenizer | None, sets: Sequence[DataSet]) -> dict[str, Any]:
    """The setting `trained_token_ids`, for a new run of LoRA that leaves it open."""
    method = job.config.method
    if job.before or not (words and method.lora_rank) or method.trained_token_ids is not None:
        return {}
    rows = traits.vocab_size(job.base.module, job.seq_len)
    added = np.array([id_ for id_ in words.added if id_ < rows], int)
    is_used = np.zeros(len(added), bool)
    for data in sets:
        is_used |= np.isin(added, data.store.train.tokens[:MOST_COUNTED])
    chosen, used = (
        set(words.ids_of(job.config.model.special_tokens)),
        added[is_used],
    )
    for name, axis in token_tables(job.base, job.seq_len).items() if used.size else ():
        table = job.base.values(name).astype(np.float32).read()
        chosen.update(used[_are_untrained(table.T if axis else table, used)].tolist())
    if not chosen:
        return {}
    spelt = some_of([f"{words.backend.id_to_token(x)} ({x})" for x in sorted(chosen)])
    log.warning("The model has not learnt %s, so their rows are trained beside LoRA.", spelt)
    return {"trained_token_ids": tuple(sorted(chosen))}


def _are_untrained(
    table: Float[np.ndarray, "vocab d_model"], ids: np.ndarray
) -> Bool[np.ndarray, " ids"]:
    """Whether each row is all but 0, the mean, or another row."""
    centred = table - table.mean(0)
    squares = np.einsum("vd,vd->v", centred, centred)
    to_others = squares[ids, None] + squares[None] - 2 * centred[ids] @ centred.T
    to_others[np.arange(len(ids)), ids] = np.inf
    nearest = np.minimum.reduce([to_others.min(1), squares[ids], np.square(table[ids]).sum(1)])
    return nearest < ALIKE**2 * np.median(squares)
