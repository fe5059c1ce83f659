import json
import math

import numpy as np
import pytest

import bridge
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.text.tokenizer import Tokenizer
from tests.pytorch import SHAPES, loss_of, twin
from tests.support import TEXT, random_tokens, write_lines

MODULE = twin("pico", SHAPES["pico"].replace(vocab_size=300, context_len=32))


def assert_scores(figures, rows):
    windows = [np.array([row[at : at + 33]]) for row in rows for at in range(0, len(row) - 1, 32)]
    nats = sum(loss_of(MODULE, ids[:, :-1], ids[:, 1:]).item() * (ids.size - 1) for ids in windows)
    assert figures["tokens"] == sum(len(row) - 1 for row in rows)
    assert figures["loss"] == pytest.approx(nats / figures["tokens"], abs=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    return nats


@pytest.mark.parametrize("batch_size", [1, 5])
def test_rows_of_ids_need_no_tokenizer_and_every_token_counts_once(batch_size, minillm):
    rows = [random_tokens(1, length, seed=length)[0].tolist() for length in (33, 2, 70, 34, 9)]
    bridge.save(bridge.from_torch(MODULE), "model")
    write_lines("ids.jsonl", [{"input_ids": row} for row in rows])
    figures = json.loads(
        minillm(f"eval model --data ids.jsonl --batch-size {batch_size} --json").out
    )
    assert_scores(figures, rows)
    assert "bits_per_byte" not in figures


def test_a_file_is_scored_whole_and_a_store_on_its_validation_split(corpus, minillm):
    corpus.write_text(text := TEXT[:3000] + "日本", encoding="utf-8")
    minillm("prepare corpus.txt --out store --vocab-size 300 --validation-fraction 0.3")
    bridge.save(bridge.from_torch(MODULE), "model", tokenizer="store")
    tokenizer = Tokenizer.open("store")
    ids = tokenizer.encode(text) + tokenizer.eos_ids
    figures = json.loads(minillm("eval model --data corpus.txt --json").out)
    bits = assert_scores(figures, [ids]) / math.log(2)
    assert figures["bits_per_byte"] == pytest.approx(bits / len(tokenizer.decode(ids[1:]).encode()))
    held_out = open_prepared("store").validation.tokens[:].tolist()
    assert_scores(json.loads(minillm("eval model --data store --json").out), [held_out])
    np.array(ids, np.uint16).tofile("val.bin")
    assert_scores(json.loads(minillm("eval model --data val.bin --json").out), [ids])
