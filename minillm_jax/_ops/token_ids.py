"""Checks on token ids. JAX does not raise on a bad index, so they run before any id reaches it."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from minillm_jax._base.errors import InputError, require

IGNORED_TARGET = -100
Tokens = Int[Array | np.ndarray, "batch time"]


def check_ids(ids: np.ndarray, vocab_size: int, what: str = "Token id") -> None:
    if ids.size and (ids.min() < 0 or ids.max() >= vocab_size):
        raise InputError(
            f"{what} {ids.min() if ids.min() < 0 else ids.max()} is outside the vocabulary "
            f"(0 to {vocab_size - 1}); use the tokenizer that belongs to this model."
        )


def check_length(length: int, context_len: int | None) -> None:
    require(
        context_len is None or length <= context_len,
        f"A sequence of {length} tokens is past the model's context of {context_len}; "
        "use a shorter one.",
    )


def checked_tokens(
    tokens: Any, vocab_size: int, context_len: int | None = None, *, targets: bool = False
) -> Tokens:
    """Traced ids cannot be read here. The model turns a bad one into NaN instead."""
    traced = isinstance(tokens, jax.core.Tracer)
    if not traced:
        try:
            tokens = np.asarray(tokens)
        except ValueError:
            raise InputError("The rows of tokens differ in length; pad them.") from None
    require(
        tokens.ndim == 2 and tokens.size and np.issubdtype(tokens.dtype, np.integer),
        f"Tokens must be integers of shape [batch, time], not {tokens.dtype}{list(tokens.shape)}; "
        "for one sequence, pass [ids].",
    )
    check_length(tokens.shape[1], context_len)
    if traced:
        return tokens if tokens.dtype.itemsize >= 4 else tokens.astype(np.int32)
    check_ids(tokens[tokens != IGNORED_TARGET] if targets else tokens, vocab_size)
    return tokens.astype(np.int32)
