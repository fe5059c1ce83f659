"""A chosen and a rejected answer as tokens, cut where TRL cuts them, and their places in a store.

An entry is both sequences in a row. All of each answer is learnt and no prompt is, so the mask
tells where the first ends.
"""

from collections.abc import Sequence
from os.path import commonprefix

import numpy as np
from jaxtyping import Bool, Int, UInt32


def shared_prompt(chosen: str, rejected: str) -> str:
    """For a record that states none. A last space belongs to the word after it."""
    return commonprefix([chosen, rejected]).removesuffix(" ")


def joined_pair(
    prompt: Sequence[int], chosen: Sequence[int], rejected: Sequence[int]
) -> tuple[UInt32[np.ndarray, " tokens"], Bool[np.ndarray, " tokens"]] | None:
    """The answers start where either departs from the prompt. None if one has no token."""
    start = max(len(commonprefix([prompt, chosen, rejected])), 1)  # type: ignore[list-item]
    if min(len(chosen), len(rejected)) <= start:
        return None
    learnt = [np.arange(len(ids)) >= start for ids in (chosen, rejected)]
    return np.array([*chosen, *rejected], np.uint32), np.concatenate(learnt)


def halves(mask: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, " 2*pairs+1"]:
    """Where each sequence starts, and the last ends."""
    return np.concatenate([[0], np.flatnonzero(mask[:-1] > mask[1:]) + 1, [len(mask)]])
