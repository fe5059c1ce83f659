"""Ties, BatchNorm's modes and `train_steps`, for ports that are not the stock decoder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import bridge
from tests.ports import zoo
from tests.ports.language import IDS, Model, Port, params_of
from tests.pytorch import assert_same_tensors, torch

nn = torch.nn
X = np.random.default_rng(0).standard_normal((16, 6))


def tables(tied, dtype=torch.float32):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(50, 12), nn.Linear(12, 12), nn.Linear(12, 50, bias=False))
    module[2].weight = module[0].weight if tied else nn.Parameter(module[0].weight.detach().clone())
    kind = jnp.float32 if dtype == torch.float32 else jnp.bfloat16
    state = module.to(dtype).state_dict()
    return module, {name: jnp.array(x.float().numpy(), kind) for name, x in state.items()}


def reads_out_by(name):
    return lambda p, ids: (p["0.weight"][ids] @ p["1.weight"].T + p["1.bias"]) @ p[name].T


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tied_there", [True, False])
@pytest.mark.parametrize("tied_here", [True, False])
def test_a_weight_that_is_tied_on_one_side_only_fails(tied_there, tied_here, dtype):
    module, params = tables(tied_there, dtype)
    if tied_here and not tied_there:  # Otherwise the second copy stays, and may go unused.
        del params["2.weight"]
    port = reads_out_by("0.weight" if tied_here else "2.weight")
    report = bridge.parity(port, module, IDS, params=params, gradients=True)
    assert report.ok == (tied_there == tied_here)
    assert report.ok or ("tied on one side" in report.cause and report.first_divergence == "0")


def test_a_ports_training_follows_the_modules_which_is_left_as_it_was():
    module = Model()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    report = bridge.assert_parity(Port(), module, IDS, params=params_of(module), train_steps=4)
    assert sum(row.level == "update" for row in report.rows) == len(before)
    losses = report.loss_curves["pytorch"]
    assert len(losses) == 4 and losses[-1] < 0.999 * losses[0]
    assert_same_tensors(module.state_dict(), before)
    assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("fault", ["untied", "stopped", "frozen in PyTorch"])
def test_a_port_that_trains_otherwise_fails(fault):
    module, params = tables(tied=fault == "untied")
    module[1].bias.requires_grad_(fault != "frozen in PyTorch")

    def port(p, ids):
        stopped = {"1.bias": jax.lax.stop_gradient(p["1.bias"])} if fault != "untied" else {}
        return reads_out_by("2.weight")(p | stopped, ids)

    report = bridge.parity(port, module, IDS, params=params, train_steps=2)
    assert report.rows[0].ok and report.ok == (fault == "frozen in PyTorch")
    assert fault != "stopped" or "most of all in 1.bias" in report.cause


def normed():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Dropout())
    for tensor in module[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return module, {k: jnp.array(v.numpy()) for k, v in module.state_dict().items() if v.ndim}


def norm_port(batch=True, momentum=0.1, ddof=1, returns_state=True):
    def apply(p, x):
        y = x @ p["0.weight"].T + p["0.bias"]
        now = {"1.running_mean": y.mean(0), "1.running_var": y.var(0, ddof=ddof)}
        mean, var = (y.mean(0), y.var(0)) if batch else (p[name] for name in now)
        output = (y - mean) * jax.lax.rsqrt(var + 1e-5) * p["1.weight"] + p["1.bias"]
        state = {name: p[name] + momentum * (one - p[name]) for name, one in now.items()}
        return (output, state) if batch and returns_state else output

    return apply


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_keeps_its_mode_and_its_statistics_and_dropout_is_off(training):
    module, params = normed()
    before = {name: tensor.clone() for name, tensor in module.train(training).state_dict().items()}
    for batch in (True, False):
        report = bridge.parity(norm_port(batch), module, X, params=params, gradients=True)
        assert report.ok == (batch == training)
        assert f"is in {'train' if training else 'eval'}() mode" in report.finding
    assert_same_tensors(module.state_dict(), before)
    assert module[2].training == training


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "running statistics agree"),
        ({"momentum": 0.01}, "momentum"),
        ({"ddof": 0}, "PyTorch's are unbiased"),
        ({"returns_state": False}, "Not exercised: the running statistics"),
    ],
)
def test_the_running_statistics_are_compared(options, words):
    module, params = normed()
    report = bridge.parity(norm_port(**options), module, X, params=params, train_steps=3)
    assert words in report.finding and report.ok == (not options.keys() & {"momentum", "ddof"})


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=False, momentum=0.9)(linen.Dense(10)(x))


def test_flaxs_own_batch_norms_follow_the_module_and_differ_in_their_variance():
    module, _ = normed()
    port = nnx.Sequential(
        nnx.Linear(6, 10, rngs=nnx.Rngs(0)), nnx.BatchNorm(10, momentum=0.9, rngs=nnx.Rngs(0))
    )
    port = bridge.match(port, module, X).to_jax(module)
    np.testing.assert_array_equal(port.layers[1].var[...], module[1].running_var)
    dense, norm = (nnx.to_pure_dict(nnx.state(layer)) for layer in port.layers)
    statistics = {name: norm.pop(name) for name in ("mean", "var")}
    variables = {
        "params": {"Dense_0": dense, "BatchNorm_0": norm},
        "batch_stats": {"BatchNorm_0": statistics},
    }
    for model, params in ((port, None), (Linen(), variables)):
        report = bridge.parity(model, module, X, params=params, train_steps=2)
        assert [row.name for row in report.rows if not row.ok] == ["1.running_var"]
    assert bridge.parity(port, module.eval(), X, train_steps=2).ok


@pytest.mark.slow
def test_fresh_biases_train_alike_too():
    """Near zero, float32 is fine enough to show the rounding of an optimizer's own constants."""
    port, _, module, inputs = zoo.cross_attention()
    bridge.assert_parity(
        bridge.match(port, module, inputs).to_jax(module), module, inputs, train_steps=5
    )


def test_dropout_that_ignores_the_mode_is_off_too():
    class Drops(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x.tanh(), 0.5)

    assert bridge.parity(jnp.tanh, Drops(), X).ok


def test_a_function_that_holds_two_copies_of_a_tied_weight_is_not_passed_in_silence():
    module, params = tables(tied=True)
    report = bridge.parity(
        lambda ids: reads_out_by("2.weight")(params, ids), module, IDS, gradients=True
    )
    assert "the tying of 0.weight" in report.unexercised
