"""Things that belong together are matched by content, and an export works in its target."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError, train
from minillm_jax._data.text.same_ids import difference
from minillm_jax._data.text.tokenizer import Tokenizer
from tests.bridge.families import edit_config
from tests.bridge.vocabularies import byte_level, sentencepiece
from tests.data.words import CHATML, save_byte_tokenizer, write_files
from tests.pytorch import hugging_face, logits_of, torch, twin
from tests.support import TEXT, assert_same_bits, config, error, random_tokens, sharp_model

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))

IDS = random_tokens(2, 12)
WIDE = config(vocab_size=512)
EDITS = {
    "merges": lambda x: x["model"].update(merges=x["model"]["merges"][:-1]),
    "normalizer": lambda x: x.update(normalizer={"type": "Lowercase"}),
    "pre-tokenizer": lambda x: x["pre_tokenizer"].update(add_prefix_space=True),
    "model": lambda x: x["model"].update(ignore_merges=True),
    "added tokens": lambda x: x["added_tokens"][-1].update(lstrip=True),
}


def edited(folder, edit):
    shutil.copytree("words", folder)
    edit(spec := json.loads(Path("words/tokenizer.json").read_text()))
    Path(folder, "tokenizer.json").write_text(json.dumps(spec))
    return Tokenizer.open(folder)


def lora(minillm, init, out="run"):
    np.arange(90, dtype="<u2").tofile("ids.bin")
    flags = "--lora-rank 2 --steps 2 --batch-size 2 --seq-len 8 --lr 0.05 --warmup-steps 0"
    minillm(f"train --init {init} --data ids.bin --out {out} {flags}")


def shaken(module):
    for weight in (x for x in module.parameters() if x.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return module.eval()


def named_base(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize("part", EDITS)
def test_a_tokenizer_with_the_same_vocabulary_and_other_ids_is_refused(part, corpus, minillm):
    byte_level("words"), edited("other", EDITS[part])
    bridge.save(sharp_model(WIDE), "model", tokenizer="words")
    minillm("prepare corpus.txt --tokenizer other --out store")
    for line in (
        "eval model --data store",
        "inspect model --data store",
        "train --init model --data store --out run",
        "convert model out --to llama --tokenizer other",
        "generate model --prompt a --tokenizer other",
    ):
        assert f"by its {part}" in minillm(line, code=2).err


def test_the_same_tokenizer_is_known_in_any_spelling():
    def respelt(spec):
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        steps = [spec["pre_tokenizer"] | {"trim_offsets": False}]
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    words = byte_level("words", tokenizer_class="PreTrainedTokenizerFast")
    transformers.AutoTokenizer.from_pretrained("words").save_pretrained("saved")
    assert difference(words, edited("respelt", respelt)) is None
    assert difference(words, Tokenizer.open("saved")) is None


def test_a_new_tokenizer_never_meets_trained_weights(corpus, minillm):
    bridge.save(sharp_model(WIDE), "model")
    minillm("prepare corpus.txt --vocab-size 300 --out store")
    assert "give --tokenizer" in minillm("eval model --data store", code=2).err
    minillm("eval model --data store --tokenizer store --seq-len 32")
    model = Decoder(WIDE, rngs=nnx.Rngs(0))
    nnx.update(model, nnx.state(sharp_model(WIDE)))
    for data in ("corpus.txt", "store"):
        with pytest.raises(InputError, match="The model has no tokenizer"):
            train(model=model, data=data, out="run", steps=1)


def test_a_supplied_tokenizer_leaves_the_models_side_files(minillm):
    save_byte_tokenizer(chat_template=CHATML)
    bridge.save(sharp_model(WIDE), "model", tokenizer="bytes")
    Path("model/generation_config.json").write_text('{"eos_token_id": [256, 258, 7]}')
    Path("model/tokenizer.json").unlink()
    Path("bytes/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    shutil.copy("bytes/tokenizer.json", "bare.json")
    for named in ("bytes", "bare.json"):
        minillm(f"convert model out --to llama --force --tokenizer {named}")
        words = Tokenizer.open("out")
        assert (words.eos_ids, words.chat_templates) == ([256, 258, 7], {"default": CHATML})


def test_side_files_go_with_the_model_that_is_replaced():
    byte_level("words")
    bridge.save(sharp_model(WIDE), "m.pt", "minillm", tokenizer="words")
    bridge.save(sharp_model(WIDE, seed=1), "m.pt", "minillm", force=True)
    assert [path.name for path in Path().glob("m.*")] == ["m.pt"]
    shutil.copy("words/tokenizer.json", "n.tokenizer.json")
    with pytest.raises(InputError, match=r"n\.tokenizer\.json already exists"):
        bridge.save(sharp_model(WIDE), "n.pt", "minillm", force=True)


@pytest.mark.parametrize("other", ["shards", "pickle", "model.pt", "litgpt"])
def test_two_sets_of_weights_must_be_the_same(other):
    def add(module):
        if other == "shards":
            module.save_pretrained("model", max_shard_size="20KB")
        elif other == "pickle":
            torch.save(module.bfloat16().state_dict(), "model/pytorch_model.bin")
        elif other == "model.pt":
            torch.save(module.state_dict(), "model/model.pt")
        else:
            bridge.save(bridge.from_torch(module), "lit", "litgpt", force=True)
            shutil.copytree("lit", "model", dirs_exist_ok=True)

    hugging_face().save_pretrained("model")
    add(hugging_face())
    assert error(bridge.load("model")(IDS), logits_of(hugging_face(), IDS)) < 1e-5
    changed = hugging_face()
    changed.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1
    add(changed)
    with pytest.raises(InputError, match="whose weights differ"):
        bridge.load("model")
    bridge.load("model/model.safetensors")


def test_an_adapter_and_a_checkpoint_know_their_base(minillm, monkeypatch):
    hugging_face().save_pretrained("models/base"), hugging_face(seed=1).save_pretrained("other")
    lora(minillm, "models/base"), lora(minillm, "other", "second")
    with monkeypatch.context() as patch:
        patch.chdir("models")
        minillm("convert ../run ../adapter --to peft")
    assert named_base("adapter") == str(Path("models/base").resolve())
    shutil.copytree("other", "models/base", dirs_exist_ok=True)
    minillm("convert run unnamed --to peft")
    assert named_base("unnamed") is None
    assert "trained on other weights" in minillm("inspect adapter", code=2).err
    minillm("inspect adapter --ignore-keys minillm_base")
    minillm("convert run/base meta --to litgpt"), minillm("convert run/base turned --to llama")
    for base in ("run/base", "meta"):
        assert error(bridge.load("adapter", base=base)(IDS), bridge.load("run")(IDS)) < 1e-5
    edit_config("turned", rope_theta=50.0, rope_parameters=None)
    assert "another rope_theta" in minillm("inspect adapter --base turned", code=2).err
    shutil.rmtree("run/base"), shutil.copytree("second/base", "run/base")
    for line in ("inspect run", "train --out run --steps 3"):
        assert "trained on other weights" in minillm(line, code=2).err


def test_an_adapter_for_a_base_with_vision_works_in_peft(minillm, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or peft asks the Hub for the adapter's tokenizer.
    text = hugging_face("gemma3_text", pad_token_id=None, rope_parameters=None).config.to_dict()
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    eyes |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    stated = transformers.Gemma3Config(text_config=text, vision_config=eyes, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(stated).save_pretrained("base")
    lora(minillm, "base"), minillm("convert run adapter --to peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
    ours = bridge.load("run")(IDS)
    assert error(logits_of(theirs, IDS), ours) < 1e-4 < 0.1 < error(bridge.load("base")(IDS), ours)
    assert error(bridge.load("adapter")(IDS), ours) < 1e-5
    shutil.move("base", "moved"), minillm("convert run unnamed --to peft")
    base = transformers.AutoModelForCausalLM.from_pretrained("moved")
    assert error(logits_of(peft.PeftModel.from_pretrained(base, "unnamed"), IDS), ours) < 1e-4
    base = transformers.AutoModelForCausalLM.from_pretrained("moved")
    options = peft.LoraConfig(target_modules=["q_proj"])  # The tower has these too.
    shaken(theirs := peft.get_peft_model(base, options)).save_pretrained("everywhere")
    assert error(bridge.load("everywhere")(IDS), logits_of(theirs, IDS)) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": "all-linear", "vocab_size": 104},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": 104},
        {"modules_to_save": ["lm_head"], "vocab_size": 104},
    ],
    ids=["head", "embedding", "saved head", "saved embedding", "resized", "both", "one"],
)
def test_an_adapter_as_peft_saves_it_gives_pefts_logits(options, is_tied):
    hugging_face(tie_word_embeddings=is_tied).save_pretrained("base")
    base, options = transformers.AutoModelForCausalLM.from_pretrained("base"), dict(options)
    base.resize_token_embeddings(options.pop("vocab_size", None))
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    shaken(theirs).save_pretrained("adapter")
    assert error(bridge.load("adapter")(IDS), logits_of(theirs, IDS)) < 1e-5


def test_an_adapter_is_not_merged_twice():
    theirs = shaken(peft.get_peft_model(hugging_face(), peft.LoraConfig(r=2)))
    theirs.peft_config["default"].base_model_name_or_path = "owner/model"
    theirs.save_pretrained("out", save_embedding_layers=False)
    (merged := theirs.merge_and_unload()).save_pretrained("out")
    with pytest.raises(InputError, match="may have it merged in"):
        bridge.load("out")
    assert error(bridge.load("out/model.safetensors")(IDS), logits_of(merged, IDS)) < 1e-5
    assert (
        error(bridge.load("out", base="out/model.safetensors")(IDS), logits_of(merged, IDS)) > 0.01
    )


def test_an_adapters_tokenizer_extends_the_bases(minillm):
    byte_level("words"), sentencepiece("other"), Path("words/chat_template.jinja").write_text("A")
    bridge.save(sharp_model(WIDE), "base", "llama", tokenizer="words")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained("adapter")
    shutil.copy("other/tokenizer.json", "adapter")
    assert "other ids than the base's" in minillm("inspect adapter", code=2).err
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"words/{name}", "adapter")
    minillm("convert adapter merged --to llama")
    assert Tokenizer.open("merged").chat_templates == {"default": "A"}


@pytest.mark.parametrize("kind", ["merges", "pieces"])
def test_the_older_files_of_a_tokenizer_count_too(kind, corpus, minillm):
    bridge.save(sharp_model(WIDE), "model", "llama")
    byte_level("merges").backend.model.save("model" if kind == "merges" else ".")
    sentencepiece("pieces", keep_in="model" if kind == "pieces" else None)
    other = "merges" if kind == "pieces" else "pieces"
    minillm(f"convert model out --to llama --tokenizer {kind}")
    minillm(f"prepare corpus.txt --tokenizer {other} --out store")
    for line in (f"convert model bad --to llama --tokenizer {other}", "eval model --data store"):
        assert "by its vocabulary" in minillm(line, code=2).err


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["whole", "trainer", "nested", "flat"])
def test_fsdps_folders_open(form):
    import torch.distributed.checkpoint as distributed

    module = hugging_face().bfloat16()
    module.config.save_pretrained("model")
    state, optimizer = module.state_dict(), {"state": {"norm": {"exp_avg": torch.ones(3)}}}
    torch.save({"last_epoch": 3}, "model/scheduler.pt")
    if form == "whole":
        torch.save(state, "model/pytorch_model_fsdp.bin")
    else:
        content = {
            "trainer": {"model": state},
            "nested": {"app": {"model": state, "optim": optimizer, "step": 3}},
            "flat": state | {"optimizer": optimizer, "step": torch.tensor(3)},
        }
        folder = "model/pytorch_model_fsdp_0" if form == "trainer" else "model"
        distributed.save(content[form], checkpoint_id=folder, no_dist=True)
    assert_same_bits(bridge.load("model").weights(), bridge.from_torch(module).weights())
    for shard in Path("model").rglob("*.distcp"):
        shard.unlink()
        with pytest.raises(InputError, match="is missing or cut short"):
            bridge.load("model")


def test_a_distributed_checkpoints_metadata_runs_no_code():
    write_files({"model/.metadata": b"cos\nmkdir\n(S'RAN'\ntR."})
    with pytest.raises(InputError, match=r"\.metadata is not that of"):
        bridge.load("model")
    assert not Path("RAN").exists()


def test_a_pickle_with_shared_and_circular_objects_opens():
    bridge.save(model := sharp_model(config(n_kv_heads=6)), "m.pt", "minillm")
    content, shared = torch.load("m.pt"), [1]
    for _ in range(50):
        shared = [shared, shared]
    options = argparse.Namespace(**content["config"], log_history=shared, lr=0.1)
    options.data = argparse.Namespace(parent=options)
    torch.save(content | {"config": options, "again": options}, "n.pt")
    assert_same_bits(bridge.load("n.pt").weights(), model.weights())


@pytest.mark.parametrize("rate", [0, 0.0])
def test_a_dropout_of_0_is_no_unknown_key(rate):
    bridge.save(bridge.from_torch(module := twin("pico")), "model", "pico")
    edit_config("model", dropout=rate)
    assert error(bridge.load("model")(IDS), logits_of(module, IDS)) < 1e-5


@pytest.mark.parametrize("layout", ["llama", "jax", "minillm", "gguf"])
def test_nan_weights_replace_no_export(layout):
    byte_level("words")
    good, bad = sharp_model(WIDE), sharp_model(WIDE)
    bad.norm.weight[...] = bad.norm.weight[...].at[3].set(np.nan)
    bridge.save(good, "out", layout, tokenizer="words")
    before = {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}
    with pytest.raises(InputError, match="norm has NaN"):
        bridge.save(bad, "out", layout, tokenizer="words", force=True)
    assert {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()} == before


@pytest.mark.parametrize(
    ("layout", "file"), [("litgpt", "out/tokenizer.json"), ("minillm", "out.tokenizer.json")]
)
def test_an_exported_tokenizer_json_gives_our_ids_by_itself(layout, file):
    words = sentencepiece("words", additional_special_tokens=["<only in the config>"])
    bridge.save(sharp_model(WIDE), "out", layout, tokenizer="words")
    text = f"{TEXT[:99]}<only in the config>"
    assert tokenizers.Tokenizer.from_file(file).encode(text).ids == words.backend.encode(text).ids
    if layout == "litgpt":  # Without this, it would take the BOS away.
        assert json.loads(Path("out/tokenizer_config.json").read_text())["add_bos_token"]


@pytest.mark.parametrize(
    "shape",
    [{"qkv_bias": True}, {"norm_place": "after", "qk_norm": True, "qk_norm_across_heads": True}],
)
def test_gguf_refuses_heads_that_llama_cpp_cannot_load(shape):
    byte_level("words")
    model = sharp_model(config(vocab_size=512, head_dim=16, **shape))
    with pytest.raises(InputError, match="as wide as the model"):
        bridge.save(model, "model.gguf", "gguf", tokenizer="words")
