"""Beside LoRA, a few tokens learn a change to their rows of the embedding and the head."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.adapter import TRAINED_ROWS, rows_of
from minillm_jax._model import traits
from minillm_jax._model.foreign import blocks_of
from minillm_jax._model.skeleton import Arrays, named_leaves
from minillm_jax._ops.token_ids import check_ids
from minillm_jax._train.objective import mean_of
from minillm_jax._train.trainee import Trainee
from minillm_jax.losses import Batch, LossFn


def token_tables(model: Trainee, time: int) -> dict[str, int]:
    """The matrices outside the blocks that have a row for each token, and their axis of tokens."""
    module, size = model.module, traits.vocab_size(model.module, time)
    inside = {id(x) for block in blocks_of(module) for _, x in nnx.iter_graph(block)}
    return {
        name: int(name.endswith(".kernel"))  # Flax's matrix is (in, out).
        for name, held, leaf in named_leaves(module)
        if isinstance(held, nnx.Param) and id(held) not in inside and np.ndim(leaf) == 2
        if leaf.shape[name.endswith(".kernel")] == size
    }


def with_trained_rows(model: Trainee, ids: Sequence[int], time: int) -> Trainee:
    if not ids:
        return model
    copy, tables, size = nnx.clone(model.trained), token_tables(model, time), len(ids)
    check_ids(np.array(ids), traits.vocab_size(model.module, time), "The trained token")
    require(len(set(ids)) == size, "trained_token_ids has a token twice; give each once.")
    require(tables, f"{type(model.module).__name__} has no matrix with a row for each token.")
    changes = {}
    for name, axis in tables.items():
        shape = list(model.skeleton.slots[name].shape)
        shape[axis] = size
        changes[name] = nnx.Param(np.zeros(shape, np.float32), axes=(None, None))
    setattr(copy, TRAINED_ROWS, nnx.Dict(changes))
    copy._trained_token_ids = tuple(ids)

    def merged(arrays: Arrays) -> Arrays:
        added = {x: _added(arrays[x], arrays[f"{TRAINED_ROWS}.{x}"], ids) for x in tables}
        return model.unwrap(arrays | added)

    return dataclasses.replace(model, wrapped=copy, unwrap=merged)


def add_trained_rows(model: Any) -> Any:
    """Puts their changes into the tables of the trainer's copy. Call it once."""
    changes = getattr(model, TRAINED_ROWS, {})
    for name, held, table in list(named_leaves(model)) if changes else ():
        if name in changes:
            held.set_value(_added(table, changes[name][...], model._trained_token_ids))
    return model


def through_trained_rows(loss_fn: LossFn) -> LossFn:
    @functools.wraps(loss_fn)
    def loss(model: Any, batch: Batch) -> Any:
        return loss_fn(add_trained_rows(model), batch)

    loss.mean_over = tuple(vars(mean_of(loss_fn)).values())  # type: ignore[attr-defined]
    return loss


def _added(table: Array, change: Array, ids: Sequence[int]) -> Array:
    return jnp.asarray(table, jnp.float32).at[rows_of(table.shape, change.shape, ids)].add(change)
