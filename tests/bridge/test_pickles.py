"""Files as PyTorch trainers really save them."""

import argparse
import collections
import dataclasses
import json
import os
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import InputError
from tests.pytorch import SHAPES, assert_same_tensors, fields, hugging_face, torch, twin

MODULE = twin("minillm")
STATE, FIELDS = MODULE.state_dict(), fields("minillm")


def assert_loads(source, layout="minillm", **hints):
    model = bridge.load(source, **hints)
    assert model.config == SHAPES[layout]
    assert_same_tensors(bridge.to_torch(model, layout), twin(layout).state_dict())


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.", "module.", "model.", "module._orig_mod.model."]
)
@pytest.mark.parametrize("wrapper", ["model", "state_dict", "model_state_dict"])
def test_wrappers_and_prefixes(wrapper, prefix):
    torch.save({wrapper: prefixed(prefix, STATE), "config": FIELDS}, "ckpt.pt")
    assert_loads("ckpt.pt")


@pytest.mark.parametrize("form", ["dict", "namespace", "dataclass"])
@pytest.mark.parametrize("key", ["config", "cfg", "model_config", "model_args"])
def test_config_forms(key, form, monkeypatch):
    home = types.ModuleType("their_trainer")
    home.Config = dataclasses.make_dataclass("Config", list(FIELDS))
    home.Config.__module__ = home.__name__
    kind = {"dict": dict, "namespace": argparse.Namespace, "dataclass": home.Config}[form]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, home.__name__, home)
        torch.save({"model": STATE, key: kind(**FIELDS)}, "ckpt.pt")
    assert_loads("ckpt.pt")


@pytest.mark.parametrize("numpy_module", [b"numpy._core", b"numpy.core"])
def test_a_nanogpt_style_file_with_numpy_values(numpy_module, minillm):
    content = {
        "model": STATE,
        "config": {"batch_size": 12, "dropout": 0.5},
        "model_args": FIELDS | {"n_heads": np.int64(6)},
        "iter_num": np.int64(70),
        "best_val_loss": np.float32(1.5),
        "history": np.arange(3.0),
    }
    torch.save(content, "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("ckpt.pt", "w") as renamed:
        for name in new.namelist():
            renamed.writestr(name, new.read(name).replace(b"numpy._core", numpy_module))
    assert_loads("ckpt.pt")
    assert json.loads(minillm("inspect ckpt.pt --json").out)["step"] == 70


def test_a_bare_state_dict_takes_its_config_from_beside_it_or_from_flags(minillm):
    torch.save(STATE, "ckpt.pt")
    assert "--n-heads" in minillm("convert ckpt.pt out --to jax", code=2).err
    assert "--context-len" in minillm("convert ckpt.pt out --to jax --n-heads 6", code=2).err
    minillm("convert ckpt.pt out --to jax --n-heads 6 --context-len 300")
    assert_loads("out")
    Path("config.json").write_text(json.dumps(FIELDS), encoding="utf-8-sig")
    assert_loads("ckpt.pt")
    assert "n_heads is 6, not 3" in minillm("inspect ckpt.pt --n-heads 3", code=2).err


@pytest.mark.parametrize("left_out", ["embed.weight", "head.weight"])
def test_tied_safetensors_may_hold_either_copy(left_out):
    from safetensors.torch import save_file

    save_file({name: x for name, x in STATE.items() if name != left_out}, "tied.safetensors")
    assert_loads("tied.safetensors", n_heads=6, context_len=300)


@pytest.mark.parametrize("prefix", ["pico_decoder.", "pico.", ""])
def test_pico_folders_and_runs(prefix):
    from safetensors.torch import save_file

    for step, seed in ((900, 1), (1000, 0)):
        folder = Path(f"run/checkpoints/step_{step}")
        folder.mkdir(parents=True)
        save_file(
            prefixed(prefix, twin("pico", seed=seed).state_dict()), folder / "model.safetensors"
        )
        stated = fields("pico") | {"model_type": "pico", "a_forks_key": None}
        (folder / "config.json").write_text(json.dumps(stated))
        (folder / "pico_hf.py").write_text("raise SystemExit('imported')")
    assert_loads("run", "pico")
    Path("run/checkpoints/latest").symlink_to("step_1000")
    for source in ("run", "run/checkpoints/latest", "run/checkpoints/step_1000/model.safetensors"):
        assert_loads(source, "pico")


def test_picos_null_kv_heads_are_read_but_never_written():
    shape = SHAPES["pico"].replace(n_kv_heads=6)
    stated = fields("pico", shape) | {"attention_n_kv_heads": None}
    torch.save({"model": twin("pico", shape).state_dict(), "config": stated}, "ckpt.pt")
    bridge.convert("ckpt.pt", "out", "pico")
    assert json.loads(Path("out/config.json").read_text())["attention_n_kv_heads"] == 6


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_opening_a_file_runs_nothing():
    import shutil

    Path("original").touch()
    torch.save({"model": STATE, "x": Calls(os.mkdir, "made")}, "refused.pt")
    with pytest.raises(InputError, match="asks to run"):
        bridge.load("refused.pt")
    torch.save(
        {"model": STATE, "cfg": FIELDS, "x": Calls(shutil.copy, "original", "made")}, "ok.pt"
    )
    assert_loads("ok.pt")
    assert not Path("made").exists()


def test_unusable_pickles_say_why(minillm):
    torch.save({"model": STATE, "config": FIELDS}, "whole.pt")
    Path("cut.pt").write_bytes(Path("whole.pt").read_bytes()[:9000])
    assert "truncated" in minillm("inspect cut.pt", code=2).err
    torch.save(torch.nn.Linear(2, 2), "module.pt")
    assert "save model.state_dict()" in minillm("inspect module.pt", code=2).err
    torch.save({name: x.to(torch.int8) for name, x in STATE.items()}, "int8.pt")
    assert "Quantised" in minillm("inspect int8.pt", code=2).err


def test_whatever_else_a_trainer_saved_is_passed_over():
    optimizer = torch.optim.AdamW(MODULE.parameters())
    extras = {
        "history": collections.defaultdict(list, loss=[1.0]),
        "recent": collections.deque([1.0, 2.0], maxlen=5),
        "epochs": range(3),
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
    }
    for name, extra in extras.items():
        torch.save({"model": STATE, "config": FIELDS, name: extra}, f"{name}.pt")
        assert_loads(f"{name}.pt")


def test_a_trainers_config_is_not_taken_for_the_models(minillm):
    flags = "--n-heads 6 --context-len 64"
    torch.save({"model": hugging_face().state_dict(), "config": {"lr": 1e-3}}, "llama.pt")
    assert "--rope-theta" in minillm(f"inspect llama.pt {flags}", code=2).err
    torch.save({"model": twin("pico").state_dict(), "config": {"lr": 1e-3}}, "pico.pt")
    assert "rope_theta, so it is taken to be 10000" in minillm(f"inspect pico.pt {flags}").err


def test_a_forks_theta_is_read_and_verified(minillm):
    torch.save({"model": STATE, "config": FIELDS | {"rope_theta": 5e5, "norm_eps": 0.1}}, "fork.pt")
    minillm("convert fork.pt out --to jax --verify")
    assert bridge.load("out").config.rope_theta == 5e5


def test_an_optimizer_of_another_step_is_reported(minillm):
    torch.save({"model": STATE, "config": FIELDS, "step": 2}, "best.pt")
    torch.save(torch.optim.AdamW(MODULE.parameters()).state_dict(), "optimizer.pt")
    err = minillm("convert best.pt out --to jax --with-optimizer").err
    assert "of step 2, but the optimizer has taken 0" in err


def test_a_scheduler_that_is_only_named_is_not_carried(minillm):
    state = torch.optim.AdamW(MODULE.parameters()).state_dict()
    content = {"model": STATE, "config": FIELDS, "optimizer": state, "lr_scheduler": "cosine"}
    torch.save(content, "ckpt.pt")
    assert "rate is held" in minillm("convert ckpt.pt out --to jax --with-optimizer").err
