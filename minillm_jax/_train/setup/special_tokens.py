"""New tokens for a model: in its tokenizer, and as rows of its embedding and its head."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._checkpoint.snapshot import reconfigured
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._model.decoder import Decoder
from minillm_jax._train.trainee import Trainee

TABLES = ("embed", "head")


def with_special_tokens(model: Trainee, tokens: Sequence[str], named: str | None) -> Trainee:
    """`named` is the tokenizer that the flag names. A model that has them all stays as it is."""
    if not tokens:
        return model
    own = Tokenizer.of_model(model.sidecars, None)
    words = own and own.with_special_tokens(tokens)
    if named:  # It is checked against the model's, and used only if there is none.
        other = Tokenizer.open(named).with_special_tokens(tokens)
        other = other.for_model(words.files if words else model.sidecars)
        words = words or other
    if words is None:
        raise InputError("special_tokens adds to a tokenizer, and the model has none; name one.")
    model = dataclasses.replace(model, sidecars=model.sidecars | words.files)
    rows = 1 + max(words.ids_of(tokens))
    if not model.is_decoder or model.is_fresh or rows <= model.module.config.vocab_size:
        return model
    log.info("The vocabulary grows from %d to %d tokens.", model.module.config.vocab_size, rows)
    module = with_room(model.module, rows)
    grown = {
        name: model.values(name).map(functools.partial(_with_mean_rows, rows), table.shape)
        for name in TABLES
        if (table := getattr(module, name)) is not None
    }
    offered = model.factory_config and dataclasses.replace(model.factory_config, vocab_size=rows)
    return dataclasses.replace(
        model,
        module=module,
        config=module.config,
        stored=model.stored | grown,
        factory_config=offered,
    )


def with_room(decoder: Decoder, rows: int) -> Decoder:
    """A copy whose embedding and head have so many rows, and no values yet."""
    if rows <= decoder.config.vocab_size:
        return decoder
    copy = reconfigured(decoder, {"vocab_size": rows})
    for name in TABLES:
        if (table := getattr(copy, name)) is not None:
            require(
                isinstance(table, nnx.Param),
                f"The model's {name} is swapped, so it cannot grow; build it with {rows:,} tokens.",
            )
            blank = jax.ShapeDtypeStruct((rows, table.shape[1]), table.dtype)
            setattr(copy, name, table.replace(blank))
    return copy


def _with_mean_rows(rows: int, table: np.ndarray) -> np.ndarray:
    """A new token then starts less likely than the average one, so the model barely changes."""
    mean = table.mean(0, dtype=np.float64).astype(table.dtype)
    return np.concatenate([table, np.tile(mean, (rows - len(table), 1))])
