"""Several sources, their order, and what is held out of each."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import minillm_jax
from minillm_jax._data.batches import sequences
from minillm_jax._data.batches.mixture import picker
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._train import train as launch
from tests.data.words import save_byte_tokenizer, write_files
from tests.support import TINY, metrics, write_lines

TRAIN = f"train {TINY} --n-layers 1 --out run"


@pytest.fixture
def feed_of(minillm, monkeypatch):
    """What a run would train on, and what it says, without a step."""

    def call(flags):
        def reached(_, job, step, feed, *others):
            found.extend([feed, job.steps])
            raise SystemExit(0)

        found = []
        shutil.rmtree("run", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(launch, "Loop", reached)
            patch.setattr(launch, "first_state", lambda *_: None)
            err = minillm(f"{TRAIN} {flags}").err
        return *found, err

    return call


def letters(*names):
    save_byte_tokenizer()
    for name in names:
        write_lines(f"{name}.jsonl", [{"text": name * 31}] * 100)


@pytest.mark.parametrize("weights", [(3, 1), (0.2, 0, 0.7, 0.1), (1, 1e-3)])
def test_every_stretch_has_the_mix_and_every_epoch_each_sequence(weights):
    counts = [7, 5, 11, 3][: len(weights)]
    picks = picker(counts, weights, seed=1)(range(10**12, 10**12 + 3000))
    for source, weight in enumerate(weights):
        taken = np.cumsum([own == source for own, _ in picks])
        assert np.abs(taken - np.arange(1, 3001) * weight / sum(weights)).max() <= len(weights)
    firsts = [index for source, index in picker(counts, weights, 1)(range(99)) if source == 0]
    assert sorted(firsts[:7]) == sorted(firsts[7:14]) == [*range(7)] and firsts[:7] != firsts[7:14]
    assert picker(counts, weights, 1)([10**12 + 77]) == picks[77:78]


def test_weights_mix_raw_files_with_a_store_and_the_epochs_are_stated(feed_of, minillm):
    letters("a", "b")
    minillm("prepare b.jsonl --out b --tokenizer bytes")
    feed, _, err = feed_of("--data a.jsonl b --data-weights 3 1 --steps 97")
    words = open_prepared("b").tokenizer
    rows = [row for step in range(10) for row in feed.batches(step, range(8)).tokens]
    assert Counter(words.decode(row[:1]) for row in rows) == {"a": 60, "b": 20}
    assert "gets 75% of 97 steps: 6 epochs" in err and "gets 25% of 97 steps: 2 epochs" in err
    assert [(x.name, x.weight) for x in feed.validation] == [("a.jsonl", 3), ("b", 1)]
    assert "2 data_weights for 1" in minillm(f"{TRAIN} --data b --data-weights 1 2", code=2).err


def test_every_source_gives_some_of_its_end(prepared):
    letters("a", "b", "c")
    made = prepared("a.jsonl b.jsonl c.jsonl", "--validation-fraction 0.05")
    assert [made.held_out.count(x * 31) for x in "abc"] == [5, 5, 5]
    assert [made.text.count(x * 31) for x in "abc"] == [95, 95, 95]
    assert (made.store.train.n_bytes, made.store.validation.n_bytes) == (285 * 31, 15 * 31)
    rows = [{"prompt": str(n), "completion": "xy"[n > 9] * (n % 3 + 1)} for n in range(20)]
    made = prepared(f"{write_lines('x.jsonl', rows[:10])} {write_lines('y.jsonl', rows[10:])}", "")
    assert made.held_out == "9x<|endoftext|>19yy<|endoftext|>"
    assert made.store.validation.first_answers[:].tolist() == [1, 2]


def test_many_short_files_give_only_their_share(prepared):
    write_files({f"{n}.txt": f"word{n:02}" for n in range(100)})
    made = prepared(" ".join(f"{n}.txt" for n in range(100)), "--validation-fraction 0.05")
    assert made.held_out.count("word") in (4, 5)


def test_a_mixed_run_validates_on_each_set_and_resumes_without_its_files(minillm):
    letters("a", "b", "v")
    Path("d").mkdir()
    for name in ("a", "v"):
        Path(f"{name}.jsonl").rename(f"d/{name}.jsonl")
    write_lines("w.jsonl", [{"prompt": "a", "completion": "aaa"}] * 3)
    line = f"{TRAIN} --data d b.jsonl --data-weights 1 2 --validation-data d/v.jsonl w.jsonl"
    line += " --tokenizer bytes --schedule-steps 4"
    minillm(f"{line} --steps 4")
    Path("run").rename("whole")
    assert "given as validation data" in minillm(f"{line} --steps 2").err
    assert [len(open_prepared(f"run/{x}").train.tokens) for x in ("tokens", "sets/1")] == [3200] * 2
    assert "data_weights was" in minillm(f"{line} --steps 3".replace("1 2", "2 1"), code=2).err
    assert "data differs" in minillm(f"{line} --steps 3".replace(" w.jsonl", ""), code=2).err
    minillm(f"{line} --steps 3")
    shutil.rmtree("d")
    minillm("train --out run --steps 4")
    assert metrics("run") == metrics("whole")
    each = [metrics("run", f"val_loss/{name}")[-1] for name in ("v.jsonl", "w.jsonl")]
    assert metrics("run", "val_loss")[-1] == pytest.approx(np.mean(each))
    scored = json.loads(minillm("eval run --data w.jsonl --json").out)
    assert scored["loss"] == pytest.approx(each[1], rel=1e-5)


@pytest.mark.parametrize("most_read", [0, 99])
@pytest.mark.parametrize("sizes", [[33], [5, 40]])
def test_no_shuffle_keeps_the_stored_order(sizes, most_read, feed_of, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_ROWS_READ", most_read)
    write_lines("ids.jsonl", [{"input_ids": [n] * sizes[n % len(sizes)]} for n in range(20)])
    feed, steps, _ = feed_of("--data ids.jsonl --no-shuffle --validation-fraction 0 --epochs 1.5")
    batches = [feed.batches(step, range(8)) for step in range(steps)]
    assert [x for batch in batches for x in batch.tokens[:, 0]] == [*range(20), *range(12)]
    assert batches[0].mask.sum(1).tolist()[:2] == [min(sizes[0], 33) - 1, 32]


def test_no_shuffle_packs_examples_in_their_order(feed_of):
    rows = [{"input_ids": [n] * (4 + n), "loss_mask": [0, 0] + [1] * (2 + n)} for n in range(1, 20)]
    feed, *_ = feed_of(f"--data {write_lines('ids.jsonl', rows)} --no-shuffle")
    tokens = feed.batches(0, range(8)).tokens.ravel().tolist()
    assert [*dict.fromkeys(filter(None, tokens))] == [*range(1, 17)]


def test_epochs_set_the_steps_and_the_schedule(minillm):
    letters("a")
    line = f"{TRAIN} --data a.jsonl --tokenizer bytes --batch-size 40"
    minillm(f"{line} --epochs 1")
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["steps"], settings["schedule_steps"]) == (3, 3)
    assert "from 3 to 5 steps" in minillm(f"{line} --epochs 2").err
    assert "not both" in minillm(f"{line} --epochs 2 --steps 5", code=2).err
    with pytest.raises(minillm_jax.InputError, match="batches or epochs"):
        minillm_jax.train(batches=[], epochs=1, out="other")
