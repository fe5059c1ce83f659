"""Mixtures of experts against transformers, which has their tensors in two layouts."""

import os
import subprocess
import sys

import numpy as np
import pytest

import bridge
from minillm_jax import InputError, train
from scripts.outside import packages
from tests.bridge.families import MIXTURES, edit_config, member
from tests.pytorch import assert_same_tensors, torch
from tests.support import (
    assert_same_bits,
    config,
    error,
    metrics,
    random_tokens,
    sharp_model,
    stored_state,
)

transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(3, 33)
RECIPE = {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_the_balancing_loss_and_every_gradient_are_transformers(name):
    module = member(name, router_aux_loss_coef=0.5)
    is_token = np.arange(32) < np.array([[32], [20], [5]])
    batch = TOKENS[:, :-1], TOKENS[:, 1:], is_token.astype(np.float32)
    layout = {"remat": "minimal", "scan_layers": True} if name == "olmoe" else {}
    model = bridge.from_torch(module)
    train(model=model, batches=[batch], out="run", steps=1, beta1=0, **RECIPE, **layout)

    ids, mask = torch.tensor(TOKENS).long(), torch.tensor(is_token)
    targets = ids[:, 1:].masked_fill(~mask, -100)
    found = module(
        ids[:, :-1], mask.long(), labels=targets, shift_labels=targets, output_router_logits=True
    )
    found.loss.backward()
    assert metrics("run", "balance_loss") == pytest.approx([found.aux_loss.item()], rel=1e-6)
    assert metrics("run") == pytest.approx([(found.loss - found.aux_loss / 2).item()], rel=1e-6)
    chosen = torch.stack(found.router_logits)[:, mask.flatten()].topk(
        model.config.experts_per_token
    )
    loads = [5 * np.bincount(x.flatten(), minlength=5) / x.numel() for x in chosen.indices]
    assert metrics("run", "max_expert_load") == pytest.approx([np.max(loads)])
    assert metrics("run", "expert_load/3") == pytest.approx([np.mean(loads, 0)[3]])
    for weight in module.parameters():
        weight.data = weight.grad
    state = stored_state("run")  # Without decay, the first moment is the gradient.
    for weight, gradient in bridge.from_torch(module).weights().items():
        assert error(state["mu", weight], gradient) < 2e-5, weight


@pytest.mark.parametrize("name", MIXTURES)
def test_a_file_of_stacked_experts_is_read_and_a_state_dict_fits(name):
    module = member(name)
    module.save_pretrained("each")
    module.save_pretrained("stacked", save_original_format=False)
    model = bridge.load("stacked")
    assert_same_bits(model.weights(), bridge.load("each").weights())
    assert_same_tensors(bridge.to_torch(model), module.state_dict())
    assert any(".experts.4." in key for key in bridge.to_torch(model, "transformers4"))


@pytest.mark.slow
def test_a_conversion_verifies_and_parity_trains(minillm):
    bridge.save(sharp_model(config(n_experts=5)), "ours", "jax")
    assert "agree" in minillm("convert ours theirs --to llama --verify").out
    minillm("parity theirs --seq-len 32 --train-steps 2")


def test_what_the_decoder_does_not_compute_is_refused():
    member("qwen3 moe", mlp_only_layers=[0]).save_pretrained("partly dense")
    with pytest.raises(InputError):
        bridge.load("partly dense")
    member("olmoe").save_pretrained("model")
    edit_config("model", drop=["model_type", "architectures"])
    with pytest.raises(InputError, match="has experts, and no model_type"):
        bridge.load("model")
    for shape, layout in ((config(n_experts=4), "pico"), (config(n_experts=4), "minillm")):
        with pytest.raises(InputError, match="n_experts is 4"):
            bridge.save(sharp_model(shape), "out", layout)
    for layout in ("llama", "gguf"):  # OLMoE's norms, in a dense model.
        with pytest.raises(InputError, match=r"qk_norm_across_heads|n_experts|norm_place"):
            bridge.save(sharp_model(config(qk_norm=True, qk_norm_across_heads=True)), "o", layout)


ONE_STEP_IN_VERSION_4 = """
import sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.")
ids = torch.tensor(numpy.load("tokens.npy")).long()
for name in sys.argv[1:]:
    module = transformers.AutoModelForCausalLM.from_pretrained(f"{name} there")
    optimizer = torch.optim.AdamW(module.parameters())
    optimizer.load_state_dict(torch.load(f"{name} there/optimizer.pt"))
    module(ids, labels=ids).loss.backward()
    optimizer.step()
    module.save_pretrained(f"{name} stepped")
    torch.save(optimizer.state_dict(), f"{name} stepped/optimizer.pt")
"""


@pytest.mark.peer
def test_adamws_state_goes_to_transformers_4_and_comes_back():
    np.save("tokens", TOKENS)
    options = {"batches": lambda _: TOKENS, "decay": "all", "router_aux_loss_coef": 0} | RECIPE
    for name in MIXTURES:
        train(model=bridge.from_torch(member(name)), out=name, steps=2, save_at=1, **options)
        bridge.convert(name, f"{name} there", "transformers4", with_optimizer=True, step=1)
    subprocess.run(
        [sys.executable, "-c", ONE_STEP_IN_VERSION_4, *MIXTURES],
        env=os.environ | {"PYTHONPATH": packages("flax-twins")},
        check=True,
    )
    for name in MIXTURES:
        bridge.convert(f"{name} stepped", f"{name} back", "jax", with_optimizer=True)
        found, expected = stored_state(f"{name} back"), stored_state(name)
        assert max(error(found[key], array) for key, array in expected.items()) < 1e-3
