"""Samples of each stored format, which every later release must open. Never record them again."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import bridge
from minillm_jax import InputError, train
from minillm_jax._checkpoint.dynamics_files import read_dynamics
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._io.paths import locate
from tests.support import ROOT, error, metrics, random_tokens

FROZEN = ROOT / "tests/frozen"


def expected(version, name):
    return json.loads((FROZEN / version / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", ["v1/run", "v1/model", "v2/run", "v3/run", "v4/run"])
def test_a_stored_model_gives_its_logits(name):
    logits = bridge.load(FROZEN / name)([[5, 6, 7, 8]])[0, -1, :16]
    assert error(logits, expected(name[:2], "logits")) < 1e-5


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_a_stored_run_resumes_in_its_own_order(version, minillm):
    shutil.copytree(FROZEN / version / "run", "run")
    for steps in (4, 6):  # The second time, it has been stored in the newest format.
        minillm(f"train --out run --steps {steps}")
    limit = 1e-3 if version == "v4" else 1e-5  # Muon rounds to bfloat16, and CPUs sum differently.
    np.testing.assert_allclose(metrics("run"), expected(version, "losses"), atol=limit)


def test_a_stored_run_of_lora_and_dpo_opens_and_resumes(minillm):
    logits = bridge.load(FROZEN / "v4/lora")([[5, 6, 7, 8]])[0, -1, :16]
    assert error(logits, expected("v4", "lora_logits")) < 1e-5
    shutil.copytree(FROZEN / "v4/lora", "run")
    assert open_prepared("run/tokens").train.tokens[:].tolist() == expected("v4", "pair_tokens")
    minillm("train --out run --steps 6")
    np.testing.assert_allclose(metrics("run"), expected("v4", "lora_losses"), atol=1e-5)


def test_stored_learning_dynamics_open():
    files = read_dynamics(locate(FROZEN / "v4/run"), 3)
    weight = files["weights"]["_forward_module.layers.1.attention.o_proj"]
    assert error(weight, bridge.load(FROZEN / "v4/run").weights()["layers.1.attention.out"]) == 0
    assert len(files) == 5


class Own(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.dropout = nnx.Embed(11, 4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, ids):
        return self.embed.attend(self.dropout(self.embed(ids)))


def own_run(out, steps):
    parts = {"model": Own(nnx.Rngs(0)), "optimizer": optax.adam(0.1)}
    train(batches=lambda step: random_tokens(2, 5, 11, step), out=out, steps=steps, **parts)


def test_a_stored_run_of_another_module_and_optimizer_resumes():
    shutil.copytree(FROZEN / "v2/own", "own")
    own_run("own", 6)
    np.testing.assert_allclose(metrics("own"), expected("v2", "own_losses"), atol=1e-5)


class Gated(nnx.Module):
    def __init__(self, inner, slope=0.5):
        self.inner, self.act, self.sizes = inner, partial(nnx.elu, alpha=slope), {"a": (1, 2.0)}

    def __call__(self, x):
        return self.act(self.inner(x))


def gated_run(out, steps, slope=0.5, **more):
    model = bridge.load(FROZEN / "v4/run")
    model.layers[0].ffn = Gated(model.layers[0].ffn, slope)
    train(model=model, out=out, steps=steps, **more)


def test_a_stored_fine_tune_knows_its_module_its_base_and_its_first_loss():
    shutil.copytree(FROZEN / "v5/run", "run")
    with pytest.raises(InputError, match=r"ffn.act was elu\(alpha=0.5\), now elu\(alpha=1\)"):
        gated_run("run", 6, slope=1)
    gated_run("run", 6)
    np.testing.assert_allclose(metrics("run"), expected("v5", "losses"), atol=1e-5)
    first = json.loads(Path("run/run.json").read_text())["first_val_loss"]
    assert first == expected("v5", "first_val_loss")


def test_a_stored_adapter_knows_its_base():
    logits = bridge.load(FROZEN / "v5/adapter", base=str(FROZEN / "v5/base"))([[5, 6, 7, 8]])
    assert error(logits[0, -1, :16], expected("v5", "adapter_logits")) < 1e-5
    with pytest.raises(InputError, match="trained on other weights"):
        bridge.load(FROZEN / "v5/adapter", base=str(FROZEN / "v3/run"))


@pytest.mark.slow
def test_a_stored_branch_with_experts_and_new_tokens_opens_and_resumes(minillm):
    logits = bridge.load(FROZEN / "v6/run")([[5, 6, 7, 260]])[0, -1, -16:]
    assert error(logits, expected("v6", "logits")) < 1e-5
    shutil.copytree(FROZEN / "v6/run", "run")
    minillm("train --out run --steps 8")
    np.testing.assert_allclose(metrics("run"), expected("v6", "losses"), atol=1e-5)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_store_gives_its_tokens(version):
    store = open_prepared(str(FROZEN / version / "store"))
    assert store.train.tokens[:].tolist() == expected(version, "tokens")
    assert store.tokenizer.decode(store.train.tokens[:][store.train.mask[:] > 0]) == " two"
    assert store.tokenizer.decode(store.validation.tokens[:]) == "three four"


def test_stored_shards_give_their_tokens():
    store = open_prepared(str(FROZEN / "v3/shards"))
    assert store.train.tokens[:].tolist() == expected("v3", "shard_tokens")


def test_the_first_releases_run_resumes_though_its_command_would_list_other_files(minillm):
    """Its folder has a README, a test split and a CSV file, all of which were learnt as text."""
    shutil.copytree(FROZEN / "v1-folder", ".", dirs_exist_ok=True)
    line = expected("v1-folder", "command")
    assert "give only: minillm train --out run" in minillm(f"{line} --steps 4", code=2).err
    shutil.copytree("run", "my run")
    assert "--out 'my run'" in minillm(f"{line} --steps 4 --out", "my run", code=2).err
    for steps in (4, 6):
        assert "Skipped" not in minillm(f"train --out run --steps {steps}").err
    np.testing.assert_allclose(metrics("run"), expected("v1-folder", "losses"), atol=1e-5)


@pytest.mark.slow
def test_a_translation_trains_and_goes_back(minillm):
    port, ids = FROZEN / "translation/1", random_tokens(1, 500, vocab=11)
    Path("data").mkdir()
    ids.astype(np.uint16).tofile("data/train.bin")
    module = f"--module {port}/model.py:build"
    flags = "--data data --seq-len 16 --batch-size 2 --steps 2 --remat full --lora-rank 2"
    minillm(f"train {module} --init {port}/weights {flags} --lr 0.01 --warmup-steps 0 --out run")
    for source, out in ((port / "weights", "first"), ("run", "tuned")):  # Each checks its outputs.
        minillm(f"convert {source} {out} {module} --to {port}/mapping.toml")
    first, tuned = (load_file(f"{x}/model.safetensors") for x in ("first", "tuned"))
    changed = {
        name.split(".")[-2] for name in first if not np.array_equal(first[name], tuned[name])
    }
    assert len(first) == 28 and changed == {"c_attn", "c_proj", "c_fc"}
