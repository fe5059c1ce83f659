"""Whose tokenizer, chat template and EOS count: the model's, the store's or the flag's."""

from pathlib import Path

import pytest

import bridge
from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from tests.support import TEXT, config, sharp_model, write_lines

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
TUNE = "train --init model --out run --steps 1 --batch-size 2 --seq-len 32"


@pytest.fixture(autouse=True)
def _model_and_tokenizers():
    plain = Tokenizer.train([TEXT], 300).files
    folders = {
        "plain": plain,
        "chatty": plain
        | {"chat_template.jinja": TEMPLATE.encode(), "tokenizer_config.json": b'{"eos_token":"!"}'},
        "other": Tokenizer.train([TEXT[:2000]], 300).files,
    }
    for name, files in folders.items():
        Path(name).mkdir()
        write_sidecars(Path(name), files)
    bridge.save(sharp_model(config(vocab_size=300, n_layers=1)), "model", tokenizer="chatty")


@pytest.mark.parametrize(
    "line",
    ["eval model --data corpus.txt", "generate model --prompt a", f"{TUNE} --data corpus.txt"],
)
def test_another_tokenizer_than_the_models_is_refused(line, corpus, minillm):
    assert "is not the model's" in minillm(f"{line} --tokenizer other", code=2).err


def test_a_prompt_that_is_not_utf8_is_refused(minillm):
    assert "not UTF-8" in minillm("generate model --prompt", "caf\udce9", code=2).err


def test_a_store_of_text_leaves_the_model_its_template_and_eos(corpus, minillm):
    minillm("prepare corpus.txt --out store --tokenizer plain")
    err = minillm(f"{TUNE} --data store --validation-fraction 0.1").err
    assert "another EOS" in err and "validation_fraction can have no effect" in err
    kept = Tokenizer.open("run")
    assert (kept.chat_templates["default"], kept.named_tokens["eos_token"]) == (TEMPLATE, "!")


def test_a_store_of_examples_brings_the_template_that_it_teaches(minillm):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    write_lines("chat.jsonl", [{"messages": turns}] * 9)
    Path("new.jinja").write_text(f"> {TEMPLATE}")
    minillm("prepare chat.jsonl --out store --tokenizer chatty --chat-template new.jinja")
    for line in (TUNE, "eval model"):
        err = minillm(f"{line} --data store --chat-template chatty/chat_template.jinja", code=2).err
        assert "another chat template" in err
    assert "takes the data's chat template" in minillm(f"{TUNE} --data store").err
    assert Tokenizer.open("run").chat_templates["default"] == f"> {TEMPLATE}"
    assert "read in windows" in minillm("eval model --data chat.jsonl --seq-len 4").err
