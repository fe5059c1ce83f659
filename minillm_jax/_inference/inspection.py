"""Looking inside a model: its activations, and how likely it finds each token of a text."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.types import Precision
from minillm_jax._checkpoint.sidecars import sidecars_of
from minillm_jax._data.text.coverage import encode_prompt
from minillm_jax._data.text.detokenize import TextStream
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._inference.likelihood import Likelihoods, Query
from minillm_jax._io.paths import PathLike
from minillm_jax._model.calls import Options, compiled, execution_of, set_context
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.decoding import INSIDE_A_TRANSFORM
from minillm_jax._model.logits import Logits
from minillm_jax._model.traits import vocab_size
from minillm_jax._ops.token_ids import Tokens, checked_tokens


class Activations(NamedTuple):
    """What `activations` returns."""

    logits: Logits
    hidden_states: tuple[Float[Array, "batch time d_model"], ...]
    """The residual stream after the embedding and after each block, before the final norm."""
    attention_weights: tuple[Float[Array, "batch heads time time"], ...]
    """The weights of each attention in turn, before dropout."""


class TokenScores(NamedTuple):
    """The score of every token but the first, which nothing comes before."""

    ids: Int[np.ndarray, " tokens"]
    log_probs: Float[np.ndarray, " tokens"]
    """Natural logarithms, each given the tokens before it."""
    pieces: list[str] | None
    """The text that each token adds, if a text was given."""


def activations(model: Decoder, tokens: Tokens, **options: Unpack[Options]) -> Activations:
    """One forward pass that keeps what lies between the layers. It takes a call's options."""
    require(
        isinstance(model, Decoder),
        f"activations needs a Decoder, not {type(model).__name__}; for that, see nnx.capture.",
    )
    try:
        return compiled(_recorded)(model, tokens, **options)
    except jax.errors.UnexpectedTracerError:
        raise InputError(
            f"The model's activations cannot be kept, as {INSIDE_A_TRANSFORM}."
        ) from None


def score(
    model: nnx.Module,
    text: str | Sequence[int] | Int[Array | np.ndarray, " time"],
    *,
    tokenizer: PathLike | None = None,
    precision: Precision | None = None,
) -> TokenScores:
    """The log-probability of each token of a text, or of one row of ids.

    A text is read with the model's own tokenizer, or else with the one that `tokenizer` names.
    """
    pieces = None
    if isinstance(text, str):
        words = Tokenizer.of_model(sidecars_of(model) or {}, str(tokenizer) if tokenizer else None)
        if words is None:
            raise InputError("The model has no tokenizer; name one with tokenizer=, or give ids.")
        text = words.with_bos(encode_prompt(words, text))
        words.require_embedded(text, vocab_size(model, max(len(text) - 1, 1)), "The text")
        stream = TextStream(words, [], is_valid=True)
        pieces = list(map(stream.add, text))[1:]
        pieces[-1:] = [piece + stream.flush() for piece in pieces[-1:]]
    else:
        require(tokenizer is None, "Ids need no tokenizer; leave it out, or give the text.")
    require(
        np.ndim(text) == 1 and len(text) > 1, "Give a text, or a row of ids, of 2 tokens or more."
    )
    [ids] = checked_tokens([text], 2**31)
    [found] = Likelihoods(model, precision, None)([Query(ids.tolist(), len(ids) - 1)])
    return TokenScores(np.asarray(ids[1:]), found.log_probs, pieces)


def _recorded(model: Decoder, tokens: Tokens) -> Activations:
    assert model._call_context is not None
    kept: dict[str, list[Array]] = {"hidden_states": [], "attention_weights": []}
    execution = execution_of(model).unrolled()
    context = dataclasses.replace(model._call_context, execution=execution, recorded=kept)
    logits = set_context(nnx.clone(model), context)(tokens)
    return Activations(logits, **{name: tuple(arrays) for name, arrays in kept.items()})
