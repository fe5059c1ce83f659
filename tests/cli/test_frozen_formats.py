"""Samples of each stored format, which every later release must open. Never record them again."""

import json
import shutil

import numpy as np
import pytest

import bridge
from minillm_jax._data.prepare import open_prepared
from tests.support import ROOT, error, metrics

FROZEN = ROOT / "tests/frozen/v1"


@pytest.fixture
def expected():
    return json.loads((FROZEN / "expected.json").read_text())


@pytest.mark.parametrize("name", ["run", "model"])
def test_a_stored_model_gives_its_logits(name, expected):
    logits = bridge.load(FROZEN / name)([[5, 6, 7, 8]])[0, -1, :16]
    assert error(logits, expected["logits"]) < 1e-5


def test_a_stored_run_resumes(expected, minillm):
    shutil.copytree(FROZEN / "run", "run")
    minillm("train --out run --steps 6")
    np.testing.assert_allclose(metrics("run"), expected["losses"], atol=1e-5)


def test_a_store_gives_its_tokens(expected):
    store = open_prepared([str(FROZEN / "store")])
    assert store.train.tokens.tolist() == expected["tokens"]
    assert store.tokenizer.decode(store.train.tokens[store.train.mask > 0]) == " two"
    assert store.tokenizer.decode(store.validation.tokens) == "three four"
