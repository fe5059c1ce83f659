"""A run goes on as it was or stops, and keeps the steps that it has paid for."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bridge
from minillm_jax import CheckFailed, InputError, train
from minillm_jax._checkpoint import checkpoint
from tests.models import Bigram, Foreign, windowed
from tests.support import (
    ROOT,
    TINY,
    assert_same_bits,
    finish,
    metrics,
    random_tokens,
    start,
    stored_state,
)

TRAIN = f"train {TINY} --data corpus.txt"


def run(*callbacks, **more):
    options = {"model": Bigram(nnx.Rngs(0)), "optimizer": optax.sgd(0.1), "steps": 6, "out": "run"}
    options["batches"] = lambda step: random_tokens(2, 5, seed=step)
    return train(callbacks=callbacks, **options | more)


def saved(folder="run"):
    return sorted(int(x.parent.name) for x in Path(folder).glob("checkpoints/*/checkpoint.json"))


def edit(folder="run", drop=(), **changes):
    path = Path(folder, "run.json")
    record = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in record.items() if key not in drop}))


def as_format_4(folder="run"):
    edit(folder, ("structure", "init", "first_val_loss", "has_saved", "files"), format_version=4)


@pytest.mark.slow
def test_a_converted_run_goes_on_as_the_run_would(corpus, minillm):
    line = f"{TRAIN} --seq-len 16 --seed 5 --schedule-steps 4 --save-at 2 --keep 7"
    minillm(f"{line} --out run --steps 4 --validation-fraction 0.3")
    minillm("convert run/checkpoints/2 moved --to jax --with-optimizer")
    minillm("train --out moved --data corpus.txt")
    assert_same_bits(stored_state("moved"), stored_state("run"))
    assert json.loads(Path("moved/run.json").read_text())["settings"]["keep"] == 7


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.slow
def test_a_changed_module_stops_a_resume(is_old):
    run(model=windowed(), steps=1)
    if is_old:
        as_format_4()
    other = windowed()
    other.layers[0].attention.window = 4
    with pytest.raises(InputError, match=r"window (was|is) 3.* now .*4"):
        run(model=other, steps=2)
    assert saved() == [1]
    run(model=other, steps=2, allow="changed-code")
    edit(module="The same, in other words")
    run(model=other, steps=3)


def test_a_change_in_a_module_that_is_not_ours_stops_a_resume():
    run(model=Foreign(nnx.Rngs(0)), steps=1)
    with pytest.raises(InputError, match=r"dropout.rate was 0.1, now 0.2"):
        run(model=Foreign(nnx.Rngs(0), dropout=0.2), steps=2)
    run(model=Foreign(nnx.Rngs(1)), steps=2)


def with_attributes(**attributes):
    model = Bigram(nnx.Rngs(0))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def scaled_loss(model, batch, scale=1):
    picked = jnp.take_along_axis(nnx.log_softmax(model(batch.tokens)), batch.targets[..., None], -1)
    return -scale * jnp.where(batch.mask, picked[..., 0], 0).sum() / batch.mask.sum()


def test_each_kind_of_setting_is_seen():
    own = {"table": {"a": 1}, "kind": signal.SIGHUP, "scale": 1, "act": partial(nnx.elu, alpha=1)}
    run(model=with_attributes(**own), loss_fn=partial(scaled_loss, scale=1), steps=1)
    changes = {"table": {"a": 2}, "kind": signal.SIGINT, "act": partial(nnx.elu, alpha=2), "new": 1}
    for name, value in changes.items():
        with pytest.raises(InputError, match=f"differs from the run's: {name} was"):
            run(model=with_attributes(**own | {name: value}), loss_fn=partial(scaled_loss, scale=1))
    with pytest.raises(InputError, match=r"now scaled_loss\(scale=2\)"):
        run(model=with_attributes(**own), loss_fn=partial(scaled_loss, scale=2))
    run(model=with_attributes(**own | {"scale": 1.0}), loss_fn=partial(scaled_loss, scale=1))


def test_a_batch_in_which_nothing_counts_adds_nothing_to_an_own_loss():
    ids = random_tokens(2, 5)
    run(batches=lambda step: (ids, np.where(step == 1, -100, ids)), loss_fn=scaled_loss, steps=3)
    run(batches=lambda step: (ids, ids), loss_fn=scaled_loss, steps=2, out="plain")
    first, second = metrics("plain")
    assert metrics("run") == [first, 0, second]


def test_steps_at_a_rate_of_0_are_refused():
    wsd = {"optimizer": "adamw", "schedule": "wsd", "save_every": 2}
    with pytest.raises(InputError, match="is 0 after step 4"):
        run(**wsd, schedule_steps=4)
    run(**wsd)
    with pytest.raises(InputError, match="is 0 after step 6"):
        run(**wsd, steps=7)
    assert saved() == [2, 4, 6] and min(metrics("run", "lr")) > 0


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_that_has_saved_never_starts_again(is_old):
    run()
    if is_old:
        as_format_4()
    shutil.move("run/checkpoints", "archive")
    with pytest.raises(InputError, match="has saved before"):
        run()
    assert len(metrics("run")) == 6


def test_a_run_that_starts_again_removes_only_its_own_files():
    with pytest.raises(ZeroDivisionError):
        run(batches=lambda step: 1 / 0, batch_size=2, seq_len=4)
    Path("run/chat_template.jinja").write_text("mine")
    with pytest.raises(InputError, match=r"chat_template\.jinja is in the way"):
        run()
    Path("run/chat_template.jinja").unlink()
    run()


def test_a_link_in_a_run_is_not_written_through():
    run(steps=1)
    Path("precious").write_text("mine")
    Path("run/.run.json.writing").symlink_to(Path("precious").resolve())
    with pytest.raises(OSError, match="symbolic"):
        run(steps=2)
    assert Path("precious").read_text() == "mine"


@pytest.mark.slow
def test_a_fine_tune_tells_where_it_began(corpus, minillm):
    minillm(f"{TRAIN} --out base --steps 10")
    began = metrics("base", "val_loss")[-1]
    line = "train --init base --data corpus.txt --out run --batch-size 8 --lr 1 --schedule constant"
    assert f"Step 0: validation loss {began:.4f}" in minillm(f"{line} --steps 1").err
    assert f"and was {began:.4f} before" in minillm(f"{line} --steps 2").err
    assert json.loads(Path("run/run.json").read_text())["first_val_loss"] == pytest.approx(began)
    assert metrics("run", "step") == [1, 2]


@pytest.mark.parametrize("fault", ["loader", "loader exits", "ids", "mask", "callback", "exit"])
def test_an_error_saves_first_and_the_run_resumes_exactly(fault):
    def batches(step):
        ids = random_tokens(2, 5, seed=step)
        faulty = {"loader": lambda: 1 / 0, "ids": lambda: ids + 1000, "loader exits": sys.exit}
        faulty["mask"] = lambda: (ids[:, :-1], ids[:, 1:], np.full((2, 4), np.nan))
        return faulty[fault]() if step == 3 and fault in faulty else ids

    def callback(event):
        if event.step == 3 and fault in ("callback", "exit"):
            raise KeyError if fault == "callback" else SystemExit

    with pytest.raises((ZeroDivisionError, InputError, KeyError, SystemExit)):
        run(callback, batches=batches)
    assert saved() == [3] and metrics("run", "step") == [1, 2, 3]
    run(), run(out="whole")
    assert metrics("run") == metrics("whole")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGPIPE])
def test_a_lost_terminal_saves_first(ending, corpus):
    process = start(f"{TRAIN} --out run --steps 1000000 --save-every 1000000 --eval-every 20")
    while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
        assert process.poll() is None, finish(process)
        time.sleep(0.05)
    process.stdout.close() if ending == signal.SIGPIPE else process.send_signal(ending)
    assert process.wait(120) == 128 + ending
    assert saved()[-1] == metrics("run", "step")[-1]
    process.stdout.close()


@pytest.mark.parametrize(("line", "closed", "code"), [("--help", 1, 141), ("nonsense", 2, 2)])
def test_a_closed_pipe_is_no_success(line, closed, code):
    reader, writer = os.pipe()
    os.close(reader)
    stream = {"stdout" if closed == 1 else "stderr": writer}
    command = [sys.executable, "-m", "minillm_jax", line]
    assert subprocess.run(command, cwd=ROOT, check=False, **stream).returncode == code
    os.close(writer)


@pytest.mark.parametrize("steps", [3, 9])
def test_the_last_checkpoint_that_gave_a_finite_step_stays(steps):
    rate = optax.piecewise_constant_schedule(0.1, {2: 1e38})  # Step 3 ruins the weights.
    try:
        run(optimizer=optax.sgd(rate), steps=steps, save_every=1, keep=1)
    except CheckFailed:
        assert steps == 9
    assert saved() == [2, 3]
    ids = random_tokens(1, 4)
    assert np.isfinite(bridge.load("run", step=2, into=Bigram(nnx.Rngs(0)))(ids)).all()
    run(out="sound", save_every=1, keep=1)
    assert saved("sound") == [6]


def test_a_save_does_not_read_the_earlier_checkpoints(monkeypatch):
    opened, usual = [], checkpoint.Checkpoint.__init__
    monkeypatch.setattr(
        checkpoint.Checkpoint, "__init__", lambda self, x: opened.append(x) or usual(self, x)
    )
    run(steps=8, save_every=1, save_at=[1, 2, 3], keep=2)
    assert saved() == [1, 2, 3, 7, 8] and len(opened) == len(set(opened)) == 6
