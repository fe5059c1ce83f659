import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from bridge._compare.sides.tree import Tree
from minillm_jax import CheckFailed, InputError
from tests.ports import fused, zoo
from tests.pytorch import SHAPES, assert_same_tensors, torch, twin
from tests.support import assert_same_bits, random_tokens

SMALL, IDS = SHAPES["pico"], random_tokens(1, 32)
LARGE = SMALL.replace(d_model=64, n_heads=4, n_kv_heads=1, ffn_dim=80, n_layers=5)


def shapes_for(module, shape):
    return jax.eval_shape(lambda: fused.params_of(module, shape))


def assert_same_params(found, expected):
    assert_same_bits(Tree.of(found).weights, Tree.of(expected).weights)


@pytest.fixture(scope="module")
def small():
    module = twin("pico", SMALL)
    return bridge.match(fused.port(SMALL), module, IDS, params=shapes_for(module, SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("make", zoo.ZOO)
def test_ports_in_other_styles_are_matched_and_return_bit_for_bit(make):
    port, params, module, inputs = make()
    mapping = bridge.match(port, module, inputs, params=params)
    loaded = mapping.to_jax(module)
    assert_same_tensors(mapping.to_torch(loaded), module.state_dict())
    port, params = (loaded, None) if params is None else (port, loaded)
    bridge.assert_parity(port, module, inputs, params=params, gradients=True)
    mapping.save("mapping.toml")
    assert repr(bridge.load_mapping("mapping.toml")) == repr(mapping)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mapping_is_the_one_that_a_person_would_write(small, dtype):
    module = twin("pico", SMALL, seed=1).to(dtype)
    module.output_norm.weight.data[:3] = torch.tensor([-0.0, torch.nan, 1e-40])
    assert_same_params(loaded := small.to_jax(module), fused.params_of(module, SMALL))
    module.load_state_dict(small.to_torch(loaded), strict=True)
    assert_same_params(fused.params_of(module, SMALL), loaded)
    assert "stack.qkv[{i}]" in str(small) and "RoPE to halves in 0, 1; joined" in str(small)


def test_a_small_models_mapping_converts_a_large_one_but_never_guesses_its_head_size(small):
    module = twin("pico", LARGE)
    into, expected = shapes_for(module, LARGE), fused.params_of(module, LARGE)
    with pytest.raises(InputError, match="found on tensors of other shapes"):
        small.to_jax(module, into)
    assert_same_params(small.to_jax(module, into, sizes={"head_dim": 16}), expected)
    large = bridge.match(fused.port(LARGE), module, IDS, params=into, mapping=small)
    assert_same_params(large.to_jax(module), expected)
    assert_same_tensors(large.to_torch(expected), module.state_dict())


@pytest.mark.slow
def test_numbered_names_carry_over_to_a_deeper_model():
    port, params, module, inputs = zoo.linen_encoder()
    mapping = bridge.match(port, module, inputs, params=params)
    port, params, module, inputs = zoo.linen_encoder(width=48, heads=3, depth=11)
    bridge.assert_parity(port, module, inputs, params=mapping.to_jax(module, params))


@pytest.mark.slow
def test_a_wrong_port_gets_no_mapping_but_hears_how_far_it_agrees():
    module = twin("pico", SMALL)
    with pytest.raises(CheckFailed) as failure:
        bridge.match(fused.port(SMALL, jnp.tanh), module, IDS, params=shapes_for(module, SMALL))
    assert failure.value.report.first_divergence == "layers.0.swiglu"
    assert failure.match(r"6 of the port's 15 find their tensors")
    assert failure.match(r"in JAX: stack.narrow\[0\] .*\n.* in PyTorch: layers.0.swiglu.w_2.weight")


def test_a_mapping_that_does_not_fit_is_refused_by_name(small):
    module = twin("pico", SMALL)
    params = fused.params_of(module, SMALL)
    with pytest.raises(InputError, match="no rule for JAX's gain"):
        small.to_jax(module, params | {"gain": jnp.ones(3)})
    module.layers[1].swiglu.w_2.bias = torch.nn.Parameter(torch.ones(48))
    with pytest.raises(InputError, match=r"no rule uses PyTorch's layers.1.swiglu.w_2.bias"):
        small.to_jax(module)


def test_copies_of_a_tied_weight_that_have_drifted_apart_are_refused():
    module = torch.nn.Sequential(torch.nn.Embedding(97, 8), torch.nn.Linear(8, 97, bias=False))
    module[1].weight = module[0].weight
    params = {"in": jnp.zeros((97, 8)), "out": jnp.zeros((8, 97))}
    mapping = bridge.match(lambda w, ids: w["in"][ids] @ w["out"], module, IDS, params=params)
    loaded = mapping.to_jax(module)
    np.testing.assert_array_equal(loaded["in"], loaded["out"].T)
    with pytest.raises(InputError, match="copies of it differ"):
        mapping.to_torch(loaded | {"out": loaded["out"] + 1})


def test_a_weight_that_the_original_lacks_is_not_passed_over():
    module, x = torch.nn.Linear(8, 5, bias=False), np.random.default_rng(0).random((40, 8))
    params = {"w": jnp.zeros((8, 5)), "b": jnp.zeros(5)}
    with pytest.raises(CheckFailed, match=r"Left over in JAX: b \[5\]"):
        bridge.match(lambda p, x: x @ p["w"] + p["b"], module, x, params=params)


def test_other_heads_in_the_same_shapes_do_not_get_the_old_head_size(small, caplog):
    shape = SMALL.replace(n_heads=3, n_kv_heads=1)
    module = twin("pico", shape)
    expected = fused.params_of(module, shape)
    with pytest.raises(InputError, match="found on a module with attention_n_heads = 6, not 3"):
        small.to_jax(module, expected)
    fitted = bridge.match(fused.port(shape), module, IDS, params=expected, mapping=small)
    assert_same_params(fitted.to_jax(module), expected)
    assert "need the sizes {'head_dim': 16}" in caplog.text


@pytest.mark.parametrize("stored", [True, False])
def test_a_table_on_both_sides_is_converted_and_one_in_the_port_alone_is_kept(stored):
    waves = np.sin(np.outer(np.arange(40), 0.5 ** np.arange(8)), dtype=np.float32)

    class Placed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x + self.table)

    module, x = Placed(8, 5, bias=False), np.random.default_rng(0).random((40, 8))
    module.register_buffer("table", torch.tensor(waves), persistent=stored)
    params = {"waves": jnp.array(waves), "w": jnp.zeros((8, 5))}
    mapping = bridge.match(lambda p, x: (x + p["waves"]) @ p["w"], module, x, params=params)
    assert ("keeps its own values" in str(mapping)) != stored
