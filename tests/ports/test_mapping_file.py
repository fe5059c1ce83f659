from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import bridge
from bridge._parity.stored import load_weights
from minillm_jax import CheckFailed, InputError
from tests.ports import fused
from tests.ports import test_forms as forms
from tests.ports.test_match import IDS, SMALL, assert_same_params
from tests.pytorch import twin
from tests.support import ROOT

FROZEN = ROOT / "tests/frozen/port"
"""Every later release must open these. Never record them again."""


@pytest.fixture
def module():
    return twin("pico", SMALL)


def edited(old="", new="", encoding="utf-8", newline="\n"):
    text = (FROZEN / "mapping.toml").read_text(encoding="utf-8")
    assert old in text
    Path("edited.toml").write_text(text.replace(old, new), encoding, newline=newline)
    return bridge.load_mapping("edited.toml")


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_a_stored_mapping_converts(module, saved):
    expected = fused.params_of(module, SMALL)
    assert_same_params(edited(**saved).to_jax(module, expected), expected)


def test_a_ports_stored_weights_open():
    expected = {"a": [np.arange(6, dtype="float32").reshape(2, 3)], "b": np.float16([0.5])}
    into = {"a": [np.zeros((2, 3))], "b": np.zeros(1)}
    assert_same_params(load_weights(FROZEN / "weights.safetensors", into), expected)


@pytest.mark.parametrize(
    "edit",
    [("rotated = [0, 1]", "rotated = [0]"), ("sizes = { head_dim = 8", "sizes = { head_dim = 4")],
)
def test_a_wrong_edit_is_caught_when_the_mapping_is_proved(edit, module):
    mapping, params = edited(*edit), fused.params_of(module, SMALL)
    with pytest.raises(CheckFailed, match=r"First divergence: layers\.0\.attention"):
        bridge.match(fused.port(SMALL), module, IDS, params=params, mapping=mapping)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format_version = 1", "format_version = 3", "upgrade"),
        ("format_version = 1", "", "is not a mapping"),
        ("[weights]", "[weights", "not valid TOML"),
        ("rotated", "rotate", "rotate"),
        (", rotated = [0, 1]", "", "rope and rotated go together"),
        ('"to_halves"', '"halves"', "to_halves"),
        ("axes = [1, 0]", "axes = [1, 1]", "axes must list"),
        (", axes = [1, 0]", "", "does not fit"),
        ("sizes = { head_dim = 8", "sizes = { head_dim = 7", "do not divide"),
        ("layers.{i}.swiglu_norm", "layers.{n}.swiglu_norm", "write a number as"),
        ("output_norm", "final_norm", "the module has no final_norm.weight"),
        ('"last" =', '# "last" =', "no rule for JAX's last"),
    ],
)
def test_a_slip_is_refused_by_name(old, new, words, module):
    with pytest.raises(InputError, match=words):
        edited(old, new).to_jax(module, fused.params_of(module, SMALL))


def test_the_stored_mappings_of_format_2_convert():
    def converted(name, module, into):
        return bridge.load_mapping(FROZEN / f"2/{name}.toml").to_jax(module, into)

    loaded = converted("forms", module := forms.Scaling(), forms.folded_params())
    np.testing.assert_allclose(loaded["q"] * 12**0.5, module.q.weight.detach().T, rtol=1e-6)
    np.testing.assert_array_equal(loaded["gain"], 1 + module.gain.detach())
    assert not loaded["head"][:, 50:].any()
    for name, stacked in (("listed_experts", False), ("stacked_experts", True)):
        loaded = converted(
            name, module := forms.Experts(stacked), forms.experts_params(not stacked)
        )
        np.testing.assert_array_equal(loaded["up"][4], module.gate_up[4].detach()[14:].T)
    port, module = nnx.RNN(nnx.OptimizedLSTMCell(10, 7, rngs=nnx.Rngs(0))), forms.Recurrent()
    expected = (module.cell.bias_ih_l0 + module.cell.bias_hh_l0).detach()
    np.testing.assert_array_equal(converted("summed", module, port).cell.dense_h.bias, expected)
    port = nnx.eval_shape(lambda: nnx.MultiHeadAttention(1, 10, rngs=nnx.Rngs(0)))
    assert not converted("inert", forms.Attention(False), port).key.bias[...].any()
