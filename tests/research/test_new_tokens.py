"""Special tokens, the rows that learn beside LoRA, and documents that are kept apart."""

import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import Decoder, Tokenizer, score, train
from tests.data.words import CHATML, answer, save_byte_tokenizer, user
from tests.pytorch import hugging_face, logits_of, torch
from tests.support import config, error, metrics, random_tokens, sharp_model, write_lines

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TUNE = "train --init base --data chats.jsonl --batch-size 2 --seq-len 48 --lr 0.02 --eval-every 0"
NEW = "--special-tokens <|im_start|> <|im_end|> --chat-template chatml.jinja"


@pytest.fixture
def chats():
    Path("chatml.jinja").write_text(CHATML)
    write_lines("chats.jsonl", [{"messages": [user(str(n)), answer("ok")]} for n in range(8)])


def chance_of_the_end(source):
    words = Tokenizer(source)
    text = words.apply_chat_template([user("3"), answer("ok")]).rstrip()
    return np.exp(score(bridge.load(source), words.encode(text)).log_probs[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tied", "method"), [(True, "--lora-rank 2"), (False, "--lora-rank 2"), (False, "")]
)
def test_new_tokens_are_learnt_and_others_read_the_result(tied, method, chats, minillm):
    save_byte_tokenizer(special=())
    bridge.save(sharp_model(config(vocab_size=257, tie_embeddings=tied)), "base", tokenizer="bytes")
    for steps in (10, 30):
        minillm(f"{TUNE} {NEW} {method} --schedule constant --out run --steps {steps}")
    assert chance_of_the_end("run") > 0.5
    assert minillm("generate run --chat --prompt 3 --top-k 1").out == "ok\n"
    minillm(f"convert run out --to {'peft' if method else 'llama'}")
    reader = peft.AutoPeftModelForCausalLM if method else transformers.AutoModelForCausalLM
    ids = transformers.AutoTokenizer.from_pretrained("out").encode("<|im_start|>a<|im_end|>b")
    assert ids[::2] == [257, 258]
    expected = logits_of(reader.from_pretrained("out"), [ids])
    for source in ("run", "out"):
        assert error(bridge.load(source)([ids]), expected) < 1e-5


@pytest.mark.slow
def test_lora_learns_the_rows_that_were_never_trained_and_no_others(chats, minillm):
    save_byte_tokenizer(("<|im_start|>", "<|im_end|>", "<|a|>", "<|b|>"), chat_template=CHATML)
    weights = sharp_model(shape := config(vocab_size=261, tie_embeddings=False)).weights()
    weights["head"] = weights["head"].at[258:].set(weights["head"][258])
    bridge.save(Decoder(shape, weights=weights), "base", tokenizer="bytes")
    line = f"{TUNE} --lora-rank 2 --steps 30"
    assert "has not learnt <|im_end|> (258)," in minillm(f"{line} --out run").err
    minillm(f"{line} --out frozen --trained-token-ids")
    assert chance_of_the_end("run") > 0.5 > 1 / 3 >= chance_of_the_end("frozen")
    changed = (bridge.load("run").weights()["head"] != weights["head"]).any(1)
    assert np.flatnonzero(changed).tolist() == [258]


@pytest.mark.slow
def test_a_loaded_model_gets_new_tokens_from_python_and_resumes():
    save_byte_tokenizer(special=())
    bridge.save(sharp_model(config(vocab_size=257)), "base", tokenizer="bytes")
    model, options = bridge.load("base"), {"special_tokens": "<|x|>", "lora_rank": 2, "out": "run"}
    for steps in (1, 2):
        tuned = train(model=model, batches=lambda _: [[257, 5, 257]], steps=steps, **options)
    assert (model.config.vocab_size, tuned.config.vocab_size) == (257, 258)
    assert error(tuned([[257, 5]]), bridge.load("run")([[257, 5]])) < 1e-6
    assert Tokenizer(tuned).encode("<|x|>") == [257]


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, {"trainable_token_indices": [5, 3]}),
        (False, {"trainable_token_indices": [5, 3]}),
        (False, {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [7, 2]}}),
        (True, {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [7, 2]}}),
        (True, {"trainable_token_indices": {"lm_head": [7, 2]}}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        (True, {"modules_to_save": ["embed_tokens"]}),
        (True, {"trainable_token_indices": [97, 98], "resized": 99}),
    ],
)
def test_we_read_the_rows_that_peft_trained(tied, options):
    hugging_face(tie_word_embeddings=tied).save_pretrained("base")
    base, options = transformers.AutoModelForCausalLM.from_pretrained("base"), dict(options)
    base.resize_token_embeddings(size := options.pop("resized", 97))
    module = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))
    with torch.no_grad():
        for weight in (x for x in module.parameters() if x.requires_grad):
            weight += 0.3 * torch.randn_like(weight)
    module.save_pretrained("adapter")
    tokens = np.arange(size)[None]
    assert error(bridge.load("adapter")(tokens), logits_of(module, tokens)) < 1e-5


@pytest.mark.slow
def test_separate_documents_train_as_if_each_were_alone(minillm):
    save_byte_tokenizer()
    bridge.save(model := sharp_model(config(vocab_size=259)), "base", tokenizer="bytes")
    ids = random_tokens(1, 33, 256)[0]
    ids[[4, 5, 20, 31]] = 256
    ids.astype(np.uint16).tofile("train.bin")
    line = "train --init base --data train.bin --validation-fraction 0 --seq-len 32 --batch-size 1"
    minillm(f"{line} --steps 1 --lr 0 --out run --separate-documents")
    alone = [score(model, ids[a : b + 1]).log_probs for a, b in ((0, 5), (5, 6), (6, 21), (21, 32))]
    assert metrics("run") == pytest.approx([-np.concatenate(alone).mean()], rel=1e-6)
    apart, together = (
        json.loads(minillm(f"eval {x} --data train.bin --json").out)["loss"]
        for x in ("run", "base")
    )
    assert apart == pytest.approx(metrics("run")[0]) != pytest.approx(together, rel=1e-3)
