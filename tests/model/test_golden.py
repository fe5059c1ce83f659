"""Parity with recordings of the originals, which holds with no PyTorch."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import bridge
from minillm_jax import generate
from tests.support import ROOT, error

pytestmark = pytest.mark.optimized

GOLDEN = ROOT / "tests/golden"


@pytest.mark.parametrize("layout", ["minillm", "pico"])
def test_logits_are_the_recorded_ones(layout):
    expected = load_file(GOLDEN / f"{layout}.expected.safetensors")
    assert error(bridge.load(GOLDEN / layout)(expected["tokens"]), expected["logits"]) < 1e-5


def test_greedy_tokens_are_the_recorded_ones_past_the_context():
    expected = load_file(GOLDEN / "minillm.expected.safetensors")
    new, _ = generate(bridge.load(GOLDEN / "minillm"), expected["tokens"], 20, top_k=1)
    np.testing.assert_array_equal(new, expected["greedy"])
