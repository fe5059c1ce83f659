"""PyTorch modules to test against. A test file that imports this is skipped without PyTorch."""

import pytest

pytest.importorskip("torch")

import torch

from bridge import twins
from bridge._layouts.registry import LAYOUTS
from scripts import originals
from scripts.record_golden import sharpen
from tests.support import config

torch.set_num_threads(1)

SHAPES = {
    "minillm": config(n_kv_heads=6),
    "pico": config(tie_embeddings=False, rope_theta=5e5, norm_eps=1e-5),
}


def fields(layout, shape=None):
    return LAYOUTS[layout]._config(shape or SHAPES[layout], {})


def original(layout, shape=None, seed=0):
    if not originals.FOLDER.exists():
        pytest.skip("The originals are not here; see docs/architecture.md.")
    return _sharp(originals.build(layout, fields(layout, shape)), seed)


def twin(layout, shape=None, seed=0):
    kind = twins.GPT if layout == "minillm" else twins.PicoDecoder
    return _sharp(kind(fields(layout, shape)), seed)


def original_or_twin(layout):
    return (original if originals.FOLDER.exists() else twin)(layout)


def hugging_face(family="llama", seed=0, **changes):
    import transformers

    usual = {
        "vocab_size": 97,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 300,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    stated = transformers.AutoConfig.for_model(family, **usual | changes)
    return _sharp(transformers.AutoModelForCausalLM.from_config(stated), seed)


def any_module(layout):
    return hugging_face() if layout == "llama" else original_or_twin(layout)


def logits_of(module, tokens):
    with torch.no_grad():
        output = module(torch.as_tensor(tokens).long())
    return getattr(output, "logits", output[0])


def loss_of(module, tokens, targets):
    logits = module(torch.as_tensor(tokens).long())[0]
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), torch.as_tensor(targets).long().flatten()
    )


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name


def _sharp(module, seed):
    sharpen(module, seed)
    return module.eval()
