"""A mapping converts from a state dict or from files, straight into the port's shardings."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
from bridge._match.source import Source
from bridge._match.stored_names import stored_names
from examples.porting.original import Model, trained
from examples.porting.port import Port
from minillm_jax import InputError
from tests.ports import fused
from tests.ports.test_mapping_file import FROZEN
from tests.ports.test_match import SMALL, assert_same_params
from tests.pytorch import hugging_face, torch, twin
from tests.support import ROOT

from safetensors.torch import save_file  # isort: skip


@pytest.fixture
def module():
    return twin("pico", SMALL)


@pytest.fixture
def mapping():
    return bridge.load_mapping(FROZEN / "mapping.toml")


def in_shards(state, folder):
    Path(folder).mkdir()
    shard_of = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(state)}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in state.items() if shard_of[k] == shard}, f"{folder}/{shard}")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_source_gives_the_same_bits(module, mapping, dtype):
    state, expected = module.to(dtype).state_dict(), fused.params_of(module, SMALL)
    save_file(state | {"steps": torch.tensor(3)}, "one.safetensors")
    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    for source in (state, wrapped, Path("one.safetensors"), in_shards(state, "shards")):
        assert_same_params(mapping.to_jax(source, jax.eval_shape(lambda: expected)), expected)


def test_files_of_another_model_are_refused_by_name(module, mapping):
    state, into = module.state_dict(), fused.params_of(module, SMALL)
    with pytest.raises(InputError, match=r"no rule uses PyTorch's extra.*ignore_keys"):
        mapping.to_jax(state | {"extra": torch.ones(3)}, into)
    assert_same_params(
        mapping.to_jax(state | {"extra": torch.ones(3)}, into, ignore_keys=["extra"]), into
    )
    Path(in_shards(state, "other"), "config.json").write_text('{"attention_n_heads": 3}')
    with pytest.raises(InputError, match="attention_n_heads = 6, not 3"):
        mapping.to_jax("other", into)
    with pytest.raises(InputError, match=r"twice, under ema. and model."):
        mapping.to_jax({f"{x}.{k}": v for x in ("model", "ema") for k, v in state.items()}, into)
    Path("empty").mkdir()
    for source, words in (("absent", "nothing at"), ("empty", "no sets"), (3, "Expected a")):
        with pytest.raises(InputError, match=words):
            mapping.to_jax(source, into)


@pytest.mark.slow
def test_a_tied_head_and_the_command_which_needs_no_pytorch(minillm):
    module, ids = trained(), np.arange(128).reshape(2, 64)
    mapping = bridge.match(Port(nnx.Rngs(0)), module, ids)
    mapping.save("mapping.toml")
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    expected = mapping.to_jax(module)
    for lacking in (None, "wte.weight", "lm_head.weight"):
        assert_same_params(
            mapping.to_jax({k: v for k, v in state.items() if k != lacking}), expected
        )
    with pytest.raises(InputError, match=r"no rule uses PyTorch's lm_head.weight"):
        mapping.to_jax(state | {"lm_head.weight": Model().lm_head.weight})

    source, port = in_shards(state, "shards"), f"{ROOT}/examples/porting/port.py:Port"
    flags = f"--to jax --mapping mapping.toml --module {port}"
    script = (
        "from minillm_jax._cli.main import *; sys.exit(run(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, "convert", source, "run", *flags.split()], check=True
    )
    assert_same_params(bridge.load("run", into=Port(nnx.Rngs(1))), expected)
    minillm(f"convert {source} port.safetensors {flags}")
    original = f"{ROOT}/examples/porting/original.py:trained"
    minillm(f"parity port.safetensors --jax-module {port} --torch-module {original} --seq-len 16")
    assert "takes no --dtype" in minillm(f"convert {source} b {flags} --dtype float16", code=2).err
    minillm(f"convert {source} {source} {flags} --force", code=2)
    assert Path(source, "model-0.safetensors").exists()


def test_experts_that_transformers_stacks_as_it_loads_them_are_read_from_its_files():
    small, large = (
        hugging_face("mixtral", num_local_experts=n, num_hidden_layers=n // 2) for n in (4, 6)
    )
    large.save_pretrained("mixtral")
    state = large.state_dict()
    assert not state.keys() <= Source.of("mixtral").tensors.keys()
    mapping = bridge.load_mapping(FROZEN / "2/stored_as.toml")
    assert stored_names(small) == mapping._contents.stored_as
    expected = {name: tensor.numpy() for name, tensor in state.items()}
    assert_same_params(mapping.to_jax("mixtral", expected), expected)
