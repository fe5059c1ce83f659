"""Wrong ports, which share no name with their originals, and must be caught and placed."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder
from tests.parity.test_faults import FAULTS, SHAPE, gelu, output
from tests.ports import fused
from tests.pytorch import SHAPES, torch, twin
from tests.support import random_tokens

SMALL, IDS = SHAPES["pico"], random_tokens(1, 64)
PORT = fused.port(SHAPE)


def code_at(source):
    file, _, line = source.rpartition(":")
    return linecache.getline(file, int(line))


def is_inside(found, path):
    return f"{found}.".startswith(f"{path}.")


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_and_placed(fault):
    path, plant, _ = FAULTS[fault]
    module = twin("pico", SHAPE)
    params = fused.params_of(module, SHAPE)
    plant(module.get_submodule(path))
    # A bias of zeros changes no output, so it shows only with other weights.
    options = {"randomize": True, "seq_len": 32} if fault == "a bias" else {}
    report = bridge.parity(PORT, module, params=params, **options)
    assert not report.ok and is_inside(report.first_divergence, path)


def test_the_report_gives_each_sides_line_and_the_last_value_that_agrees():
    module = twin("pico", SMALL)
    params, port = fused.params_of(module, SMALL), fused.port(SMALL, jax.nn.gelu)
    report = bridge.parity(lambda ids: port(params, ids), module, IDS)
    assert report.first_divergence == "layers.0.swiglu"
    assert "activation(gate)" in code_at(report.jax_source)
    assert "silu(" in code_at(report.torch_source)
    assert report.last_agreed.path == "layers.0.swiglu.w_0"
    parting = [place.side for place in report.neighbourhood if place.state == "parts here"]
    assert parting == ["PyTorch", "JAX"]


def test_a_wrong_port_has_no_say_in_its_tolerance():
    module = twin("pico", SMALL)
    params = fused.params_of(module, SMALL)
    right, wrong = (
        bridge.parity(fused.port(SMALL, activation), module, IDS, params=params)
        for activation in (jax.nn.silu, jnp.tanh)
    )
    assert right.ok and not wrong.ok
    assert right.rows[0].tolerance == wrong.rows[0].tolerance < 3e-5


@pytest.mark.parametrize("approximate", [False, True])
def test_our_decoder_changed_on_both_sides_is_judged_by_its_outputs(approximate):
    """The two forms of GELU are 1e-4 apart, and both are far from the stock model."""
    module = twin("pico", SMALL)
    model = bridge.from_torch(module)

    class Gelu(type(model.layers[0].ffn)):
        def __call__(self, x):
            return self.down(jax.nn.gelu(self.gate(x), approximate) * self.up(x))

    for ours, theirs in zip(model.layers, module.layers, strict=True):
        ours.ffn.__class__ = Gelu
        gelu(theirs.swiglu)
    report = bridge.parity(model, module, IDS)
    assert report.ok != approximate and report.rows[0].tolerance < 3e-5
    assert report.first_divergence == ("layers.0.swiglu" if approximate else None)


def test_a_fault_in_the_backward_pass_needs_gradients():
    module = twin("pico", SMALL)
    options = {"params": fused.params_of(module, SMALL), "gradients": True}
    assert len(bridge.assert_parity(fused.port(SMALL), module, IDS, **options).rows) == 22
    output(lambda out: out.detach() + 0 * out)(module.layers[0].swiglu)
    report = bridge.parity(fused.port(SMALL), module, IDS, **options)
    assert report.rows[0].ok and not report.ok
    assert is_inside(report.first_divergence, "layers.0.swiglu")


def test_fresh_weights_get_a_notice_and_random_ones_show_what_they_hid(caplog):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
    params = {name: jnp.array(value.numpy()) for name, value in module.state_dict().items()}

    def forgets_the_shift(w, x):
        return jax.nn.standardize(x @ w["0.weight"].T + w["0.bias"], epsilon=1e-5) * w["1.weight"]

    def right(w, x):
        return forgets_the_shift(w, x) + w["1.bias"]

    x = np.random.default_rng(0).standard_normal((40, 8))
    assert bridge.parity(forgets_the_shift, module, x, params=params).ok
    assert "1.weight, 1.bias: each is one number repeated" in caplog.text
    report = bridge.parity(forgets_the_shift, module, x, params=params, randomize=True)
    assert not report.ok and report.first_divergence == "1"
    assert not bridge.assert_parity(right, module, x, params=params, randomize=True).blind_spots
    assert module[1].weight.eq(1).all()


@pytest.mark.slow
def test_random_weights_serve_the_stock_decoder_too():
    model = Decoder(SMALL, rngs=nnx.Rngs(0))
    module = twin("pico", SMALL)
    module.load_state_dict(bridge.to_torch(model, "pico"))
    assert bridge.assert_parity(model, module, IDS, randomize=True).by_names
    first = module.layers[1]
    first.attention_norm.register_forward_hook(lambda norm, _, out: out * norm.weight)
    assert bridge.parity(model, module, IDS).ok
    report = bridge.parity(model, module, IDS, randomize=True)
    assert report.first_divergence == "layers.1.attention_norm"


def test_a_short_sequence_gets_a_notice():
    module = twin("pico", SMALL)
    options = {"params": fused.params_of(module, SMALL)}
    assert not bridge.parity(fused.port(SMALL), module, IDS, **options).blind_spots
    [notice] = bridge.parity(fused.port(SMALL), module, IDS[:, :8], **options).blind_spots
    assert "A sequence of 8 is too short" in notice


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda x: jnp.tanh(x)[::-1], "same numbers in another order"),
        (lambda x: jnp.tanh(x)[:, :3], "is (6, 5) in PyTorch and (6, 3) in JAX"),
        (lambda x: jnp.tanh(x) * jnp.nan, "differs by nan"),
        (lambda x: np.tanh(2 * np.asarray(x)), "differs by"),
        (lambda x: jnp.tanh(x.astype(jnp.bfloat16)), "differs by"),
    ],
)
def test_the_verdict_is_from_the_outputs_in_order(port, words):
    x = np.random.default_rng(0).standard_normal((6, 5))
    assert bridge.parity(jnp.tanh, torch.nn.Tanh(), x).ok
    report = bridge.parity(port, torch.nn.Tanh(), x)
    assert not report.ok and words in report.finding


def test_each_of_nested_outputs_counts_and_one_that_only_one_side_has_gets_a_notice():
    class Several(torch.nn.Module):
        def forward(self, a, b):
            return {"sum": a + b, "more": (a * b, (a > b).long()), "extra": a}

    def port(a, b, strict=jnp.greater):
        return {"more": (a * b, strict(a, b).astype(int)), "sum": a + b}

    inputs = tuple(np.random.default_rng(0).standard_normal((2, 30, 4)))
    report = bridge.assert_parity(port, Several(), inputs)
    assert report.blind_spots == [
        "These outputs were not compared: extra (only the module has it)."
    ]
    report = bridge.parity(lambda a, b: port(a, b, jnp.less), Several(), inputs)
    assert [row.name for row in report.rows if not row.ok] == ["more.1"]


@pytest.mark.parametrize("fill", [-100, -1e4, -1e6, -1e9, -np.inf])
def test_a_mask_in_the_output_drowns_no_fault(fill):
    class Masked(torch.nn.GELU):
        def forward(self, x):
            return super().forward(x) + torch.tensor([fill] * 5 + [0.0] * 2)

    x = np.random.default_rng(0).standard_normal((60, 7))
    right, wrong = (
        bridge.parity(
            lambda x, a=a: jax.nn.gelu(x, a) + jnp.array([fill] * 5 + [0] * 2), Masked(), x
        )
        for a in (False, True)
    )
    assert right.ok and not wrong.ok and wrong.rows[0].error > 1e-4


def test_what_a_passing_check_could_not_see_is_told():
    class Padded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(97, 8, padding_idx=0)
            self.a, self.b = (torch.nn.Parameter(torch.ones(8)) for _ in range(2))

        def forward(self, ids, mask):
            x = (self.table(ids) * self.a).tanh() * self.b * mask[..., None]
            return x, x.sum()

    def port(w, ids, mask):
        return jnp.tanh(w["table.weight"][ids] * w["b"]) * w["a"]

    module, inputs = Padded(), {"ids": IDS, "mask": np.ones_like(IDS)}
    params = {name: jnp.array(value.numpy()) for name, value in module.state_dict().items()}
    told = " ".join(bridge.parity(port, module, inputs, params=params, gradients=True).blind_spots)
    assert "output.1 (only the module has it)" in told and "mask is one number repeated" in told
    assert "a row of table.weight" in told
    report = bridge.parity(port, module, inputs, params=params, randomize=True)
    assert "whether your conversion swaps them" in report.blind_spots[-1]


@pytest.mark.parametrize("fault", ["theta", "gate and up", "no mask", "KV head order"])
@pytest.mark.slow
def test_large_faults_are_caught_in_bfloat16_too(fault):
    path, plant, _ = FAULTS[fault]
    module = twin("pico", SHAPE).bfloat16()
    params = fused.params_of(module, SHAPE)
    plant(module.get_submodule(path))
    assert not bridge.parity(PORT, module, params=params).ok
