"""A dozen unlike architectures. `scripts/benchmark translate-families` has the rest."""

import re
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import bridge  # noqa: E402
from bridge import twins  # noqa: E402
from scripts import originals  # noqa: E402
from scripts.tiny_models import tiny  # noqa: E402
from scripts.write_translated_example import EXAMPLE, module  # noqa: E402
from tests.support import error, random_tokens  # noqa: E402
from tests.translate.support import distance, floats, text_of  # noqa: E402

pytestmark = pytest.mark.slow
HAS = {
    "llama": ["for layer in self.layers:", "NUM_KEY_VALUE_HEADS * HEAD_DIM", "def rotate_half("],
    "gpt2": [
        "self.c_attn = nnx.Linear(N_EMBD, 3 * N_EMBD",
        "wte.attend(",
        "nnx.Dropout(EMBD_PDROP",
    ],
    "gemma2": ["cap=ATTN_LOGIT_SOFTCAPPING", "window=SLIDING_WINDOW", "window=None"],
    "mixtral": ["jax.lax.ragged_dot(", "jnp.bincount("],
    "mamba": ["jax.lax.scan("],
    "rwkv": ["jax.lax.scan("],
    "qwen3_next": ["jax.lax.scan(", "solve_triangular("],
    "bloom": ["class BloomGelu("],
}


def passes_ruff(folder):
    for command in ("check --select E,F,W,I,B,UP,ANN", "format --check"):
        line = f"-m ruff {command} --isolated --line-length 100 {folder}"
        subprocess.run([sys.executable, *line.split()], check=True)


@pytest.mark.parametrize("kind", HAS)
def test_a_language_model(kind):
    model = tiny(kind)
    port, text = bridge.translate(model, out="port"), text_of("port")
    assert distance(port, model, random_tokens(5, 70)) < 1e-5
    assert [x for x in HAS[kind] if x not in text] == []
    assert not re.search(r"class \w+[a-z][0-9]\(|\.astype\(jnp.float32\)\.astype|\* 1\.0\b", text)
    assert kind != "llama" or len(text.splitlines()) < 160
    passes_ruff("port")


def test_an_encoder_with_padding():
    config = transformers.BertConfig(
        vocab_size=97,
        hidden_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=40,
    )
    model, ids = transformers.BertModel(config).eval(), random_tokens(3, 11)
    mask = (np.arange(11) < np.array([[11], [4], [7]])).astype(np.int32)
    found = bridge.translate(model, out="port")(ids, mask, token_type_ids=ids % 2)
    expected = model(*map(torch.tensor, (ids, mask, ids % 2)))
    assert max(error(found[name], expected[name]) for name in expected) < 1e-5
    assert "attention_mask[:, None, None]" in text_of("port")
    passes_ruff("port")


def test_an_encoder_and_a_decoder():
    config = transformers.T5Config(
        vocab_size=97, d_model=24, d_kv=8, d_ff=40, num_layers=2, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    inputs = {"input_ids": random_tokens(2, 9), "decoder_input_ids": random_tokens(2, 9, seed=1)}
    port = bridge.translate(model, inputs, out="port")
    other = {"input_ids": random_tokens(1, 150), "decoder_input_ids": random_tokens(1, 4)}
    assert (
        error(port(**other), model(**{k: torch.tensor(x) for k, x in other.items()}).logits) < 1e-5
    )
    passes_ruff("port")


def test_a_convolutional_network():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    model = transformers.ResNetForImageClassification(config).eval()
    port = bridge.translate(model, floats(2, 3, 32, 32), out="port")
    assert distance(port, model, floats(1, 3, 45, 21)) < 1e-5
    passes_ruff("port")


@pytest.mark.parametrize("layout", ["minillm", "pico"])
def test_the_originals(layout):
    fields = {"vocab_size": 97, "d_model": 48, "n_layers": 2}
    if layout == "minillm":
        fields |= {"context_len": 300, "n_heads": 6, "ffn_mult": 2.0}
        fields |= {"dropout": 0.1, "tie_embeddings": True}
    else:
        fields |= {"max_seq_len": 300, "attention_n_heads": 6, "attention_n_kv_heads": 2}
        fields |= {"activation_hidden_dim": 64, "norm_eps": 1e-6, "position_emb_theta": 1e4}
        fields |= {"batch_size": 2}
    twin = {"minillm": twins.GPT, "pico": twins.PicoDecoder}[layout]
    model = (originals.build(layout, fields) if originals.FOLDER.exists() else twin(fields)).eval()
    assert distance(bridge.translate(model, out="port"), model, random_tokens(1, 300)) < 1e-5
    assert "is_causal=True" in text_of("port") and "table(" not in text_of("port")


def test_the_example_is_what_translate_writes():
    bridge.translate(module(), out="port")
    assert text_of("port") == EXAMPLE.read_text(), "Run python -m scripts.write_translated_example"
