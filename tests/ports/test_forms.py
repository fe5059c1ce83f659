"""Weights that a port stores in another form, and mappings of ports that differ a little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import CheckFailed, InputError
from tests.ports.language import IDS, Model, Port, params_of
from tests.pytorch import assert_same_tensors, torch

nn, functional = torch.nn, torch.nn.functional
X = np.random.default_rng(0).standard_normal((40, 10))


def shaped(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


class Experts(nn.Module):
    """Stacked, as in transformers 5, or as a list of layers."""

    def __init__(self, stacked, count=6):
        torch.manual_seed(0)
        super().__init__()
        self.router = nn.Linear(10, count, bias=False)
        shapes = {"gate_up": (28, 10), "down": (10, 14)}
        for name, shape in shapes.items():
            stack = 0.3 * torch.randn(count, *shape)
            setattr(
                self,
                name,
                nn.Parameter(stack) if stacked else nn.ParameterList(x.clone() for x in stack),
            )

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).topk(2)
        mixed = torch.zeros_like(x)
        for n in chosen.unique().tolist():
            rows, place = torch.where(chosen == n)
            gate, up = (x[rows] @ self.gate_up[n].T).chunk(2, -1)
            y = (functional.silu(gate) * up) @ self.down[n].T
            mixed.index_add_(0, rows, y * weight[rows, place, None])
        return mixed


def experts_port(p, x):
    weight, chosen = jax.lax.top_k(jax.nn.softmax(x @ p["router"]), 2)
    return sum(
        (jax.nn.silu(x @ p["gate"][n]) * (x @ p["up"][n]))
        @ p["down"][n]
        * (weight * (chosen == n)).sum(-1, keepdims=True)
        for n in range(p["router"].shape[1])
    )


def experts_params(stacked, count=6):
    each = shaped(gate=(10, 14), up=(10, 14), down=(14, 10))
    stacks = shaped(**{name: (count, *one.shape) for name, one in each.items()})
    return shaped(router=(10, count)) | (
        stacks if stacked else {k: [v] * count for k, v in each.items()}
    )


@pytest.mark.parametrize("stacked_there", [True, False])
@pytest.mark.parametrize("stacked_here", [True, False])
def test_experts_are_found_however_each_side_holds_them(stacked_there, stacked_here):
    mapping = bridge.match(
        experts_port, Experts(stacked_there), X, params=experts_params(stacked_here)
    )
    mapping.save("mapping.toml")
    mapping, module = bridge.load_mapping("mapping.toml"), Experts(stacked_there, 9)
    loaded = mapping.to_jax(module, experts_params(stacked_here, 9))
    np.testing.assert_array_equal(loaded["up"][7], module.gate_up[7].detach()[14:].T)
    assert_same_tensors(mapping.to_torch(loaded, module), module.state_dict())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(10, 7, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


def test_two_biases_become_one_and_come_back_as_an_equivalent_model(caplog):
    module, x = Recurrent(), X.reshape(8, 5, 10).astype("f")
    mapping = bridge.match(nnx.RNN(nnx.OptimizedLSTMCell(10, 7, rngs=nnx.Rngs(0))), module, x)
    assert "cannot be undone exactly" in str(mapping) and "as the sum" in caplog.text
    expected = module(torch.tensor(x)).detach()
    module.load_state_dict(mapping.to_torch(mapping.to_jax(module)))
    assert not module.cell.bias_hh_l0.any()
    torch.testing.assert_close(module(torch.tensor(x)), expected)


class Scaling(nn.Module):
    def __init__(self, width=12):
        torch.manual_seed(0)
        super().__init__()
        self.table, self.gain = nn.Embedding(50, width), nn.Parameter(0.2 * torch.randn(width))
        self.q, self.k = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, ids):
        x = self.table(ids) * len(self.gain) ** 0.5
        y = functional.rms_norm(x, x.shape[-1:], eps=1e-6) * (1 + self.gain)
        x = x + functional.scaled_dot_product_attention(self.q(y), self.k(y), y)
        return x @ self.table.weight.T


def folded(p, ids):
    x = p["table"][ids]
    y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * p["gain"]
    return (x + jax.nn.softmax(y @ p["q"] @ (y @ p["k"]).mT) @ y) @ p["head"]


def folded_params(width=12, rows=64):
    square = width, width
    return shaped(table=(rows, width), gain=(width,), q=square, k=square, head=(width, rows))


@pytest.mark.slow
def test_one_plus_w_folded_scales_and_a_padded_vocabulary():
    module = Scaling()
    mapping = bridge.match(folded, module, IDS, params=folded_params())
    loaded, state = mapping.to_jax(module), module.state_dict()
    np.testing.assert_array_equal(loaded["gain"], 1 + state["gain"])
    np.testing.assert_allclose(loaded["table"][:50], state["table.weight"] * 12**0.5, rtol=1e-6)
    assert not loaded["table"][50:].any() and "last 14 logits" in mapping.report.finding
    back = mapping.to_torch(loaded)
    torch.testing.assert_close(back, dict(state))
    assert torch.equal(back["table.weight"], state["table.weight"])
    with pytest.raises(InputError, match="copies of it differ"):
        mapping.to_torch(loaded | {"head": loaded["head"] * 1.001})

    wider = Scaling(20)
    with pytest.raises(InputError, match="scales were found on tensors of other shapes"):
        mapping.to_jax(wider, folded_params(20))
    assert "times 4.47214" in str(
        bridge.match(folded, wider, IDS, params=folded_params(20), mapping=mapping)
    )


def test_rows_that_the_port_dropped_cannot_come_back():
    module = nn.Embedding(64, 12)
    mapping = bridge.match(lambda p, ids: p["w"][ids], module, IDS, params=shaped(w=(50, 12)))
    with pytest.raises(InputError, match="holds only a part of weight"):
        mapping.to_torch(mapping.to_jax(module))
    with pytest.raises(InputError, match="last ones would be lost"):
        mapping.to_jax(nn.Embedding(90, 12))


class Attention(nn.Module):
    def __init__(self, key_bias):
        super().__init__()
        self.q, self.k, self.v, self.o = (
            nn.Linear(10, 10, bias=key_bias or x != "k") for x in "qkvo"
        )

    def forward(self, x):
        return self.o(functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)))


@pytest.mark.parametrize("key_bias", [True, False])
def test_a_keys_bias_is_filled_only_if_pytorch_has_one(key_bias):
    module = Attention(key_bias)
    port = nnx.eval_shape(lambda: nnx.MultiHeadAttention(1, 10, decode=False, rngs=nnx.Rngs(0)))
    mapping = bridge.match(port, module, X[None])
    loaded = mapping.to_jax(module)
    expected = module.k.bias.detach() if key_bias else np.zeros(10)
    np.testing.assert_array_equal(loaded.key.bias[0], expected)
    assert ("key.bias (not converted)" in mapping.report.finding) != key_bias
    loaded.value.bias[...] += 1
    assert torch.equal(mapping.to_torch(loaded)["v.bias"], module.v.bias + 1)


def test_a_port_that_differs_a_little_is_matched_only_with_a_tolerance():
    module = Model()
    options = {"params": params_of(module)}
    with pytest.raises(CheckFailed, match=r"tolerance=1e-4 \(--tolerance 1e-4\) would give"):
        bridge.match(Port("gelu"), module, IDS, **options)
    with pytest.raises(CheckFailed, match="tanh GELU"):
        bridge.match(Port("gelu"), module, IDS, tolerance=1e-5, **options)
    mapping = bridge.match(Port("gelu"), module, IDS, tolerance=1e-4, **options)
    assert not mapping.report.ok and "tanh GELU" in mapping.report.cause
    jax.tree.map(np.testing.assert_array_equal, mapping.to_jax(module), options["params"])


def test_what_was_matched_before_a_failure_can_be_finished_by_hand(tmp_path):
    module = nn.Sequential(nn.Linear(10, 12, bias=False), nn.Tanh(), nn.Linear(12, 5, bias=False))
    params = shaped(a=(10, 12), b=(12, 5))
    with pytest.raises(CheckFailed) as failure:
        bridge.match(lambda p, x: jnp.cos(x @ p["a"]) @ p["b"], module, X, params=params)
    failure.value.mapping.save(path := tmp_path / "part.toml")
    with pytest.raises(InputError, match="no rule for JAX's b"):
        bridge.load_mapping(path).to_jax(module, params)
    path.write_text(
        path.read_text().replace(
            '# "b" = { torch = "" }', '"b" = { torch = "2.weight", axes = [1, 0] }'
        )
    )
    loaded = bridge.load_mapping(path).to_jax(module, params)
    np.testing.assert_array_equal(loaded["b"], module[2].weight.detach().T)


def test_a_scale_on_the_embedding_is_folded_into_that_alone():
    class Scaled(nn.Sequential):
        def forward(self, ids):
            return self[2](self[1](self[0](ids) * 4).tanh())

    module = Scaled(nn.Embedding(50, 12), nn.Linear(12, 9), nn.Linear(9, 5, bias=False))
    params = shaped(e=(50, 12), w=(12, 9), b=(9,), o=(9, 5))
    mapping = bridge.match(
        lambda p, ids: jnp.tanh(p["e"][ids] @ p["w"] + p["b"]) @ p["o"], module, IDS, params=params
    )
    np.testing.assert_array_equal(mapping.to_jax(module)["e"], 4 * module[0].weight.detach())
    assert "A factor is folded into e." in str(mapping)


def test_experts_are_found_although_most_get_no_token():
    module = Experts(stacked=False, count=12)
    loaded = bridge.match(experts_port, module, X[:3], params=experts_params(True, 12)).to_jax(
        module
    )
    np.testing.assert_array_equal(loaded["down"], np.stack([x.detach().T for x in module.down]))


def test_left_padding_does_not_mislead_the_search():
    module, mask = Model(), (np.arange(24) >= np.array([[0], [5]])).astype(int)
    assert bridge.match(Port(), module, (IDS, mask), params=params_of(module)).report.ok
