import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

import bridge
from bridge._layouts.probe_texts import PROBES
from bridge._write.gguf.vocabulary import LLAMA3S_SPLIT
from minillm_jax import InputError, RopeScaling, generate
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._data.text.tokenizer_classes import QWENS_SPLIT
from scripts import outside
from tests.bridge.vocabularies import byte_level, sentencepiece, split_by
from tests.support import TEXT, TINY, config, error, sharp_model

SIZES = {"vocab_size": 512, "d_model": 64, "n_heads": 4, "context_len": 256}
GEMMA = {"norm_place": "both", "norm_offset": True, "activation": "gelu_tanh"}
GEMMA |= {"embedding_scale": 8.0, "logit_cap": 3.0}
FACTORS = {"short_factors": (1.0, 1.5) * 4, "long_factors": (2.0, 9.0) * 4}
SHAPES = {
    "llama": {"tie_embeddings": False, "head_dim": 32, "rope_theta": 500},
    "llama linear": {"rope_scaling": RopeScaling(kind="linear", factor=4)},
    "llama llama3": {"rope_scaling": RopeScaling(kind="llama3", factor=8, original_context_len=64)},
    "llama longrope": {
        "rope_scaling": RopeScaling(kind="longrope", factor=4, original_context_len=32, **FACTORS)
    },
    "qwen2": {
        "qkv_bias": True,
        "rope_scaling": RopeScaling(kind="yarn", factor=4, original_context_len=64),
    },
    "qwen3": {"qk_norm": True},
    "smollm3": {"n_layers": 4, "rope_layers": (True, True, True, False)},
    "olmo2": {"norm_place": "after", "qk_norm": True, "qk_norm_across_heads": True},
    "granite": {"attention_scale": 0.1, "embedding_scale": 12, "residual_scale": 0.3}
    | {"logit_divisor": 8},
    "gemma2": GEMMA | {"windows": (16, 0), "attention_cap": 2.0},
    "gemma3": GEMMA
    | {"n_layers": 6, "windows": (16,) * 5 + (0,), "qk_norm": True, "window_rope_theta": 100.0}
    | {"rope_scaling": RopeScaling(kind="linear", factor=8)},
    "llama with experts": {"n_experts": 5},
    "qwen3moe": {"n_experts": 5, "qk_norm": True},
    "olmoe": {"n_experts": 5, "experts_per_token": 3, "norm_topk_prob": False}
    | {"qk_norm": True, "qk_norm_across_heads": True, "n_kv_heads": 4},
}
EXACTLY = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256"]


@pytest.fixture
def llama_cpp():
    folder = outside.llama_cpp() or pytest.skip("It needs LLAMA_CPP, or micromamba to get it.")

    def run(program, text, *arguments):
        command = [folder / f"llama-{program}", "-m", "model.gguf", "--no-escape", "-p", text]
        done = subprocess.run([*command, *arguments], capture_output=True, input=b"", check=False)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode(errors="replace")

    return run


def assert_same_ids(llama_cpp, tokenizer, texts=()):
    special = "".join(token.content + "a " for token in list(tokenizer.added.values())[:20])
    for text in texts or (TEXT, " ".join(PROBES) + special):
        found = json.loads(llama_cpp("tokenize", text, "--ids", "--log-disable"))
        assert found == tokenizer.backend.encode(text).ids


def last_logits(llama_cpp, text):
    llama_cpp("debug", text, "--save-logits", *EXACTLY)
    return np.fromfile("data/llamacpp-model.bin", np.float32)


def assert_same_greedy_text(llama_cpp, source, prompt, count):
    tokenizer = Tokenizer.open(source)
    ours = generate(bridge.load(source), [tokenizer.encode(prompt)], count, top_k=1)[0][0]
    options = ["-n", str(count), "--temp", "0", "-no-cnv", "--no-display-prompt", "--ignore-eos"]
    # On a busy machine it sometimes exits before its logging thread has printed everything.
    tries = (llama_cpp("completion", prompt, *options, *EXACTLY) for _ in range(5))
    found = next(text for text in tries if text.endswith("\n\n"))
    assert found.removesuffix("\n\n") == tokenizer.decode(ours)


@pytest.mark.peer
@pytest.mark.parametrize("name", SHAPES)
def test_llama_cpp_gives_our_logits(name, llama_cpp):
    model, tokenizer = sharp_model(config(**SIZES | SHAPES[name])), byte_level("words")
    bridge.save(model, "model.gguf", "gguf", tokenizer="words")
    assert gguf.GGUFReader("model.gguf").fields["general.architecture"].contents() in name
    expected = model([tokenizer.encode(TEXT[:300])])[0, -1]
    # llama.cpp looks its GELU up in a table of float16.
    assert error(last_logits(llama_cpp, TEXT[:300]), expected) < (5e-3 if "gemma" in name else 2e-5)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("dtype", "kind", "limit"),
    [("float16", "F16", 3e-3), ("bfloat16", "BF16", 2e-2), ("q8_0", "Q8_0", 5e-2)],
)
def test_each_dtype_is_stored_and_runs(dtype, kind, limit, llama_cpp, minillm):
    model, tokenizer = sharp_model(config(**SIZES, n_experts=2)), byte_level("words")
    bridge.save(model, "ours", "jax", tokenizer="words")
    minillm(f"convert ours model.gguf --to gguf --dtype {dtype}")
    kinds = {(len(x.shape), x.tensor_type.name) for x in gguf.GGUFReader("model.gguf").tensors}
    assert kinds == {(1, "F32"), (2, kind), (3, kind), (2, "F32")}  # The last is the router.
    expected = model([tokenizer.encode(TEXT[:300])])[0, -1]
    assert error(last_logits(llama_cpp, TEXT[:300]), expected) < limit


@pytest.mark.peer
@pytest.mark.parametrize(
    "make",
    [
        lambda to: byte_level(to, pre_tokenizers.Digits(individual_digits=True)),
        lambda to: byte_level(to, split_by(LLAMA3S_SPLIT), ignore_merges=True),
        lambda to: byte_level(to, split_by(LLAMA3S_SPLIT)),
        lambda to: byte_level(to, split_by(QWENS_SPLIT)),
        sentencepiece,
        lambda to: sentencepiece(to, prefix=False),
    ],
)
def test_llama_cpp_gives_our_ids(make, llama_cpp):
    tokenizer = make("words")
    bridge.save(sharp_model(config(**SIZES)), "model.gguf", "gguf", tokenizer="words")
    assert_same_ids(llama_cpp, tokenizer)


@pytest.mark.peer
def test_llamas_tokenizer_as_transformers_5_saves_it_and_gemmas_runs(llama_cpp, caplog):
    backend = sentencepiece("words").backend
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.save("words/tokenizer.json")
    bridge.save(sharp_model(config(**SIZES)), "model.gguf", "gguf", tokenizer="words")
    assert_same_ids(llama_cpp, Tokenizer.open("words"), [TEXT[:2000].strip()])
    assert "puts a space at the start" in caplog.text

    spec = json.loads(sentencepiece("gemma", prefix=False).backend.to_str())
    ids, merges = spec["model"]["vocab"], spec["model"]["merges"]
    sizes = [(a, b) for a in range(4, 0, -1) for b in range(5 - a, 0, -1)]  # In Gemma 3's order.
    spec["model"]["merges"] = [[x * a, x * b] for a, b in sizes for x in "\n▁"]
    spec["model"]["merges"] += [pair for pair in merges if "".join(pair).strip("▁")]
    for run in (runs := [x * n for x in "\n▁" for n in range(1, 6) if x * n != "▁"]):
        ids.setdefault(run, len(ids))
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    long_runs = [token for token in ids if len(token) > 5 and not token.strip("▁")]
    backend.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in runs + long_runs])
    backend.save("gemma/tokenizer.json")
    bridge.save(sharp_model(config(**SIZES)), "model.gguf", "gguf", tokenizer="gemma", force=True)
    assert_same_ids(
        llama_cpp, Tokenizer.open("gemma"), ["".join(f"a{' ' * n}the\n\n" for n in range(6))]
    )


@pytest.mark.peer
def test_a_model_trained_here_writes_the_same_text_there(llama_cpp, minillm, corpus):
    minillm(f"train {TINY} --data {corpus} --out run --steps 400 --lr 1e-2")
    minillm("convert run model.gguf --to gguf")
    assert_same_ids(llama_cpp, Tokenizer.open("run"))
    assert_same_greedy_text(llama_cpp, "run", "The value", 20)


@pytest.mark.hub
@pytest.mark.peer
def test_smollm2_writes_the_same_text_there(llama_cpp):
    name = "HuggingFaceTB/SmolLM2-135M"
    bridge.convert(name, "model.gguf", "gguf", dtype="float32")
    assert_same_ids(llama_cpp, Tokenizer.open(name))
    assert_same_greedy_text(llama_cpp, name, "In 1969, the first", 48)


def test_the_template_and_the_end_of_its_turns_go_along(minillm):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<think>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    tokenizer = byte_level("words", chat_template=template)
    bridge.save(sharp_model(config(vocab_size=512)), "ours", "jax", tokenizer="words")
    assert "with 48 stay" in minillm("convert ours model.gguf --to gguf --dtype Q8_0").err
    minillm("convert ours model.gguf --to gguf --force")
    stored = {key: x.contents() for key, x in gguf.GGUFReader("model.gguf").fields.items()}
    assert stored["tokenizer.chat_template"] == template
    assert [stored["tokenizer.ggml.eot_token_id"]] == tokenizer.encode("<think>")


@pytest.mark.parametrize(
    ("tokenizer", "shape", "named"),
    [
        ({"normalizer": normalizers.Lowercase()}, {}, "Lowercase"),
        ({"spaced": True}, {}, "a space before"),
        ({"ignore_merges": True}, {}, "a split that it lacks"),
        ({}, {"rope_dim": 4}, "rope_dim 0, not 4"),
        ({}, {"vocab_size": 400}, "it has 500 tokens, and the model 400"),
        (None, {}, "give --tokenizer"),
    ],
)
def test_what_llama_cpp_would_do_otherwise_is_refused(tokenizer, shape, named):
    words = None if tokenizer is None else byte_level("words", **tokenizer) and "words"
    with pytest.raises(InputError, match=named):
        bridge.save(sharp_model(config(**SIZES | shape)), "model.gguf", "gguf", tokenizer=words)
    assert not Path("model.gguf").exists()
