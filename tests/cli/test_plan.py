"""Needs libtpu, which only `.venv-tpu` has. Each plan is a process, as libtpu stays loaded."""

import importlib.util
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minillm_jax._plan.topology import parse_topology
from tests.support import TINY, finish, start

needs_libtpu = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="No libtpu here.")
pytestmark = [pytest.mark.isolated, pytest.mark.optimized]


def plan(line, code=0):
    command = [sys.executable, "-m", "minillm_jax", "plan", "--json", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("name", "chips"), [("v4-8", 4), ("v5litepod-16", 16), ("V5p-128", 64), ("v6e-256", 256)]
)
def test_names_count_cores_or_chips_as_google_does(name, chips):
    assert parse_topology(name).chips == chips


@needs_libtpu
@pytest.mark.parametrize("topology", ["v4-8", "v5e-8", "v5p-16", "v6e-1"])
def test_splash_is_in_the_step_for_each_generation(topology):
    found = plan(f"--topology {topology} --preset pico-tiny --n-layers 2 --seq-len 256 --packed")
    assert found["fits"] and found["attention"] == "splash" and found["remat"] == "none"
    assert found["peak_bytes"] > 12 * 2 * 50304 * 96  # The arguments are included.
    assert bool(found["collectives"]) == (found["chips"] > 1)


@needs_libtpu
def test_the_command_that_it_prints_trains(corpus):
    found = plan(f"--topology v5e-8 {TINY} --dropout 0.1 --steps 2 --mesh fsdp=4,tensor=2")
    assert found["attention"] == "xla"
    line = found["command"].removeprefix("minillm").replace("DATA", "corpus.txt")
    assert "Finished step 2" in finish(start(line, devices=8))


@needs_libtpu
def test_what_does_not_fit_is_made_to_or_fails():
    line = "--topology v5e-1 --preset minillm-124m --batch-size 128"
    pinned = plan(f"{line} --remat none --microbatch-size 128", code=1)
    assert not pinned["fits"] and pinned["peak_bytes"] > pinned["chip_bytes"]
    free = plan(line)
    assert free["fits"] and free["remat"] == "none" and 1 < free["microbatch_size"] < 128


@needs_libtpu
@pytest.mark.parametrize("mesh", ["fsdp=8", "data=2,fsdp=2,tensor=2"])
def test_no_chip_holds_the_whole_batchs_activations(mesh):
    layout = f"--mesh {mesh} --remat full --save-program step.txt"
    plan(f"--topology v5e-8 --vocab-size 512 --context-len 1024 --batch-size 40 {layout}")
    shapes = re.findall(r"(?:bf16|f32)\[([\d,]+)\]", Path("step.txt").read_text())
    gathered = {shape for shape in shapes if re.match(r"(40,1024|40960),\d", shape)}
    assert shapes and not {s for s in gathered if math.prod(map(int, s.split(","))) > 40960}
