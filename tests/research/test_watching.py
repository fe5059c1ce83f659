"""Samples, callbacks that hear of the start and the end, plots, and Weights & Biases."""

import contextlib
import json
import shutil
import signal
from pathlib import Path

import pytest

from minillm_jax import Callback, CheckFailed, train
from tests.support import TINY, error, finish, metrics, random_tokens, sharp_model, start

TRAIN = f"train --data corpus.txt {TINY} --schedule-steps 6 --eval-every 2 --save-every 2"


@pytest.mark.slow
def test_samples_are_what_generate_gives_and_a_resume_repeats_none(corpus, minillm):
    prompts = ["The value", "a, b <b>"]
    minillm(f"{TRAIN} --out run --steps 4 --sample-tokens 8 --sample-prompts", *prompts)
    shutil.rmtree("run/checkpoints/4")
    minillm("train --out run --steps 6")
    rows = list(map(json.loads, Path("run/samples.jsonl").read_text().splitlines()))
    assert [(x["step"], x["prompt"]) for x in rows] == [(n, x) for n in (2, 4, 6) for x in prompts]
    flags = [word for prompt in prompts for word in ("--prompt", prompt)]
    printed = minillm("generate run --step 4 --max-new-tokens 8", *flags).out
    assert printed == "\n---\n".join(x["prompt"] + x["text"] for x in rows[2:4]) + "\n"
    assert "needs --sample-prompts" in minillm(f"{TRAIN} --out b --sample-chat", code=2).err


def test_a_callback_hears_of_the_start_and_of_any_end():
    heard, first = [], sharp_model()

    class Listening(Callback):
        def on_start(self, step, model):
            heard.append((step, error(model().embed[...], first.embed[...])))

        def on_end(self):
            heard.append("end")

    options = {"batches": lambda _: random_tokens(2, 9), "callbacks": [Listening()], "steps": 5}
    with pytest.raises(CheckFailed):
        train(model=first, out="run", lr=1e30, **options)
    assert heard == [(0, 0), "end"]


def test_runs_are_plotted_by_step_tokens_or_time(corpus, minillm, monkeypatch):
    figures = pytest.importorskip("matplotlib.figure")
    drawn = []
    monkeypatch.setattr(figures.Figure, "savefig", lambda self, *_, **__: drawn.append(self))
    minillm(f"{TRAIN} --out a --steps 2")
    minillm(f"{TRAIN} --out b --steps 2 --seq-len 16")
    for by in ("step", "tokens", "time"):
        minillm(f"plot a b --by {by}")
    ends = [[line.get_xdata()[-1] for line in figure.axes[0].lines] for figure in drawn]
    minutes = [
        sum(n / x for x in metrics(run, "tokens_per_s")) / 60 for run, n in (("a", 256), ("b", 128))
    ]
    assert ends[:2] == [[2] * 6, [512] * 3 + [256] * 3]
    assert ends[2] == pytest.approx([minutes[0]] * 3 + [minutes[1]] * 3)


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("home").resolve()))
    return pytest.importorskip("wandb")


def wandb_records(run):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(Path(run, "wandb").glob("offline-run-*/*.wandb"))
    return [Record.FromString(x) for file in files for x in records_in(file.read_bytes())]


@pytest.mark.isolated
def test_wandb_hears_how_a_run_ended_and_the_callers_own_goes_on(wandb):
    def ending(out, callback=lambda event: None, lr=1e-3):
        with contextlib.suppress(SystemExit, CheckFailed):
            settings = {"out": out, "steps": 3, "lr": lr, "warmup_steps": 0, "wandb": "tests"}
            train(model=sharp_model(), batches=lambda _: ids, callbacks=[callback], **settings)
        assert wandb.run is own
        return out

    ids, own = random_tokens(2, 9), wandb.init(project="mine")
    preempt = lambda event: signal.raise_signal(signal.SIGTERM)  # noqa: E731
    runs = [ending("finished"), ending("diverged", lr=1e30), ending("preempted", preempt)]
    own.log({"still": 1})
    wandb.teardown()
    found = [
        [
            x.exit.exit_code if x.HasField("exit") else "preempting"
            for x in wandb_records(run)
            if x.WhichOneof("record_type") in ("exit", "preempting")
        ]
        for run in runs
    ]
    assert found == [[0], [1], ["preempting", 1]]


@pytest.mark.isolated
def test_wandb_goes_on_with_the_same_run(corpus, wandb):
    finish(start(f"{TRAIN} --out run --steps 3 --wandb team/tests --sample-prompts The"))
    finish(start("train --out run --steps 5"))
    runs, rows = [], []
    for record in wandb_records("run"):
        runs += [(record.run.entity, record.run.project, record.run.run_id)] * record.HasField(
            "run"
        )
        items = {x.key or x.nested_key[0]: x.value_json for x in record.history.item}
        rows += [items] * bool(items)
    assert runs == [("team", "tests", json.loads(Path("run/run.json").read_text())["id"])] * 2
    assert [int(row["_step"]) for row in rows] == [1, 2, 3, 4, 5]
    assert [float(row["loss"]) for row in rows] == metrics("run")
    assert ["samples" in row for row in rows] == [False, True, True, True, True]


def records_in(log):
    """Of a LevelDB log, after wandb's header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(log):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record, at = record + log[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or its last part.
            yield record
            record = b""
