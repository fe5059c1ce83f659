"""Meta's, llama2.c's, litgpt's, and one that a user defines."""

import dataclasses
import importlib
import json
import shutil
import sys
import types
from pathlib import Path

import pytest

import bridge
from minillm_jax import InputError, RopeScaling
from scripts.outside import packages
from tests.bridge.families import member
from tests.pytorch import assert_same_tensors, logits_of, torch, twin
from tests.support import ROOT, assert_same_bits, config, error, random_tokens, sharp_model

TOKENS = random_tokens(2, 100)
AS_METAS = {
    "embedding_proj": "tok_embeddings",
    "de_tok_embeddings": "output",
    "output_norm": "norm",
    "swiglu_norm": "ffn_norm",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    **{f"swiglu.w_{n}": f"feed_forward.w{m}" for n, m in ((0, 1), (1, 3), (2, 2))},
}
PARAMS = {"dim": 48, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "multiple_of": 32}


def metas(**changes):
    """Pico computes what Meta's code does, with the same pairs, so only its names are changed."""
    module = twin("pico", config(tie_embeddings=False, ffn_dim=128, norm_eps=1e-5, **changes))
    state = module.state_dict()
    for old, new in AS_METAS.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return module, state


def write_metas(state, shards=1, embedding_axis=0, **params):
    Path("meta").mkdir()
    for shard in range(shards):
        part = {"rope.freqs": torch.ones(4)}
        for name, x in state.items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            part[name] = x if x.ndim == 1 else x.chunk(shards, axis)[shard].clone()
        torch.save(part, f"meta/consolidated.{shard:02}.pth")
    stated = PARAMS | {"norm_eps": 1e-5, "vocab_size": -1} | params
    Path("meta/params.json").write_text(json.dumps(stated))


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.slow
def test_metas_checkpoints_come_in_and_go_back(shards, embedding_axis, minillm):
    module, state = metas(vocab_size=98, rope_theta=5e5)
    write_metas(state, shards, embedding_axis, rope_theta=5e5)
    assert error(bridge.load("meta")(TOKENS), logits_of(module, TOKENS)) < 1e-5
    assert json.loads(minillm("inspect meta --json").out)["layout"] == "meta"
    minillm("convert meta back --to meta --verify")
    assert_same_tensors(torch.load("back/consolidated.00.pth", mmap=True), state)
    assert bridge.load("back").config == bridge.load("meta").config


def test_a_missing_shard_is_named():
    write_metas(metas(vocab_size=98)[1], 2)
    Path("meta/consolidated.01.pth").unlink()
    with pytest.raises(InputError, match=r"consolidated\.01\.pth"):
        bridge.load("meta")


def test_metas_scaled_rope_has_a_factor_that_no_key_tells():
    write_metas(metas()[1], use_scaled_rope=True)
    with pytest.raises(InputError, match="Give --rope-factor"):
        bridge.load("meta")
    model = bridge.load("meta", rope_factor=32)
    assert model.config.rope_scaling == RopeScaling(kind="llama3", factor=32)
    with pytest.raises(InputError, match="rope_scaling"):
        bridge.save(model, "back", "meta")


def test_llama2cs_checkpoints_come_in_and_go_back(minillm):
    module, state = metas()
    with torch.no_grad():
        state["output.weight"].copy_(state["tok_embeddings.weight"])
    arguments = PARAMS | {"vocab_size": 97, "max_seq_len": 128, "dropout": 0.0}
    saved = {f"_orig_mod.{name}": tensor for name, tensor in state.items()}
    trainers = {"batch_size": 64, "dim": 48, "n_heads": 6, "vocab_source": "llama2"}
    torch.save({"model": saved, "model_args": arguments, "config": trainers}, "ckpt.pt")
    outcome = minillm("inspect ckpt.pt --json")
    assert json.loads(outcome.out)["layout"] == "llama2c" and not outcome.err
    assert error(bridge.load("ckpt.pt")(TOKENS), logits_of(module, TOKENS)) < 1e-5
    minillm("convert ckpt.pt back.pt --to llama2c")
    back = torch.load("back.pt")
    assert_same_tensors(back["model"], state)
    assert back["model_args"] == arguments | {"multiple_of": 128}
    with pytest.raises(InputError, match="rope_theta is 500000"):
        bridge.save(sharp_model(config(rope_theta=5e5, norm_eps=1e-5)), "other.pt", "llama2c")


def test_detection_that_is_not_certain_says_so(caplog):
    torch.save(metas()[1], "bare.pt")
    bridge.load("bare.pt", n_heads=6)
    assert "could be in the meta or the llama2c layout" in caplog.text
    caplog.clear()
    bridge.load("bare.pt", n_heads=6, layout="meta")
    assert "could be" not in caplog.text


@pytest.fixture
def litgpt(monkeypatch):
    """Its model and its config, without the trainer that its package imports."""
    for name in ("litgpt", "litgpt.scripts", "litgpt.scripts.convert_hf_checkpoint"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["litgpt"].__path__ = [f"{packages('litgpt')}/litgpt"]
    sys.modules["litgpt.scripts.convert_hf_checkpoint"].qkv_reassemble = None
    yield importlib.import_module("litgpt.model")
    del sys.modules["litgpt.model"], sys.modules["litgpt.config"]


@pytest.mark.peer
@pytest.mark.parametrize(
    "name", ["tied", "llama3", "linear", "mistral", "qwen2", "qwen3", "olmo2", "gemma2", "gemma3"]
)
def test_litgpt_runs_what_we_write_and_we_read_what_it_writes(name, litgpt):
    import yaml

    model = bridge.from_torch(member(name))
    bridge.save(model, "ours", "litgpt")
    module = litgpt.GPT(litgpt.Config.from_file("ours/model_config.yaml")).eval()
    module.load_state_dict(torch.load("ours/lit_model.pth"), strict=True)
    assert error(model(TOKENS), module(torch.as_tensor(TOKENS).long())) < 1e-5
    Path("theirs").mkdir()
    torch.save({"model": module.state_dict()}, "theirs/lit_model.pth")
    Path("theirs/model_config.yaml").write_text(yaml.dump(dataclasses.asdict(module.config)))
    for again in (bridge.load("theirs"), bridge.from_torch(module)):
        assert error(again(TOKENS), model(TOKENS)) < 1e-6


def test_litgpts_older_files_go_by_kv_head():
    model = sharp_model(config(tie_embeddings=False))
    bridge.save(model, "old", "litgpt")
    state = torch.load("old/lit_model.pth")
    for name in [name for name in state if ".qkv." in name]:
        parts = [part.chunk(2) for part in state.pop(name).split([48, 16, 16])]
        state[name.replace("qkv", "attn")] = torch.cat([x[n] for n in range(2) for x in parts])
    torch.save(state, "old/lit_model.pth")
    assert_same_bits(bridge.load("old").weights(), model.weights())


def test_a_users_layout_serves_every_function_and_command(minillm):
    shutil.copy(ROOT / "examples/own_layout.py", ".")
    model, layout = sharp_model(), "own_layout.py:MY_LAYOUT"
    bridge.save(model, "ours", "jax")
    minillm(f"convert ours theirs --to {layout} --verify")
    minillm(f"convert ours theirs --to {layout} --force")
    assert "see bridge.Layout" in minillm("inspect theirs", code=2).err
    minillm(f"convert theirs back --to jax --layout {layout}")
    assert_same_bits(bridge.load("back").weights(), model.weights())
    assert bridge.load("theirs", layout=layout).config == model.config
    assert bridge.to_torch(model, layout)["h.1.attn.wqkv.weight"].shape == (80, 48)
    with pytest.raises(InputError, match="qk_norm is True"):
        bridge.save(sharp_model(config(qk_norm=True)), "other", layout)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer": {"w": "attention.query"}}, "attention.query"),
        ({"layer": {"w": "attention.q"}}, "no tensor for attention.k"),
        ({"keys": {"width": "dim"}}, "width"),
        ({"harmless": "name"}, "a tuple"),
    ],
)
def test_a_faulty_layout_is_refused_as_it_is_made(changes, named):
    from examples.own_layout import MY_LAYOUT

    with pytest.raises(InputError, match=named):
        dataclasses.replace(MY_LAYOUT, **changes)
