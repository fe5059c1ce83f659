import os

import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder
from scripts import flax_twins
from tests.ports import fused
from tests.pytorch import assert_same_tensors, torch, twin
from tests.support import config, random_tokens

PORTS = int(os.environ.get("MINILLM_CLEAN_MODELS", "6"))


def clean_pair(seed):
    random = np.random.default_rng(seed)
    heads, kv_heads = [(6, 2), (4, 4), (2, 1), (3, 3)][random.integers(4)]
    shape = config(
        d_model=heads * int(random.choice([8, 16, 32])),
        n_heads=heads,
        n_kv_heads=kv_heads,
        n_layers=int(random.integers(1, 5)),
        context_len=int(random.choice([16, 100, 300, 512])),
        rope_theta=float(random.choice([1e4, 5e5])),
        tie_embeddings=False,
        init="pico",
    )
    module = twin("pico", shape, seed)
    if seed % 3 == 0:  # Fresh weights, and not sharp ones.
        module.load_state_dict(bridge.to_torch(Decoder(shape, rngs=nnx.Rngs(seed)), "pico"))
    return shape, module


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(PORTS))
def test_no_false_alarm(seed):
    shape, module = clean_pair(seed)
    for dtype in (torch.float32, torch.bfloat16):
        params = fused.params_of(module.to(dtype), shape)
        report = bridge.assert_parity(fused.port(shape), module, params=params, seed=seed)
        assert f"torch.{report.precision}" == str(dtype)


@pytest.mark.slow
def test_the_module_is_left_as_it_was_found():
    shape, module = clean_pair(1)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random_state, params = torch.get_rng_state(), fused.params_of(module.train(), shape)
    options = {"params": params, "gradients": True, "randomize": True}
    bridge.assert_parity(fused.port(shape), module, random_tokens(1, 16), **options)
    assert_same_tensors(module.state_dict(), before)
    assert module.training and torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.hub
@pytest.mark.parametrize("name", flax_twins.TWINS)
def test_transformers_own_flax_ports(name):
    figures = flax_twins.run(name, real=False)
    assert figures["same_as_transformers"] and figures["same_on_return"]
    assert figures["spoiled"] == f"{figures['blamed'][0]}.weight"
    assert "modeling_flax_" in figures["blamed"][2]
