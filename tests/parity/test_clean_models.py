import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError
from minillm_jax._ops import accuracy
from tests.pytorch import (
    any_module,
    assert_same_tensors,
    hugging_face,
    original,
    torch,
    twin,
)
from tests.support import config

MODELS = int(os.environ.get("MINILLM_CLEAN_MODELS", "7"))


def clean_module(seed):
    random = np.random.default_rng(seed)
    kind = ["minillm", "pico", "llama", "pico", "qwen2", "minillm", "qwen3"][seed % 7]
    heads, kv_heads = [(6, 2), (4, 4), (2, 1), (3, 3)][random.integers(4)]
    head_dim, depth = int(random.choice([8, 16, 32])), int(random.integers(1, 5))
    context = int(random.choice([16, 100, 300, 512]))
    if kind not in ("minillm", "pico"):
        sizes = {
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
        }
        return hugging_face(
            kind, seed, **sizes, num_hidden_layers=depth, max_position_embeddings=context
        )
    shape = config(
        d_model=heads * head_dim,
        n_heads=heads,
        n_kv_heads=kv_heads if kind == "pico" else heads,
        n_layers=depth,
        context_len=context,
        tie_embeddings=kind == "minillm",
        init=kind,
    )
    module = twin(kind, shape, seed)
    if seed % 3 == 0:  # Fresh weights, and not sharp ones.
        module.load_state_dict(bridge.to_torch(Decoder(shape, rngs=nnx.Rngs(seed)), kind))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(MODELS))
def test_no_false_alarm(seed):
    module = clean_module(seed)
    for precision in ("float32", "mixed"):
        bridge.assert_parity(bridge.from_torch(module), module, seed=seed, precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("layout", ["minillm", "pico", "llama"])
def test_every_level_holds_for_the_originals(layout, precision):
    module = any_module(layout)
    options = {"precision": precision, "gradients": True, "train_steps": 4, "seq_len": 64}
    report = bridge.assert_parity(bridge.from_torch(module), module, **options)
    assert report.first_divergence is None
    assert {row.level for row in report.rows} == {
        *("weights", "embedding", "norm", "attention", "feed-forward", "head", "logits", "loss"),
        *("cache", "gradient", "training", "update"),
    }


def test_a_bfloat16_module_is_compared_in_bfloat16():
    module = hugging_face().bfloat16()
    module.model.rotary_emb = type(module.model.rotary_emb)(
        module.config
    )  # As from_pretrained has it.
    report = bridge.assert_parity(bridge.from_torch(module, dtype="bfloat16"), module)
    assert report.precision == "bfloat16"


def test_a_live_module_is_left_as_it_was_found():
    module = original("minillm", config(n_kv_heads=6, dropout=0.5)).train()
    module.norm.eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random_state = torch.get_rng_state()
    bridge.assert_parity(
        bridge.from_torch(module), module, seq_len=9, gradients=True, train_steps=2
    )
    assert_same_tensors(module.state_dict(), before)
    assert module.training and not module.norm.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


@pytest.mark.hub
@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_no_false_alarm_on_smollm2(precision, minillm):
    line = f"parity HuggingFaceTB/SmolLM2-135M --precision {precision} --seq-len 96 --json"
    assert json.loads(minillm(line).out)["ok"]


@pytest.mark.slow
def test_a_module_may_fold_its_batch_and_register_its_head_first():
    module = twin("minillm")
    module._modules = {"head": module.head} | module._modules
    for block in module.blocks:
        block.forward = lambda x, b=block: (
            (h := x + b.attn(b.norm1(x))) + b.ffn(b.norm2(h).flatten(0, 1)).view_as(h)
        )
    model = bridge.from_torch(module)
    bridge.assert_parity(model, module, seq_len=16, gradients=True)
    with pytest.raises(InputError, match="one token repeated"):
        bridge.parity(model, module, np.full((1, 16), 5), gradients=True)


@pytest.mark.slow
def test_a_device_with_coarse_functions_is_allowed_its_own_error(monkeypatch):
    """A TPU's exp is not exact to float32's last bits."""

    def coarse(function):
        return lambda x: (y := function(x)) * (1 + 4e-5 * jnp.sin(1e4 * y))

    module = twin("minillm")
    model = bridge.from_torch(module)
    assert accuracy.function_error() == 0
    try:
        monkeypatch.setattr(jax.nn, "silu", coarse(jax.nn.silu))
        jax.clear_caches()
        assert not bridge.parity(model, module).ok
        monkeypatch.setattr(accuracy, "FUNCTIONS", [(coarse(jnp.exp), np.exp, (-8, 0))])
        accuracy.function_error.cache_clear()
        report = bridge.parity(model, module)
        assert report.ok and "such as exp, are off by" in " ".join(report.notes)
    finally:
        accuracy.function_error.cache_clear()
        jax.clear_caches()
