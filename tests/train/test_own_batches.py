"""What DataLoaders, Grain and transformers' collators yield."""

import grain
import numpy as np
import optax
import pytest

from minillm_jax import InputError, train
from tests.support import config, metrics, random_tokens, sharp_model

MODEL, IDS = sharp_model(config(n_layers=1)), random_tokens(6, 9)


def losses(batches, steps=1, **more):
    train(model=MODEL, batches=batches, out="run", steps=steps, optimizer=optax.sgd(0), **more)
    return metrics("run")


def expected(ids):
    return pytest.approx(float(MODEL.loss(ids[:, :-1], ids[:, 1:])), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        lambda ids: ids,
        lambda ids: (ids,),
        lambda ids: (ids[:-1], ids[1:]),
        lambda ids: {"tokens": ids[:-1], "targets": ids[1:]},
        lambda ids: {"input_ids": ids, "labels": ids, "attention_mask": np.ones(9)},
    ],
)
@pytest.mark.parametrize("library", ["torch", "grain"])
def test_loaders_train_as_they_are_to_their_short_last_batch(row, library):
    rows = list(map(row, IDS))
    if library == "torch":
        loader = pytest.importorskip("torch").utils.data.DataLoader(rows, batch_size=4)
    else:
        loader = grain.MapDataset.source(rows).batch(4).to_iter_dataset()
    assert losses(loader, 2) == [expected(IDS[:4]), expected(IDS[4:])]


def test_a_list_of_rows_is_still_ids():
    assert losses([IDS[:2].tolist()]) == [expected(IDS[:2])]


def test_padding_on_either_side_is_neither_read_nor_learnt():
    ids = np.array([[0, 0, *IDS[0, :5]], [*IDS[1, :5], 0, 0]])
    mask = np.array([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    assert losses([batch], seq_len=8) == [expected(IDS[:2, :5])]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": IDS[:, :-1], "labels": IDS[:, 1:]}, "shifted already"),
        ({"input_ids": IDS, "position_ids": IDS}, "position_ids, which would go unused"),
        ((IDS,) * 5, "5 parts"),
        ((IDS, IDS[:, 1:]), "one shape"),
        (IDS[:4], r"\(4, 8\) inputs, but batch_size and seq_len are \(6, 8\)"),
        ([[1, 2], [1]], "differ in length"),
    ],
)
def test_an_unclear_batch_is_refused(batch, message):
    with pytest.raises(InputError, match=message):
        losses([batch], batch_size=6)
