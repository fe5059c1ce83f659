"""Wrong ports whose outputs agree on the first inputs, and what a verdict says it has not seen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from minillm_jax import CheckFailed
from tests.ports.language import IDS, Model, Port, params_of
from tests.pytorch import torch

nn = torch.nn
X = np.random.default_rng(0).standard_normal((4, 30, 12))
GATES = {
    "clamp": (lambda y: y.clamp(max=7), lambda y: jnp.minimum(y, 7)),
    "relu6": (lambda y: nn.functional.relu6(y + 3), lambda y: jnp.clip(y + 3, 0, 6)),
    "where": (lambda y: y.where(y > -20, y / 2), lambda y: jnp.where(y > -20, y, y / 2)),
    "if": (lambda y: y / 2 if y.abs().max() > 30 else y, lambda y: y / (1 + (abs(y).max() > 30))),
    "item": (lambda y: y / 2 if y.max().item() > 30 else y, lambda y: y / (1 + (y.max() > 30))),
    "bounds": (
        lambda y: y.clamp(max=torch.arange(6.0, 26)),
        lambda y: jnp.minimum(y, np.arange(6.0, 26)),
    ),
    "threshold": (lambda y: nn.functional.threshold(y, -6, 0), lambda y: jnp.where(y > -6, y, 0)),
    "cap": (lambda y: 5e3 * (y / 5e3).tanh(), lambda y: 5e3 * jnp.tanh(y / 5e3)),
}


class Gated(nn.Module):
    """After a norm, larger inputs reach nothing more, and only larger weights can."""

    def __init__(self, gate, normed):
        torch.manual_seed(0)
        super().__init__()
        self.gate, self.normed, self.up = gate, normed, nn.Linear(12, 20)

    def forward(self, x):
        return self.gate(self.up(nn.functional.rms_norm(x, [12], eps=1e-6) if self.normed else x))


def gated(theirs, ours, normed=False, shows_weights=True):
    def port(p, x):
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) if normed else x
        return ours(x @ p["up.weight"].T + p["up.bias"])

    module = Gated(theirs, normed)
    params = {name: jnp.array(tensor.numpy()) for name, tensor in module.state_dict().items()}
    if shows_weights:
        return bridge.parity(port, module, X, params=params)
    return bridge.parity(lambda x: port(params, x), module, X)


@pytest.mark.parametrize(
    ("name", "normed"),
    [(name, False) for name in GATES] + [("clamp", True), ("if", True), ("cap", True)],
)
def test_a_gate_that_the_inputs_miss_is_reached_by_a_scale(name, normed):
    theirs, ours = GATES[name]
    right = gated(theirs, ours, normed)
    assert right.ok and not right.unexercised and "multiplied by" in right.notes[0]
    wrong = gated(theirs, (lambda y: y + 3) if name == "relu6" else (lambda y: y), normed)
    assert not wrong.ok and ("up.weight" if normed else "the inputs") in wrong.conditions[-1]


@pytest.mark.parametrize("normed", [False, True])
def test_a_clamp_that_only_the_port_has_is_reached_too(normed):
    report = gated(lambda y: y, GATES["clamp"][1], normed)
    assert not report.ok and "multiplied by" in report.finding


def test_a_gate_that_nothing_reaches_is_in_the_verdicts_own_line():
    report = gated(GATES["clamp"][0], lambda y: y, normed=True, shows_weights=False)
    assert report.ok and "Not exercised: the clamp at 7 (" in report.finding


def test_an_epsilon_that_large_values_hide_fails_all_the_same():
    module = nn.LayerNorm(12, 1e-5, elementwise_affine=False)
    assert bridge.parity(lambda x: jax.nn.standardize(x, epsilon=1e-5), module, 100 * X).ok
    report = bridge.parity(lambda x: jax.nn.standardize(x, epsilon=1e-6), module, 100 * X)
    assert report.rows[0].ok and not report.ok
    assert report.cause == "the epsilon is 1e-05 in PyTorch and 1e-06 in JAX"


@pytest.mark.parametrize("stated", [True, False])
def test_a_window_longer_than_the_input_is_reached(stated):
    module = Model(np.int64(40) if not stated else 40)
    right, wrong = (
        bridge.parity(Port(*faults, window=40), module, IDS, params=params_of(module))
        for faults in ([], ["window"])
    )
    assert right.ok and not right.unexercised
    assert wrong.differing_positions[0] == 40 and "longer inputs" in wrong.finding


def test_a_window_that_only_the_port_has_is_reached_too():
    module, port = Model(), Port(window=40)
    module.sliding_window = None
    report = bridge.parity(port, module, IDS, params=params_of(module))
    assert report.differing_positions[0] == 40 and "longer inputs" in report.finding


@pytest.mark.parametrize("real", [24, 20])
def test_a_mask_that_changes_no_real_token_is_given_padding_that_does(real):
    mask = (np.arange(24) < np.array([[24], [real]])).astype(int)
    module, inputs = Model(), {"ids": IDS, "attention_mask": mask}
    right, wrong = (
        bridge.parity(port, module, inputs, params=params_of(module))
        for port in (Port(), Port("mask"))
    )
    assert right.ok and "attention_mask" not in right.unexercised
    assert not wrong.ok and "left padding in attention_mask" in wrong.finding


def test_an_id_with_a_meaning_of_its_own_is_put_among_the_inputs():
    class Pads(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (ids != 60)[..., None]

    module = Pads(64, 8)
    report = bridge.parity(
        lambda w, ids: w[ids], module, IDS, params=module.weight.detach().numpy()
    )
    assert not report.ok and "the id 60" in report.finding


def test_the_default_inputs_show_rows_that_mix():
    module = nn.Embedding(50, 8)
    table = jnp.array(module.weight.detach().numpy())
    assert not bridge.parity(lambda ids: table[ids][::-1], module, seq_len=64).ok
    report = bridge.parity(lambda ids: table[ids.reshape(64)][None], module, seq_len=64)
    assert report.ok and report.unexercised == ["several rows"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.spare = nn.Linear(12, 12, bias=False), nn.Linear(12, 3, bias=False)
        self.gain = nn.Parameter(1e-9 * torch.rand(12))

    def forward(self, x):
        return x + self.gain * self.branch(x).tanh()


def test_weights_with_no_effect_are_given_one_or_named():
    def port(activation):
        return lambda p, x: x + p["gain"] * activation(x @ p["branch.weight"].T)

    module = Scaled()
    params = {k: jnp.array(v.numpy()) for k, v in module.state_dict().items() if "spare" not in k}
    right = bridge.parity(port(jnp.tanh), module, X, params=params)
    assert right.ok and right.unexercised == ["spare.weight (no effect on the outputs)"]
    wrong = bridge.parity(port(jnp.sin), module, X, params=params)
    assert not wrong.ok or "branch.weight" in wrong.finding.partition("Not exercised")[2]


def test_an_expert_that_no_token_reaches_is_reached_or_named():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = nn.Parameter(torch.randn(3, 12, 12))

        def forward(self, x):
            return (x[..., None, :] @ self.stack[(x[..., 0] > 0).long()]).squeeze(-2)

    def port(w, x):
        return jnp.einsum("btd,btde->bte", x, w[(x[..., 0] > 0).astype(int)])

    module = Experts()
    report = bridge.parity(port, module, X, params=jnp.array(module.stack.detach().numpy()))
    assert report.ok and "Not exercised: stack[2] (no effect" in report.finding


def test_match_refuses_a_port_that_lacks_a_clamp():
    shapes = {"w": jnp.zeros((12, 20)), "b": jnp.zeros(20)}
    with pytest.raises(CheckFailed, match="clamps at 7, and JAX does not"):
        bridge.match(
            lambda p, x: x @ p["w"] + p["b"], Gated(GATES["clamp"][0], False), X, params=shapes
        )
