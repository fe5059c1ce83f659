"""Held-out data is never trained on, and tokens are read as they were meant."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from minillm_jax import InputError
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.store.token_width import Width
from tests.data.words import EOS, answer, save_byte_tokenizer, user, write_files
from tests.support import TEXT, TINY, write_lines

TRAIN = f"train {TINY} --steps 1 --out run"


def lines(name, count=3):
    return "".join(json.dumps({"text": f"{name}{n}"}) + "\n" for n in range(count))


def texts(name, count=3):
    return "".join(f"{name}{n}{EOS}" for n in range(count))


def card(**configs):
    listed = [
        {"config_name": name, "data_files": [{"split": x, "path": y} for x, y in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n"


@pytest.mark.parametrize("pattern", ["*.jsonl", "*/0.jsonl", "*"])
def test_a_shells_pattern_gives_what_the_quoted_one_gives(pattern, prepared):
    ending = ".jsonl" if pattern == "*.jsonl" else "/0.jsonl"
    write_files({f"d/{x}{ending}": lines(x) for x in ("test", "train", "validation")})
    expanded = prepared(" ".join(sorted(map(str, Path("d").glob(pattern)))), "")
    assert (expanded.text, expanded.held_out) == (texts("train"), texts("validation"))
    assert expanded.store.fingerprint == prepared(f"d/{pattern}", "").store.fingerprint


def test_a_held_out_file_is_read_alone_or_when_allowed(prepared):
    write_files({f"{x}.jsonl": lines(x) for x in ("test", "train")})
    assert prepared("test.jsonl").text == texts("test")
    both = prepared("train.jsonl test.jsonl", "--validation-fraction 0 --allow held-out")
    assert both.text == texts("train") + texts("test")


@pytest.mark.parametrize("name", ["c", "c/en", "c/en/*.jsonl", "c/en/a.jsonl c/en/b.jsonl"])
def test_a_cards_other_split_is_held_out(name, prepared):
    header = card(default={"train": "en/a*", "challenge": "en/b*"})
    write_files({"c/README.md": header, "c/en/a.jsonl": lines("a"), "c/en/b.jsonl": lines("b")})
    result = prepared(name)
    assert result.text == texts("a") and "the challenge split" in result.notices


def test_several_configs_need_a_choice(prepared):
    header = card(main={"train": "main/*"}, hard={"test": "hard/*"})
    write_files({"c/README.md": header, "c/main/0.jsonl": lines("a"), "c/hard/0.jsonl": lines("b")})
    assert "the configs main, hard" in prepared("c", code=2)
    assert prepared("c/main c/hard").text == texts("a")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data (1).jsonl", lines("a")),
        ("more.jsonl.gz", gzip.compress(lines("a").encode(), mtime=0)),
        ("more.jsonl", "\ufeff" + lines("a").replace("\n", "\r\n")),
        ("more.csv", "text\na0\na1\na2\n"),
    ],
    ids=["copy", "gzip", "Windows", "CSV"],
)
def test_a_copy_is_read_once(name, content, prepared):
    write_files({"d/data.jsonl": lines("a"), f"d/{name}": content, "d/z.jsonl": lines("a", 4)})
    assert prepared("d").text == texts("a") + texts("a", 4)


def test_a_copy_of_held_out_data_is_not_trained_on(prepared):
    write_files({"d/train.jsonl": lines("a"), "d/test.jsonl": lines("b"), "d/x.jsonl": lines("b")})
    assert prepared("d").text == texts("a")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data corpus.txt --validation-data copy.txt", "is a copy of"),
        ("--data store --validation-data copy.txt", "is the training data"),
        ("--data copy.txt --validation-data store", "is the training data|trains on what"),
        ("--data store whole", "whole trains on what store holds out"),
        ("--data ids/train.bin ids/val2.bin", "in the validation split"),
        ("--data ids", "is the training data"),
    ],
)
def test_tokens_that_validate_do_not_also_train(flags, cause, corpus, minillm):
    save_byte_tokenizer()
    ids = np.arange(200, dtype="<u2")[::-1].tobytes() * 3
    write_files({"copy.txt": TEXT, "ids/train.bin": ids, "ids/val.bin": ids})
    minillm("prepare corpus.txt --tokenizer bytes --out store")
    minillm("prepare corpus.txt --tokenizer bytes --out whole --validation-fraction 0")
    write_files({"ids/val2.bin": ids[2:]} if "val2" in flags else {})
    err = minillm(f"{TRAIN} --tokenizer bytes {flags}", code=2).err
    assert any(words in err for words in cause.split("|"))


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<i8"])
@pytest.mark.parametrize("largest", [20, 50_257, 128_256, 262_144])
def test_a_token_file_is_read_at_its_width(dtype, largest):
    ids = np.random.default_rng(0).integers(min(largest, np.iinfo(dtype).max), size=3000)
    ids.astype(dtype).tofile("train.bin")
    assert open_prepared("train.bin", 0, Width(largest)).train.tokens[:].tolist() == ids.tolist()


def test_a_width_that_is_left_open_is_asked_for():
    np.tile(np.array([1, 0, 1, 1], "<u2"), 50).tofile("train.bin")
    with pytest.raises(InputError, match="--token-dtype"):
        open_prepared("train.bin", 0, Width(128_256))
    assert len(open_prepared("train.bin", 0, Width(300)).train.tokens) == 200
    assert len(open_prepared("train.bin", 0, Width(128_256, "uint32")).train.tokens) == 100


@pytest.mark.slow
def test_losing_most_examples_stops_the_run(minillm):
    save_byte_tokenizer()
    rows = [{"prompt": f"{n} " + "long " * 9 * (n > 3), "completion": "yes"} for n in range(10)]
    line = (
        f"{TRAIN} --tokenizer bytes --data {write_lines('a.jsonl', rows)} --validation-fraction 0"
    )
    assert "60% of the examples" in minillm(line, code=2).err
    minillm(f"{line} --allow truncation")
    minillm("train --out run --steps 2")


def test_pairs_that_differ_only_past_the_cut_stop_the_run(minillm):
    save_byte_tokenizer()
    rows = [{"prompt": f"{n}", "chosen": "a" * 40 + "b", "rejected": "a" * 41} for n in range(8)]
    line = f"{TRAIN} --tokenizer bytes --data {write_lines('a.jsonl', rows)}"
    assert "every pair in a.jsonl" in minillm(f"{line} --allow truncation", code=2).err


def test_a_record_with_chosen_and_rejected_is_a_pair(prepared):
    chosen, rejected = ([user("a"), answer(x)] for x in "bc")
    rows = [{"chosen": chosen, "rejected": rejected, "messages": chosen, "text": "ab"}]
    assert prepared(rows).store.train.kind == "pairs"
    assert prepared(rows, "--columns messages=messages").store.train.kind == "examples"
    assert prepared([{"text": "ab", "chosen": True, "rejected": 0}]).store.train.kind == "text"


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("en/train/0.jsonl fr/train/0.jsonl", "en/test/0.jsonl fr/test/0.jsonl"),
        ("train/2023/a.jsonl", "eval/2023/a.jsonl"),
        ("train.jsonl", "test/part-0.jsonl testA.jsonl README.md"),
        ("dev/train.jsonl other/a.jsonl", ""),
        ("corpus.txt", "dev.txt holdout.txt"),
    ],
)
def test_a_split_is_told_at_any_depth_of_a_pattern(trained, held_out, prepared):
    names = f"{trained} {held_out}".split()
    write_files({x: x if x.endswith(("txt", "md")) else json.dumps({"text": x}) for x in names})
    assert prepared(" ".join(names)).text == "".join(x + EOS for x in trained.split())


@pytest.mark.parametrize(
    "content",
    [
        lines("a") + lines("b"),
        "".join(json.dumps({"id": n, "text": f"b{n}"}) + "\n" for n in (2, 0, 1)),
    ],
    ids=["joined", "shuffled"],
)
def test_a_file_with_most_of_a_held_out_one_is_refused(content, prepared):
    write_files({"d/train.jsonl": lines("a") + lines("b", 1), "d/test.jsonl": lines("b")})
    prepared("d")
    write_files({"d/all.jsonl": content})
    assert "all.jsonl has 100% of" in prepared("d", code=2)
    prepared("d", "--allow held-out")


def test_one_of_many_token_files_or_weighted_sources_is_still_held_out(minillm):
    save_byte_tokenizer()
    shards = np.random.default_rng(0).integers(200, size=(3, 300), dtype=np.uint16)
    write_files({f"ids/{n}.bin": shard.tobytes() for n, shard in enumerate(shards)})
    write_files({"c/README.md": card(default={"train": "a*", "challenge": "b*"})})
    write_files({"c/a.jsonl": lines("a", 30), "c/b.jsonl": lines("b", 30)})
    for flags, cause in {
        "--data ids/*.bin --validation-data ids/1.bin": "is the training data",
        "--data c/a.jsonl c/b.jsonl --data-weights 1 1": "b.jsonl is in the challenge split",
    }.items():
        assert cause in minillm(f"{TRAIN} --tokenizer bytes {flags}", code=2).err
