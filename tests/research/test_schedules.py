"""Warm-up, stable and decay; cool-downs from a checkpoint; kept steps; scaled schedules."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bridge
from tests.support import TINY, assert_same_bits, metrics, stored_state

TRAIN = f"train --data corpus.txt {TINY}"
PICO = f"{TRAIN} --preset pico-tiny --n-kv-heads 2"


def steps_in(run):
    return sorted(int(path.name) for path in Path(run, "checkpoints").iterdir())


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@pytest.mark.slow
def test_a_branch_is_the_run_that_would_have_cooled_down_there(corpus, minillm):
    line = f"{TRAIN} --schedule wsd --lr 0.01 --warmup-steps 2"
    minillm(f"{line} --out long --steps 10 --save-at 4 --keep 1 --save-every 2")
    np.testing.assert_allclose(metrics("long", "lr"), [0, 0.005, *[0.01] * 7, 0.005])
    before = contents("long")
    branch = "train --cooldown-from long/checkpoints/4 --out branch"
    minillm(f"{branch} --cooldown-steps 4")
    assert "at step 8 already" in minillm(f"{branch} --cooldown-steps 4").err
    minillm(f"{line} --out short --steps 8 --cooldown-steps 4")
    assert metrics("branch") == metrics("short")
    np.testing.assert_allclose(metrics("branch", "lr")[4:], [0.01, 0.0075, 0.005, 0.0025])
    assert_same_bits(stored_state("branch"), stored_state("short"))

    for flags, cause in {
        "long/checkpoints/4 --out long/inside": "outside",
        "long/checkpoints/3 --out a": "no checkpoint 3",
        "long --out b": "learning rate of long is 0",
        "long/checkpoints/4 --out c --steps 3": "is the total",
        "long/checkpoints/4 --out d --schedule cosine": "give --branch-from",
        "long/checkpoints/4 --out short": "cooldown_from was None",
        "corpus.txt --out e": "no run of ours",
    }.items():
        assert cause in minillm(f"train --cooldown-from {flags}", code=2).err
    assert contents("long") == before


def test_a_branch_of_a_cosine_run_falls_from_the_rate_that_it_had(corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 6 --save-at 3")
    minillm("train --cooldown-from run/checkpoints/3 --out branch --steps 5")
    rate = metrics("run", "lr")[3]
    assert metrics("branch", "lr")[3:] == [rate, rate / 2]


@pytest.mark.slow
def test_named_steps_are_kept_and_open_by_their_numbers(corpus, minillm):
    line = f"{TRAIN} --out run --keep 1 --save-every 3 --eval-every 0 --schedule-steps 12"
    assert "does not reach --save-at 99" in minillm(f"{line} --steps 9 --save-at log,5 99").err
    minillm(f"{line} --steps 12 --save-at 9")
    assert steps_in("run") == [0, 1, 2, 4, 5, 8, 9, 12]

    minillm(f"{TRAIN} --out five --steps 5 --schedule-steps 12")
    assert_same_bits(bridge.load("run", step=5).weights(), bridge.load("five").weights())
    for command in ("eval {} --data corpus.txt --json", "generate {} --prompt The"):
        found, expected, last = (
            minillm(command.format(x)).out for x in ("run --step 5", "five", "run")
        )
        assert found == expected != last
    untrained = json.loads(minillm("eval run --step 0 --data corpus.txt --json").out)
    assert untrained["loss"] == pytest.approx(np.log(300), abs=0.05)
    minillm("convert run out --to llama --step 5")
    assert_same_bits(bridge.load("out").weights(), bridge.load("five").weights())
    assert "it has [0, 1, 2" in minillm("inspect run --step 3", code=2).err
    assert "no checkpoint 5" in minillm("inspect out --step 5", code=2).err
    for typed in ("1,000", "-1", "ten", "1.5"):
        assert "save_at has" in minillm(f"{TRAIN} --out other --save-at={typed}", code=2).err


def test_a_run_resumes_from_step_0(corpus, minillm):

    minillm(f"{TRAIN} --out run --steps 2 --save-at 0")
    expected = stored_state("run")
    shutil.rmtree("run/checkpoints/2")
    minillm("train --out run")
    assert_same_bits(stored_state("run"), expected)


@pytest.mark.slow
def test_a_short_pico_run_is_told_of_the_flag_that_scales_its_schedule(corpus, minillm):
    notice = minillm(f"{PICO} --out plain --steps 2 --schedule-steps 200000").err
    assert "inside its warmup" in notice and "--scale-schedule" in notice
    assert metrics("plain", "lr") == [0, 3e-4 / 2500]

    line = f"{PICO} --out run --scale-schedule --warmup-steps 250 --schedule-steps 1000"
    assert "--scale-schedule" not in minillm(f"{line} --steps 8").err
    minillm(f"{line} --steps 8")  # The same command is accepted again.
    expected = 3e-4 * np.array([0, 3, 6, 5, 4, 3, 2, 1]) / 6
    np.testing.assert_allclose(metrics("run", "lr"), expected)

    minillm(f"{PICO} --out preset --scale-schedule --steps 80")
    settings = json.loads(Path("preset/run.json").read_text())["settings"]
    assert (settings["warmup_steps"], settings["schedule_steps"]) == (1, 80)
