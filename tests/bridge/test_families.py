import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge._hints import Hints
from bridge._layouts.table import Table
from bridge._read.load import live_source, recognise
from minillm_jax import InputError, generate, train
from scripts.outside import packages
from tests.bridge.families import MIXTURES, MODELS, ONE_OF_EACH, member
from tests.pytorch import assert_same_tensors, logits_of, loss_of, torch
from tests.support import config, error, metrics, random_tokens, sharp_model

transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(2, 290)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_each_family_matches_transformers_and_comes_back(name):
    module = member(name)
    module.save_pretrained("theirs", max_shard_size="50KB")
    assert Path("theirs/model.safetensors.index.json").exists()
    expected, model = logits_of(module, TOKENS), bridge.load("theirs")
    assert error(model(TOKENS), expected) < 1e-5
    live = recognise(live_source(module), Hints())
    assert live.snapshot.config == model.config
    assert list(Table(live.layout, model.config).names) == list(dict(module.named_parameters()))
    bridge.convert("theirs", "ours", "jax")
    bridge.convert("ours", "back", "llama")
    back = transformers.AutoModelForCausalLM.from_pretrained("back", attn_implementation="eager")
    assert type(back) is type(module)
    assert_same_tensors(back.state_dict(), module.state_dict())
    assert error(logits_of(back, TOKENS), expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH + MIXTURES)
def test_the_cache_decodes_what_transformers_does_without_one(name):
    module, tokens = member(name), torch.as_tensor(TOKENS[:, :30]).long()
    for _ in range(30):  # Past every window, and past longrope's turning point.
        tokens = torch.cat([tokens, logits_of(module, tokens)[:, -1:].argmax(-1)], 1)
    found = generate(bridge.from_torch(module), TOKENS[:, :30], 30, top_k=1)[0]
    assert found.tolist() == tokens[:, 30:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_training_takes_pytorchs_steps(name):
    module, batches = member(name).train(), [random_tokens(2, 65, seed=n) for n in range(3)]
    recipe = {"lr": 1e-3, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0}
    train(
        model=bridge.from_torch(module),
        batches=batches.__getitem__,
        out="run",
        steps=3,
        weight_decay=0,
        **recipe,
    )
    optimizer, losses = torch.optim.Adam(module.parameters(), 1e-3, (0.9, 0.95)), []
    for batch in batches:
        optimizer.zero_grad()
        (loss := loss_of(module, batch[:, :-1], batch[:, 1:])).backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics("run"), losses, rtol=2e-5)
    assert error(bridge.load("run")(TOKENS), logits_of(module, TOKENS)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["longrope", "olmo2", "gemma2", "gemma3", "olmoe"])
def test_parity_passes_and_finds_a_wrong_option(name):
    module = member(name)
    model = bridge.from_torch(module)
    report = bridge.parity(model, module, seq_len=64)
    assert report.ok, report.finding
    other = type(model)(model.config.replace(residual_scale=1.01), weights=model.weights())
    assert not bridge.parity(other, module, seq_len=64).ok


def test_a_model_of_ours_finds_its_family_or_is_refused():
    model = sharp_model(config(windows=(16, 0), qk_norm=True))
    bridge.save(model, "out")
    module = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert type(module) is transformers.Qwen3ForCausalLM
    assert error(model(TOKENS), logits_of(module, TOKENS)) < 1e-5
    with pytest.raises(InputError, match=r"No family .* qk_norm, residual_scale"):
        bridge.save(sharp_model(config(qk_norm=True, residual_scale=0.5)), "mixed")


def test_gemma_3_with_vision_gives_its_text_model(caplog):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    whole = transformers.Gemma3Config(
        text_config=member("gemma3").config.to_dict(),
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    module = transformers.Gemma3ForConditionalGeneration(whole).eval()
    module.model.language_model.load_state_dict(member("gemma3").model.state_dict())
    module.save_pretrained("whole")
    for model in (bridge.load("whole"), bridge.from_torch(module)):
        assert error(model(TOKENS), logits_of(module, TOKENS)) < 1e-5
    assert "Only the text model" in caplog.text


IN_VERSION_4 = """
import json, sys, numpy, torch, transformers
assert transformers.__version__.startswith("4.")
for name in json.loads(sys.argv[1]):
    module = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    numpy.save(name, module(torch.tensor(numpy.load("tokens.npy")).long())[0].detach())
    module.save_pretrained(name + " again")
"""


@pytest.mark.peer
def test_transformers_4_computes_the_same_from_our_exports_and_we_from_its():
    np.save("tokens", TOKENS)
    models = {name: bridge.from_torch(member(name)) for name in MODELS}
    for name, model in models.items():
        bridge.save(model, name)
    subprocess.run(
        [sys.executable, "-c", IN_VERSION_4, json.dumps(list(MODELS))],
        env=os.environ | {"PYTHONPATH": packages("flax-twins")},
        check=True,
    )
    for name, model in models.items():
        assert error(model(TOKENS), np.load(f"{name}.npy")) < 1e-5, name
        assert error(bridge.load(f"{name} again")(TOKENS), np.load(f"{name}.npy")) < 1e-5, name
