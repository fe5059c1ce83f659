"""Preparing on every core, after a kill and in shards, and other engines' token files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from minillm_jax import InputError
from minillm_jax._base import workers
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store import chunks, draft, integrity
from minillm_jax._data.store.prepared import open_prepared
from tests.data.words import answer, user, write_files, write_megatron
from tests.support import TEXT, TINY, finish, metrics, start, write_lines

CHATS = [{"messages": [user(TEXT[n : 2 * n]), answer(str(n))], "note": "x"} for n in range(90)]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(workers, "cores", lambda: 1)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_several_processes_write_what_one_does(prepared, small_chunks, monkeypatch):
    notices, alone = prepared(CHATS).notices, files("store")
    started, begin = [], workers.start_process
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(workers, "start_process", lambda x: started.append(begin(x)) or started[-1])
    assert prepared("rows.jsonl").notices == notices and files("store") == alone
    assert "90 records" in notices
    assert "line 91" in prepared([*CHATS, {"messages": 1}], code=2)
    assert len(started) == 4 and None not in [process.poll() for process in started]


KILLED = """
import os, sys
from minillm_jax._cli.main import run
from minillm_jax._base import workers
from minillm_jax._data.store import chunks, draft
chunks.CHUNK_CHARACTERS, draft.SECONDS_BETWEEN_COMMITS, workers.FEWEST_JOBS = 1000, 0, 999
reach, calls = draft.Draft.reach, []
def dying(*arguments):  # After a chunk's tokens are written, and before they are committed.
    calls.append(1)
    os.kill(os.getpid(), 9) if len(calls) == 9 else reach(*arguments)
draft.Draft.reach = dying
run(sys.argv[1:])
"""


@pytest.mark.parametrize("changed", [False, True])
def test_prepare_goes_on_after_a_kill(changed, minillm, small_chunks, monkeypatch):
    write_files({"killed.py": KILLED, "a.txt": TEXT[:12_000]})
    write_lines("b.jsonl", [{"text": TEXT[n : 9 * n], "weight": 1} for n in range(50)])
    line = "prepare b.jsonl a.txt --vocab-size 300"
    for _ in range(2):
        finish(start(f"{line} --out store", module="killed"), -9)
    if changed:
        write_files({"a.txt": TEXT[:11_000]})
    added, add = [], draft.Draft.add
    monkeypatch.setattr(draft.Draft, "add", lambda *x: added.append(1) or add(*x))
    assert ("Going on from" in minillm(f"{line} --out store").err) != changed
    resumed = len(added)
    minillm(f"{line} --out whole")
    assert files("store") == files("whole") and len(added) - 2 * resumed == (0 if changed else 16)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("count", [3, 11])
@pytest.mark.parametrize("kind", ["text", "chats", "ids"])
def test_shards_together_are_the_store(kind, count, prepared, minillm):
    rows = {"text": [{"text": "a"}] * 4, "chats": CHATS[:9]}.get(kind) or [
        {"input_ids": [n, 1, 2], "loss_mask": [1, int(n < 8), 1]} for n in range(9)
    ]
    write_files({"a.txt": TEXT[:3000]})
    data = f"{write_lines('a.jsonl', rows[:2])} {write_lines('b.jsonl', rows[2:])}"
    data += " a.txt" * (kind == "text")
    whole = prepared(data).store
    line = f"prepare {data} --tokenizer bytes --validation-fraction 0 --out shards --shard"
    for number in reversed(range(count)):
        if number == 0:
            with pytest.raises(InputError, match="lacks 1 of its"):
                open_prepared("shards")
        minillm(line, f"{number}/{count}")
    joined = open_prepared("shards")
    one, other = (Sequences(store.train, 200) for store in (whole, joined))
    assert len(one) == len(other) and all(
        repr(one[at]) == repr(other[at]) for at in range(len(one))
    )
    assert joined.train.tokens[:].tolist() == whole.train.tokens[:].tolist()
    assert joined.header.report == whole.header.report
    assert "done already" in minillm(line, f"0/{count}").err
    assert "other files or settings" in minillm(line, "0/2", code=2).err


def test_shards_train_and_need_one_tokenizer(corpus, minillm):
    assert "same tokenizer" in minillm("prepare corpus.txt --out a --shard 0/2", code=2).err
    assert "NUMBER/COUNT" in minillm("prepare corpus.txt --out a --shard 2/2", code=2).err
    minillm("prepare corpus.txt --out words --vocab-size 300")
    for number in range(2):
        minillm(f"prepare corpus.txt --out a --tokenizer words --shard {number}/2")
    minillm(f"train {TINY} --n-layers 1 --data a --out run --steps 1")
    scored = json.loads(minillm("eval run --data a --json").out)
    assert scored["loss"] == pytest.approx(metrics("run", "val_loss")[0], rel=1e-5)


DOCUMENTS = [[n + 1] * (n + 2) + [0] for n in range(20)]
TOKENS = [token for document in DOCUMENTS for token in document]


def write_datatrove(prefix, documents, dtype="<u4"):
    ends = np.cumsum(list(map(len, documents))).astype("<u8")
    write_files({f"{prefix}.ds": np.concatenate(documents).astype(dtype).tobytes()})
    write_files({f"{prefix}.ds.index": ends.tobytes()})
    if dtype == "<u2":
        write_files({f"{prefix}.ds.metadata": f"gpt2|2\n{ends[-1]}\n{ends[-1]} T"})


@pytest.mark.parametrize(
    ("write", "dtype", "ending"),
    [
        *((write_megatron, dtype, "bin") for dtype in ("<u2", "<i4")),
        *((write_datatrove, dtype, "ds") for dtype in ("<u2", "<u4")),
    ],
)
def test_other_engines_files_are_read_in_place(write, dtype, ending):
    write("d/a_9", DOCUMENTS[:7], dtype)
    write("d/a_10", DOCUMENTS[7:], dtype)
    for source in ("d", f"d/*.{ending}"):
        store = open_prepared(source, 0.1)
        assert store.train.tokens[:].tolist() == TOKENS[:225]
        assert store.validation.tokens[:].tolist() == TOKENS[225:]
    assert open_prepared(f"d/a_9.{ending}").train.tokens[:].tolist() == TOKENS[:42]
    write("d/val", [[7, 7]], dtype)
    write("d/test", [[8, 8]], dtype)
    store = open_prepared("d", 0.1)
    assert (store.train.tokens[:].tolist(), store.validation.tokens[:].tolist()) == (TOKENS, [7, 7])
    Path(f"d/a_9.{ending}").write_bytes(Path(f"d/a_9.{ending}").read_bytes()[:-4])
    with pytest.raises(InputError, match="copy"):
        open_prepared("d")


def test_datatroves_loss_file_is_the_mask():
    write_datatrove("a", [[1, 2, 3, 4]])
    write_files({"a.ds.loss": bytes([1, 0, 0, 1])})
    assert Sequences(open_prepared("a.ds").train, 3)[0][0].mask.tolist() == [1, 0, 0, 1]


def test_an_id_that_the_sample_missed_stops_the_run(minillm, monkeypatch):
    monkeypatch.setattr(integrity, "CHECKED_AT_EACH_START", 0)
    monkeypatch.setattr("minillm_jax._data.store.token_files.SAMPLE_TOKENS", 2)
    write_megatron("a", [[1] * 100, [1, 1, 1, 1, 1, 300], [1] * 150])
    assert open_prepared("a").largest_id == 1
    line = f"train {TINY} --n-layers 1 --data a --out run --steps 2"
    assert "token id 300" in minillm(line, code=2).err


def test_a_run_that_read_megatrons_file_as_nanogpts_resumes_as_it_began(minillm):
    write_megatron("a", DOCUMENTS * 4, "<u2")
    Path("a.idx").rename("index")
    line = f"train {TINY} --n-layers 1 --data a.bin --schedule-steps 2 --out"
    minillm(f"{line} run --steps 1")
    shutil.copytree("run", "whole")
    minillm(f"{line} whole --steps 2")
    Path("index").rename("a.idx")
    minillm(f"{line} run --steps 2")
    assert metrics("run") == metrics("whole")
