import json
from pathlib import Path

import pytest

import bridge
from bridge._hints import Hints
from bridge._read.load import open_checkpoint
from minillm_jax import InputError, generate
from tests.bridge.families import LLAMA3, edit_config, member
from tests.pytorch import assert_same_tensors, hugging_face, logits_of, torch
from tests.support import TEXT, error, random_tokens

transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(2, 290)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_transformers_4_spellings_are_read_and_written(key):
    module = member("llama3")
    module.save_pretrained("old")
    scaling = {key if name == "rope_type" else name: value for name, value in LLAMA3.items()}
    edit_config("old", ["rope_parameters", "dtype"], rope_theta=5e5, rope_scaling=scaling)
    assert error(bridge.load("old")(TOKENS), logits_of(module, TOKENS)) < 1e-5
    bridge.convert("old", "new", "llama", dtype="bfloat16")
    written = json.loads(Path("new/config.json").read_text())
    assert (written["rope_theta"], written["rope_scaling"]) == (5e5, LLAMA3)
    assert written["rope_parameters"] == LLAMA3 | {"rope_theta": 5e5}
    assert written["dtype"] == written["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "gemma"}, "gemma"),
        ({"model_type": None, "architectures": ["MiniCPMForCausalLM"]}, "MiniCPM"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_theta": 1e4}, "transformers 4 and 5 would disagree"),
        ({"intermediate_size": 10**9}, "disagree with the config"),
        ({"num_hidden_layers": 3}, "missing: model.layers.2"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(changes, named):
    hugging_face().save_pretrained("model")
    edit_config("model", **changes)
    with pytest.raises(InputError, match=named):
        bridge.load("model")


def test_a_layout_with_no_window_caps_the_context(caplog):
    module = hugging_face("mistral", sliding_window=40)
    bridge.save(bridge.from_torch(module), "capped", "pico")
    model = bridge.load("capped")
    assert model.config.context_len == 40 and "caps the context at 40" in caplog.text
    assert error(model(TOKENS[:, :40]), logits_of(module, TOKENS[:, :40])) < 1e-5


def test_a_model_from_when_a_window_capped_the_context_goes_back_with_its_window():
    module = hugging_face("mistral", sliding_window=40)
    module.save_pretrained("model")
    snapshot = open_checkpoint("model", Hints()).snapshot
    capped = snapshot.config.replace(windows=(), context_len=40)
    bridge.save(snapshot.replace(config=capped).to_model(), "back")
    back = transformers.AutoModelForCausalLM.from_pretrained("back")
    assert error(logits_of(back, TOKENS), logits_of(module, TOKENS)) < 1e-6


def test_an_old_repository_with_a_pickle_and_rope_tables():
    module = hugging_face()
    module.config.save_pretrained("old")
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(module.state_dict() | table, "old/pytorch_model.bin")
    assert_same_tensors(bridge.to_torch(bridge.load("old")), module.state_dict())


@pytest.mark.hub
def test_smollm2_matches_transformers_and_comes_back():
    import huggingface_hub
    from safetensors.torch import load_file

    name = "HuggingFaceTB/SmolLM2-135M"
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT[:5000], return_tensors="pt")
    tokens, model = tokens.input_ids[:, :512], bridge.load(name, revision="main")
    assert tokens.shape == (1, 512)
    assert error(model(tokens.numpy()), logits_of(module, tokens)) < 1e-5
    greedy = module.generate(tokens[:, :30], max_new_tokens=64, min_new_tokens=64, do_sample=False)
    assert (
        generate(model, tokens[:, :30].numpy(), 64, top_k=1)[0].tolist() == greedy[:, 30:].tolist()
    )

    bridge.convert(name, "ours", "jax")
    bridge.convert("ours", "back", "llama")
    source = Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    assert_same_tensors(load_file("back/model.safetensors"), load_file(source))
    for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert Path("back", file).read_bytes() == (source.parent / file).read_bytes()


def test_an_adapters_config_that_a_merge_left_behind_is_named(caplog):
    hugging_face().save_pretrained("model")
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    bridge.load("model")
    assert "no adapter's weights" in caplog.text
