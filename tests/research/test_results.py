"""`chat`, `generate` from a file, `compare` and `plot`."""

import csv
import io
import json
from pathlib import Path

import pytest

import bridge
from minillm_jax import Tokenizer, generate
from minillm_jax._inference import conversation
from minillm_jax._model.sizes import flops_per_token
from tests.data.words import CHATML, answer, save_byte_tokenizer, user
from tests.support import TINY, config, metrics, sharp_model, write_lines

GREEDY = "--top-k 1 --max-new-tokens 9"


@pytest.fixture
def model():
    save_byte_tokenizer(chat_template=CHATML)
    made = sharp_model(config(vocab_size=259, context_len=160, tie_embeddings=False))
    made.head[...] = made.head[...].at[94:].set(0)  # It writes only printable ASCII.
    bridge.save(made, "model", "jax", tokenizer="bytes")
    return bridge.load("model")


def reply(model, turns):
    words = Tokenizer(model)
    ids = words.encode(words.apply_chat_template(turns, add_generation_prompt=True))
    return words.decode(generate(model, [ids], 9, top_k=1, eos_id=words.stop_ids)[0][0])


@pytest.mark.slow
def test_chat_answers_as_if_it_read_everything_again_but_does_not(model, minillm, monkeypatch):
    read, usual = [], conversation._read
    monkeypatch.setattr(conversation, "_read", lambda *x: read.append(x[3:5]) or usual(*x))
    monkeypatch.setattr(conversation, "FIRST_CAPACITY", 64)  # It has to grow.
    typed = ["one", "", "two\\", "lines", "x" * 70, "/clear", "four", "/exit", "five"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n".join(typed)))
    said = minillm(f"chat model {GREEDY}")
    first = [user("one"), answer(reply(model, [user("one")]))]
    second = [user("two\nlines"), answer(reply(model, [*first, user("two\nlines")]))]
    third = reply(model, [*second, user("x" * 70)])
    expected = [first[1]["content"], second[1]["content"], third, reply(model, [user("four")])]
    assert said.out.splitlines() == expected and "forgets the 2 oldest" in said.err
    assert read[:2] == [(0, 22), (22 + 8, 31)]
    monkeypatch.setattr("sys.stdin", io.StringIO("x" * 200))
    assert "past the context of 160" in minillm("chat model", code=2).err


@pytest.mark.slow
def test_a_file_of_prompts_gives_a_line_for_each(model, minillm):
    def lines(flags):
        out = minillm(f"generate model {GREEDY} --prompts {flags}").out
        return list(map(json.loads, out.splitlines()))

    prompts = [f"No. {n * 7}" for n in range(18)]
    Path("prompts.txt").write_text("\ufeff" + "\r\n".join(prompts) + "\r\n\r\n")
    found = lines("prompts.txt")
    assert [row["prompt"] for row in found] == prompts and not found[0]["stopped"]
    alone = minillm(f"generate model {GREEDY} --prompt", prompts[-1]).out
    assert prompts[-1] + found[-1]["generated"] + "\n" == alone
    turns = [user("a"), answer("b"), user("c")]
    write_lines("chats.jsonl", [{"id": 7, "messages": turns}, {"id": 8, "prompt": "d"}])
    assert [(x["id"], x["generated"]) for x in lines("chats.jsonl --chat")] == [
        (7, reply(model, turns)),
        (8, reply(model, [user("d")])),
    ]
    for rows, cause in (
        ([{"prompt": "a"}, {"text": "b"}], "line 2: a record needs a prompt"),
        ([{"messages": turns[:2]}], "end with the answer"),
        ([{"prompt": "a", "generated": "b"}], "rename yours"),
    ):
        assert (
            cause in minillm("generate model --prompts", write_lines("x.jsonl", rows), code=2).err
        )


@pytest.mark.slow
def test_compare_and_plot_show_what_differs(corpus, minillm):
    line = f"train --data corpus.txt {TINY} --steps 3"
    minillm(f"{line} --out dense --save-every 2")
    minillm(f"{line} --out =sparse --n-experts 4 --ffn-dim 32")
    dense, sparse = csv.DictReader(io.StringIO(minillm("compare dense =sparse --csv").out))
    assert list(dense)[:5] == ["run", "ffn_dim", "n_experts", "parameters", "active_parameters"]
    assert (sparse["run"], sparse["n_experts"], dense["active_parameters"]) == ("'=sparse", "4", "")
    assert int(sparse["active_parameters"]) == int(dense["parameters"]) + 2 * 4 * 32
    assert float(dense["val_loss"]) == metrics("dense", "val_loss")[-1]
    assert float(dense["flops"]) == 3 * 8 * 32 * flops_per_token(bridge.load("dense").config, 32)
    assert ["ffn_dim", "64", "32"] in map(
        str.split, minillm("compare dense =sparse").out.splitlines()
    )

    pytest.importorskip("matplotlib")
    plot = "plot dense =sparse --out a.svg --by flops --log-x --log-y --metrics val_loss"
    minillm(f"{plot} expert_load/*")
    assert all(x in Path("a.svg").read_text() for x in ("FLOPs", "expert_load/*", "mathdefault"))
    assert "No run has logged lost; there are loss" in minillm(f"{plot} lost", code=2).err
