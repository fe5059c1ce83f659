"""Conversions that need no PyTorch: what they refuse, and what they leave behind."""

import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import bridge
from bridge._files.safetensors import write_safetensors
from bridge._write import writing
from minillm_jax import Decoder
from minillm_jax._checkpoint.lazy_array import LazyArray
from tests.support import assert_same_bits, config, sharp_model

MODEL = sharp_model()
INDEX = Path("model/model.safetensors.index.json")


@pytest.fixture
def shard(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 50_000)
    bridge.save(MODEL, "model")
    return sorted(Path("model").glob("*.safetensors"))[1]


def test_shards_come_back_and_pytorch_is_never_imported(shard):
    program = (
        "import sys, bridge; bridge.convert('model', 'a', 'jax');"
        "bridge.convert('a', 'b', 'llama');"
        "bridge.convert('b', 'c', 'pico'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_same_bits(bridge.load("b").weights(), MODEL.weights())


def escape(shard):
    INDEX.write_text(INDEX.read_text().replace(shard.name, f"../{shard.name}"))
    shard.rename(shard.name)


FAULTS = {
    "truncated": lambda shard: shard.write_bytes(shard.read_bytes()[:-10]),
    "is missing": Path.unlink,
    "Git LFS pointer": lambda shard: shard.write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "outside its folder": escape,
    "no model.safetensors.index.json": lambda _: INDEX.unlink(),
    "not valid JSON": lambda _: Path("model/config.json").write_text("{"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_source_gets_its_cause_and_nothing_is_written(cause, shard, minillm):
    FAULTS[cause](shard)
    assert cause in minillm("convert model out --to jax", code=2).err
    assert not list(Path().glob("*out*"))


def test_deepspeed_shards_are_named(minillm):
    folder = Path("run/checkpoints/step_5/fabric_state/checkpoint")
    folder.mkdir(parents=True)
    (folder / "mp_rank_00_model_states.pt").touch()
    assert "DeepSpeed" in minillm("inspect run", code=2).err


def test_only_force_overwrites_and_never_the_source(shard, minillm):
    bridge.save(sharp_model(seed=1), "out", "jax")
    assert "--force" in minillm("convert model out --to jax", code=2).err
    assert_same_bits(bridge.load("out").weights(), sharp_model(seed=1).weights())
    minillm("convert model out --to jax --force")
    assert_same_bits(bridge.load("out").weights(), MODEL.weights())
    assert "the source" in minillm("convert model model --to jax --force", code=2).err


def test_an_interrupted_conversion_leaves_the_old_result_alone(shard, minillm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    bridge.save(sharp_model(seed=1), "out")
    monkeypatch.setattr(writing, "write_sidecars", interrupt)
    minillm("convert model out --to llama --force", code=130)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out"]
    assert_same_bits(bridge.load("out").weights(), sharp_model(seed=1).weights())


def test_nan_is_reported_and_overflow_refused(minillm):
    weights = MODEL.weights()
    bridge.save(Decoder(config(), weights=weights | {"norm": jnp.full(48, jnp.nan)}), "nan")
    assert "norm has 48 NaN" in minillm("convert nan out --to jax").err
    bridge.save(Decoder(config(), weights=weights | {"norm": jnp.full(48, 1e6)}), "large")
    assert (
        "too large for float16" in minillm("convert large x --to jax --dtype float16", code=2).err
    )


def test_a_transposed_array_is_written_by_its_values(tmp_path):
    array = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write_safetensors(tmp_path / "model.safetensors", {"x": LazyArray.of(array)})
    np.testing.assert_array_equal(load_file("model.safetensors")["x"], array)


def test_inspect_says_what_a_checkpoint_is(minillm):
    bridge.save(MODEL, "model", dtype="bfloat16")
    facts = json.loads(minillm("inspect model --json").out)
    assert (facts["layout"], facts["dtypes"]) == ("llama", {"bfloat16": 20})
    assert facts["bytes"] == 2 * facts["parameters"] == 2 * MODEL.num_params(non_embedding=False)
    assert facts["config"]["n_kv_heads"] == 2
    assert "n_kv_heads" in minillm("inspect model").out


def test_force_spares_the_checkpoints_inside_the_source(minillm):
    bridge.save(sharp_model(), "run", "jax")
    bridge.save(sharp_model(), "theirs/checkpoint-5")
    for paths in ("run run/checkpoints", "run run/checkpoints/0", "theirs theirs/checkpoint-5"):
        assert "source" in minillm(f"convert {paths} --to llama --force", code=2).err
    minillm("convert run run/export --to llama")
    assert_same_bits(bridge.load("run").weights(), bridge.load("theirs").weights())


def test_sigterm_leaves_no_unfinished_files():
    bridge.save(sharp_model(), "model")
    program = (
        "import signal; from bridge._write import writing; from minillm_jax._cli.main import main;"
        "writing.write_sidecars = lambda *_: signal.raise_signal(signal.SIGTERM); main()"
    )
    command = [sys.executable, "-c", program, "convert", "model", "new/out", "--to", "llama"]
    assert subprocess.run(command, check=False).returncode == 143
    assert not list(Path("new").iterdir())


def test_saving_without_a_tokenizer_says_so(caplog):
    bridge.save(sharp_model(), "model")
    assert "gets no tokenizer" in caplog.text
