import json

import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from minillm_jax import InputError, RopeScaling
from tests.pytorch import (
    SHAPES,
    any_module,
    assert_same_tensors,
    logits_of,
    original,
    torch,
    twin,
)
from tests.support import assert_same_bits, config, error, random_tokens, sharp_model

LAYOUTS = ["minillm", "pico", "llama"]
TOKENS = random_tokens(2, 290)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_module_comes_back_bit_for_bit_through_files(layout, dtype):
    module = any_module(layout)
    module = {"float32": module.float, "bfloat16": module.bfloat16, "float16": module.half}[dtype]()
    bridge.save(bridge.from_torch(module, dtype=dtype), "first.pt", layout)
    bridge.convert("first.pt", "ours", "jax")
    bridge.convert("ours", "second.pt", layout)
    state = bridge.to_torch(bridge.load("second.pt", dtype=dtype), layout)
    assert_same_tensors(state, module.state_dict())
    module.load_state_dict(state, strict=True)
    assert bridge.load("second.pt").embed.dtype == jnp.float32


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_memory_is_shared_either_way(layout):
    module = any_module(layout)
    model = bridge.from_torch(module)
    before = {name: np.array(weight) for name, weight in model.weights().items()}
    for tensor in [*module.state_dict().values(), *bridge.to_torch(model, layout).values()]:
        tensor.zero_()
    assert_same_bits(model.weights(), before)


@pytest.mark.parametrize("layout", ["minillm", "pico"])
def test_the_originals_become_plain_llama(layout):
    import transformers

    module = original(layout)
    bridge.save(bridge.from_torch(module), "out", "llama")
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True
    )
    assert type(loaded) is transformers.LlamaForCausalLM and not any(found.values())
    assert error(logits_of(loaded, TOKENS), logits_of(module, TOKENS)) < 1e-5


def test_minillm_gets_repeated_kv_heads_and_a_padded_width(caplog):
    model = sharp_model(config(ffn_dim=100))
    bridge.save(model, "model.pt", "minillm")
    assert "repeats the 2 KV heads to 6" in caplog.text and "from 100 to 128" in caplog.text
    saved = torch.load("model.pt", weights_only=True)
    assert list(saved) == ["model", "config"] and len(saved["config"]) == 8
    module = original("minillm", config(n_kv_heads=6, ffn_dim=128))
    type(module)(type(module.cfg)(**saved["config"])).load_state_dict(saved["model"], strict=True)
    module.load_state_dict(saved["model"], strict=True)
    assert error(logits_of(module, TOKENS), model(TOKENS)) < 1e-5


def test_every_width_survives_minillms_ffn_mult():
    from bridge._layouts.minillm import MINILLM
    from minillm_jax._model.config import minillm_ffn_dim

    for width in range(12, 600, 12):
        for ffn_dim in range(64, 2048, 64):
            stated = MINILLM._config(config(d_model=width, ffn_dim=ffn_dim), {})
            assert minillm_ffn_dim(width, stated["ffn_mult"]) == ffn_dim


def test_pico_gets_a_copy_of_a_tied_head():
    model = sharp_model(SHAPES["pico"].replace(tie_embeddings=True))
    module = original("pico")
    module.load_state_dict(bridge.to_torch(model, "pico"), strict=True)
    assert error(logits_of(module, TOKENS), model(TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("layout", "changes", "named"),
    [
        ("minillm", {"rope_theta": 5e5}, "rope_theta is 500000"),
        ("minillm", {"norm_eps": 1e-5}, "norm_eps"),
        ("pico", {"head_dim": 16}, "head_dim is 16"),
        ("pico", {"qkv_bias": True}, "qkv_bias"),
        ("pico", {"rope_scaling": RopeScaling(kind="linear", factor=2)}, "rope_scaling"),
        ("llama", {"qkv_bias": True, "qk_norm": True}, "qkv_bias, qk_norm"),
    ],
)
def test_a_setting_that_a_layout_cannot_hold_is_named(layout, changes, named, tmp_path):
    with pytest.raises(InputError, match=named):
        bridge.save(sharp_model(config(**changes)), "out", layout)
    assert not list(tmp_path.iterdir())


def test_a_pico_export_opens_and_generates_in_transformers(tmp_path):
    import transformers

    from minillm_jax import generate

    model = sharp_model(SHAPES["pico"])
    bridge.save(model, "out", "pico")
    assert json.loads((tmp_path / "out/config.json").read_text())["attention_n_kv_heads"] == 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert error(logits_of(loaded, TOKENS), model(TOKENS)) < 1e-5
    prompts = torch.tensor([[0, 0, 5, 6], [1, 2, 3, 4]])
    made = loaded.generate(prompts, attention_mask=prompts > 0, max_new_tokens=12, do_sample=False)
    assert made[:, 4:].tolist() == generate(model, [[5, 6], [1, 2, 3, 4]], 12, top_k=1)[0].tolist()


def test_the_pico_twin_lacks_the_originals_faults():
    other = twin("pico", SHAPES["pico"].replace(rope_theta=100.0))
    module, tokens = twin("pico").to(torch.float32), torch.tensor(TOKENS[:, :9]).long()
    whole = bridge.from_torch(module)(tokens.numpy())
    assert error(logits_of(other, tokens), whole) > 1e-3  # Each keeps its own theta.
    past, pieces = None, []
    for token in tokens.split(1, dim=1):
        logits, past = module(token, past, use_cache=True)
        pieces.append(logits)
    assert error(torch.cat(pieces, 1), whole) < 1e-5


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("layers.1.swiglu.w_1.weight", None, "missing: layers.1.swiglu.w_1.weight"),
        ("layers.0.extra.weight", torch.ones(2), "unexpected: layers.0.extra.weight"),
        ("output_norm.weight", torch.ones(47), r"output_norm.weight is \(47,\), not \(48,\)"),
    ],
)
def test_a_faulty_tensor_is_named(name, tensor, fault):
    state = twin("pico").state_dict() | {name: tensor}
    with pytest.raises(InputError, match=fault):
        bridge.from_torch(
            {key: x for key, x in state.items() if x is not None}, n_heads=6, context_len=9
        )
