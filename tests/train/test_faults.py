"""Real processes, killed and starved."""

import os
import random
import resource
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import TINY, assert_same_bits, finish, metrics, start, stored_state

KILLS = int(os.environ.get("MINILLM_KILLS", "3"))
TRAIN = f"train --data corpus.txt {TINY} --schedule-steps 100"


def lines(run):
    file = Path(run, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0


def wait_for_step(step, run, process):
    deadline = time.monotonic() + 240
    while lines(run) < step:
        assert process.poll() is None, finish(process, None)
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_undisturbed(line, steps, minillm):
    minillm(f"{line} --out calm --steps {steps} --save-every {steps}")
    assert metrics("run", "step") == list(range(1, steps + 1))
    assert metrics("run") == metrics("calm")
    assert_same_bits(stored_state("run"), stored_state("calm"))


@pytest.mark.slow
def test_kill_9_at_random_moments_changes_no_bit(corpus, minillm):
    line, chance = f"{TRAIN} --dropout 0.1", random.Random(0)
    for _ in range(KILLS):
        # With a save every other step, most of the time is spent inside one.
        process = start(f"{line} --out run --steps 100000 --save-every 2")
        wait_for_step(lines("run") + chance.randint(1, 6), "run", process)
        time.sleep(chance.random() * 0.3)
        process.kill()
        finish(process, -signal.SIGKILL)
    steps = lines("run") + 3
    minillm(f"{line} --out run --steps {steps}")
    assert_undisturbed(line, steps, minillm)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_next_step_and_a_second_trainer_is_refused(number, corpus, minillm):
    process = start(f"{TRAIN} --out run --steps 100000 --save-every 100000 --eval-every 0")
    wait_for_step(3, "run", process)
    second = minillm(f"{TRAIN} --out run", code=2)
    process.send_signal(number)
    output = finish(process, 128 + number)
    assert f"saved at step {lines('run')};" in output
    assert "Another trainer" in second.err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [str(lines("run"))]
    steps = lines("run") + 2
    minillm(f"{TRAIN} --out run --steps {steps}")
    assert_undisturbed(TRAIN, steps, minillm)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 2 --keep 1")
    before = stored_state("run")
    process = start(f"{TRAIN} --out run --steps 4")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    output = finish(process, 2)
    assert "could not be written" in output
    assert_same_bits(stored_state("run"), before)
    minillm(f"{TRAIN} --out run --steps 4")
    assert_undisturbed(TRAIN, 4, minillm)


def two_hosts(line, folders=(".", ".")):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --num-processes 2"
    return [
        start(f"{line} {joining} --process-id {index}", devices=2, cwd=folder)
        for index, folder in enumerate(folders)
    ]


@pytest.mark.isolated
@pytest.mark.parametrize("victim", [0, 1])
def test_two_hosts_train_as_one_through_a_signal_and_a_kill(victim, corpus, minillm):
    line = f"{TRAIN} --out run --mesh data=2,fsdp=2 --save-every 5 --eval-every 10"
    hosts = two_hosts(f"{line} --steps 100000")
    wait_for_step(3, "run", hosts[0])
    hosts[victim].terminate()
    for output in [finish(host, 128 + signal.SIGTERM) for host in hosts]:
        assert f"saved at step {lines('run')};" in output

    hosts = two_hosts(f"{line} --steps 100000")
    wait_for_step(lines("run") + 7, "run", hosts[0])
    hosts[victim].kill()
    for host in hosts:
        finish(host, None)
        assert host.returncode != 0

    steps = lines("run") + 3
    for host in two_hosts(f"{line} --steps {steps}"):
        finish(host)
    minillm(f"{TRAIN} --out alone --steps {steps}")
    assert metrics("run", "step") == list(range(1, steps + 1))
    np.testing.assert_allclose(metrics("run"), metrics("alone"), atol=1e-5)


@pytest.mark.isolated
def test_hosts_that_see_different_folders_are_refused(corpus):
    Path("elsewhere").mkdir()
    for host in two_hosts(f"{TRAIN} --out run", folders=(".", "elsewhere")):
        assert "Not every host sees the same" in finish(host, 2)
