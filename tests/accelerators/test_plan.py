"""`minillm plan` for GPUs. Compiling needs XLA's CUDA plugin, which only `.venv-cuda` has."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from minillm_jax import InputError
from minillm_jax._base.hardware import stated_rates
from minillm_jax._plan.cards import CARDS
from minillm_jax._plan.program import Program
from minillm_jax._plan.topology import parse_topology
from tests.support import TINY

HAS_PLUGIN = importlib.util.find_spec("jax_plugins")
compiles = pytest.mark.skipif(not HAS_PLUGIN, reason="No CUDA plugin here.")
pytestmark = pytest.mark.optimized

PROGRAM = """HloModule step

%take (stack: f32[4,100], at: s32[]) -> bf16[100] {
  %stack = f32[4,100]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %row = f32[1,100]{1,0} dynamic-slice(%stack, %at, %at), dynamic_slice_sizes={1,100}
  ROOT %rounded = bf16[100]{0} convert(%row)
}

%multiply (x: bf16[100]) -> bf16[] {
  %x = bf16[100]{0} parameter(0)
  ROOT %product = bf16[] dot(%x, %x)
}

%body (all: f32[4,100]) -> f32[4,100] {
  %all = f32[4,100]{1,0} parameter(0)
  %turn = s32[] constant(0)
  %one = bf16[100]{0} fusion(%all, %turn), calls=%take, metadata={op_name="step/jvp(ffn)/norm/mul"}
  %two = bf16[] fusion(%one), calls=%multiply
  %sent = ((bf16[]), bf16[]) all-reduce-start(%two)
}

ENTRY %main (start: f32[4,100]) -> f32[4,100] {
  %start = f32[4,100]{1,0:T(8,128)} parameter(0)
  %again = f32[4,100]{0,1} copy(%start)
  ROOT %end = f32[4,100] while(%again), body=%body, backend_config={"known_trip_count":{"n":"4"}}
}
"""


def test_bytes_are_counted_by_scope_and_by_loop_and_never_in_a_matmul():
    program = Program(PROGRAM)
    assert program.bytes_by_scope() == {"other": 3200, "norm": 4 * (400 + 4 + 200)}
    assert program.bytes_by_scope(whole=True)["norm"] == 4 * (1600 + 4 + 200)
    assert program.collectives() == {"all-reduce": 1}


@pytest.mark.parametrize("card", CARDS)
def test_each_card_has_a_name_and_its_rates(card):
    topology = parse_topology(f" {card.upper()}-16")
    assert (topology.name, topology.chips) == (f"{card}-16", 16)
    bandwidth = CARDS[card].gigabytes_per_s * 1e9
    assert stated_rates(topology.kind).bandwidth == pytest.approx(bandwidth, rel=0.12)


@pytest.mark.parametrize(
    ("name", "cause"), [("h100", "number of cards"), ("h100-12", "multiple of 8"), ("t4-1", "h200")]
)
def test_an_unknown_topology_is_refused_with_the_choices(name, cause):
    with pytest.raises(InputError, match=cause):
        parse_topology(name)


@pytest.mark.skipif(HAS_PLUGIN, reason="The CUDA plugin is here.")
def test_without_the_plugin_the_extra_is_named(minillm):
    assert "`gpu-compiler` extra" in minillm("plan --topology h100-1", code=2).err


def plan(line, code=0, **environment):
    command = [sys.executable, "-m", "minillm_jax", "plan", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in line else done.stdout


@compiles
def test_packed_examples_cost_an_h100_about_what_documents_do():
    line = "--json --topology h100-1 --preset minillm-124m --n-layers 2 --batch-size 32"
    plain, packed = plan(line), plan(f"{line} --packed")
    for found in (plain, packed):
        assert found["fits"] and found["attention"] == "cudnn" and "cuDNN" in found["stand_ins"][0]
    scopes = plain["bytes_outside_matmuls"]["by_scope"]
    logits = 2 * 32 * 1024 * 50304
    assert 3 * logits < scopes["loss"] < 3.3 * logits  # Read twice in bfloat16, and written once.
    assert scopes.keys() >= {"norm", "ffn", "rope", "optimizer", "stand-in"}
    assert packed["peak_bytes"] < 1.1 * plain["peak_bytes"]
    assert packed["bytes_outside_matmuls"]["total"] < 1.1 * sum(scopes.values())


@compiles
@pytest.mark.parametrize("topology", ["a100-40gb-2", "h100-16", "b200-4"])
def test_fsdp_gathers_and_scatters(topology):
    chips = parse_topology(topology).chips
    shown = plan(f"--topology {topology} {TINY} --batch-size 16 --mesh fsdp={chips} --dropout 0.1")
    assert all(x in shown for x in ("fits", "all-gather", "reduce-scatter", "roofline", "cudnn"))


@compiles
def test_the_share_that_jax_takes_decides_what_fits():
    line = "--json --topology h100-1 --preset minillm-124m --n-layers 2 --batch-size 32"
    found = plan(line, XLA_PYTHON_CLIENT_MEM_FRACTION="0.028")
    assert found["fits"] and found["microbatch_size"] < 32 and found["remat"] == "none"
