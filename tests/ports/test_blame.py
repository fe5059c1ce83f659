"""Where a failing port is said to go wrong, and why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from tests.ports.language import IDS, Model, Port, params_of
from tests.ports.test_faults import code_at
from tests.pytorch import torch

nn = torch.nn
X = np.random.default_rng(0).standard_normal((4, 30, 12))


def check(port, module=None, inputs=IDS, **options):
    module = module or Model()
    return bridge.parity(port, module, inputs, params=params_of(module), **options)


def test_after_small_differences_the_later_ones_are_listed_with_their_causes():
    report = check(Port("eps", "gelu", "scale"))
    assert [(one.path, one.cause) for one in report.differences] == [
        ("layers.0.norm", "the epsilon is 1e-05 in PyTorch and 0.001 in JAX"),
        (
            "layers.0",
            "PyTorch applies the exact GELU (approximate=False), and JAX the tanh GELU "
            "(approximate=True)",
        ),
        ("layers.1", "PyTorch's next bmm is 0.66667 times JAX's"),
    ]
    assert [
        word in code_at(one.jax_source)
        for one, word in zip(report.differences, ("eps", "gelu", "scores"), strict=True)
    ] == [True] * 3
    assert 1e-4 < report.differences[0].error < 1e-3 and "tanh GELU" in report.finding


def test_the_positions_and_rows_that_differ_are_named():
    report = check(Port("window"))
    assert report.differing_positions == [*range(10, 24)] and not report.differing_rows
    assert "only at position 10 to 23" in report.finding and "mask" in report.cause
    report = bridge.parity(lambda x: jnp.tanh(x).at[2].add(1), nn.Tanh(), X)
    assert report.differing_rows == [2] and not report.differing_positions


@pytest.mark.parametrize("insists", [False, True])
def test_a_fault_in_bfloat16_is_placed_in_float32(insists):
    port = Port("scale")

    def narrow(p, ids):
        return port(jax.tree.map(lambda x: x.astype(jnp.bfloat16), p), ids)

    module = Model().bfloat16()
    module.layers[1].qkv.weight.data *= 2
    assert not check(Port(), module).unexercised[1:]
    report = check(narrow if insists else port, module)
    assert report.first_divergence == "layers.1" and "scores" in code_at(report.jax_source)


def test_a_port_that_only_rounds_elsewhere_is_told_so():
    module = nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12)).bfloat16()

    def port(p, x):
        y = x @ p["0.weight"].T + p["0.bias"] + 300
        return jax.nn.standardize(y - 300, epsilon=1e-5)

    params = {k: jnp.array(v.float().numpy(), jnp.bfloat16) for k, v in module.state_dict().items()}
    report = bridge.parity(port, module, X, params=params)
    assert not report.ok and report.first_divergence is None
    assert "differ in where they round" in report.notes[0]


def test_padding_is_left_out_and_takes_no_blame():
    mask = (np.arange(24) >= np.array([[0], [5]])).astype(int)
    for inputs in ({"ids": IDS, "attention_mask": mask}, (IDS, mask)):
        report = check(Port(), inputs=inputs, gradients=True)
        assert report.ok and "padding that attention_mask marks is left out" in report.finding
    assert "gelu" in code_at(check(Port("gelu"), inputs=inputs).jax_source)
    report = check(Port("mask"), inputs=inputs)
    assert report.differing_rows == [1] and "Without padding, they agree" in report.finding


@pytest.mark.parametrize(
    ("name", "row", "is_padding"),
    [
        ("attention_mask", [1, 1, 1, 0], True),
        ("src_key_padding_mask", [1, 1, 1, 0], False),
        ("mask", [1, 0, 1, 0], False),
        ("bool_masked_pos", [1, 1, 1, 0], False),
    ],
)
def test_only_what_is_surely_padding_is_left_out(name, row, is_padding):
    class Takes(nn.Module):
        def forward(self, x, **masks):
            return x.tanh()

    inputs = {"x": X[:2, :4], name: np.array([[1, 1, 1, 1], row])}
    report = bridge.parity(lambda x, **_: jnp.tanh(x).at[1, 3].add(1), Takes(), inputs)
    assert report.ok == is_padding


def test_an_encoders_mask_excuses_none_of_the_decoders_outputs():
    class Takes(nn.Module):
        def forward(self, attention_mask, decoder_x):
            return decoder_x.tanh()

    inputs = np.array([[1, 1, 1, 1], [1, 1, 1, 0]]), X[:2, :4]
    assert not bridge.parity(lambda _, x: jnp.tanh(x).at[1, 3].add(1), Takes(), inputs).ok


def test_a_port_that_goes_a_row_at_a_time_is_followed():
    port = Port("gelu")
    report = check(lambda p, ids: jnp.concatenate([port(p, ids[n : n + 1]) for n in range(2)]))
    assert report.first_divergence == "layers.0" and "gelu" in code_at(report.jax_source)


def test_a_loop_that_cannot_be_opened_gets_no_guess():
    def port(x):
        start = jnp.tanh(x), (x.sum() * 0).astype(int)
        return jax.lax.while_loop(lambda c: c[1] < 2, lambda c: (jnp.sin(c[0]), c[1] + 1), start)[0]

    report = bridge.parity(port, nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh()), X)
    assert not report.ok and report.torch_source is None and "while" in report.notes[0]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda w: w.T, "another order"), (lambda w: w[::-1] * w, "holds other numbers than weight")],
)
def test_a_weight_that_was_converted_wrongly_is_named(spoil, words):
    module = nn.Linear(12, 12, bias=False)
    params = spoil(module.weight.detach().numpy().T)
    assert words in bridge.parity(lambda w, x: x @ w, module, X, params=params).cause
