"""Text to tokens and back: what is lost is named, and what is streamed is the decoding."""

import json
import math
import random

import jax.numpy as jnp
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

import bridge
from minillm_jax._data.text.detokenize import TextStream
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._inference.sampler import Sampler
from tests.data.words import CHATML, EOS, answer, save_byte_tokenizer, save_tokenizer, user
from tests.support import config, sharp_model, write_lines

LETTERS = {x: i for i, x in enumerate(["a", "b", " ", "<unk>"])}


def with_byte_fallback():
    words = ["▁", "▁a", "b", "<0x41>", "<0xC3>", "<0xA9>", "<0xFF>", "<0x20>", "\ufffd"]
    made = tokenizers.Tokenizer(
        models.BPE({x: i for i, x in enumerate(words)}, [], byte_fallback=True)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.add_special_tokens([EOS])
    return save_tokenizer(made)


@pytest.mark.parametrize("make", [save_byte_tokenizer, with_byte_fallback])
def test_what_is_streamed_is_the_decoding_of_any_tokens(make):
    make()
    words, draw = Tokenizer.open("bytes"), random.Random(0)
    choices = [*range(words.vocab_size + 1)][-12:] + words.encode("é日\ufffd a") * (
        make is save_byte_tokenizer
    )
    for _ in range(500):
        ids, stream = draw.choices(choices, k=draw.randrange(12)), TextStream(words, [])
        assert "".join(map(stream.add, ids)) + stream.flush() == words.decode(ids)


def test_a_character_is_streamed_as_soon_as_it_is_whole():
    save_byte_tokenizer()
    words = Tokenizer.open("bytes")
    stream = TextStream(words, words.encode("caf\ufffd"))
    assert list(map(stream.add, words.encode("é!"))) == ["", "é", "!"]


@pytest.mark.parametrize(
    "model",
    [
        lambda: models.BPE(LETTERS, []),
        lambda: models.BPE(LETTERS, [], unk_token="<unk>"),
        lambda: models.Unigram([(x, -1.0) for x in LETTERS], 3),
    ],
)
def test_what_cannot_be_encoded_is_counted_and_is_no_part_of_the_bytes(model, prepared, minillm):
    made = tokenizers.Tokenizer(model())
    made.add_special_tokens([EOS])
    save_tokenizer(made)
    assert not prepared([{"text": f"ab {EOS}ba"}]).notices
    found = prepared([{"text": "aé béa"}, {"text": "!a"}])
    assert "3 characters" in found.notices and "'é' x 2, '!' x 1" in found.notices
    assert found.store.train.n_bytes == len("a baa")
    bridge.save(sharp_model(config(vocab_size=5)), "model", tokenizer="bytes")
    assert "'é' x 1" in minillm("generate model --prompt aé --max-new-tokens 1").err


def test_a_missing_unknown_token_is_bad_input(prepared):
    made = tokenizers.Tokenizer(models.BPE(LETTERS, [], unk_token="[UNK]"))
    made.add_special_tokens([EOS])
    save_tokenizer(made)
    assert "line 2: The tokenizer cannot encode '!'" in prepared(
        [{"text": x} for x in ("a", "a!")], code=2
    )


def test_a_bos_that_is_outside_the_vocabulary_is_refused(prepared):
    made = save_byte_tokenizer()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 70_000)]
    )
    save_tokenizer(made)
    assert "starts each text with the id 70000" in prepared([{"text": "a"}], code=2)


def test_a_token_that_the_model_cannot_embed_is_counted_and_named(minillm):
    save_byte_tokenizer(["<done>"], eos_token="<done>")
    bridge.save(sharp_model(config(vocab_size=257)), "model", tokenizer="bytes")
    write_lines("a.jsonl", [{"text": "Some text."}] * 3)
    assert "('<done>') x 3" in minillm("eval model --data a.jsonl", code=2).err
    assert "('<done>') x 1" in minillm("generate model --prompt a<done>", code=2).err
    assert "cannot stop at '<done>'" in minillm("generate model --prompt a --max-new-tokens 1").err


@pytest.mark.parametrize(
    ("rows", "n_bytes"),
    [
        ([{"text": f"ab{EOS}cé"}], 4),
        ([{"text": "日本"}], 5),
        ([{"prompt": "", "completion": "abc"}], 2),
        ([{"prompt": "é", "completion": f"é {EOS}"}], 3),
        ([{"messages": [user("a"), answer("b", weight=0), user("c"), answer(" é")]}], 3),
    ],
)
def test_bits_per_byte_counts_the_text_that_was_scored(rows, n_bytes, minillm):
    save_byte_tokenizer(chat_template=CHATML)
    bridge.save(sharp_model(config(vocab_size=259, n_layers=1)), "model", tokenizer="bytes")
    found = json.loads(minillm(f"eval model --data {write_lines('a.jsonl', rows)} --json").out)
    bits = found["loss"] * found["tokens"] / math.log(2)
    assert bits / found["bits_per_byte"] == pytest.approx(n_bytes)


def test_a_token_that_starts_in_the_prompt_counts_whole(prepared):
    made = tokenizers.Tokenizer(models.BPE({"a": 0, "Ġ": 1, "Ġa": 2}, [("Ġ", "a")]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    made.add_special_tokens([EOS])
    save_tokenizer(made)
    assert prepared([{"prompt": "a ", "completion": "a"}]).store.train.n_bytes == 2


def test_an_answer_that_no_token_ends_gets_a_notice(prepared):
    save_byte_tokenizer((), chat_template=CHATML)
    assert "cannot learn to stop" in prepared([{"messages": [user("a"), answer("b")]}]).notices


def test_min_p_keeps_the_tokens_with_that_share_of_the_likeliest():
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.11, 0.09]]))
    assert jnp.isfinite(Sampler(min_p=0.2).restrict(logits)).tolist() == [[True, True, True, False]]
