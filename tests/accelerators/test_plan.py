"""`minillm plan` for GPUs. Compiling needs XLA's CUDA plugin, which only `.venv-cuda` has."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from minillm_jax import InputError
from minillm_jax._base.hardware import stated_rates
from minillm_jax._ops.fused import Use
from minillm_jax._plan.cards import CARDS
from minillm_jax._plan.cudnn import workspace
from minillm_jax._plan.program import Program
from minillm_jax._plan.topology import parse_topology
from scripts.accelerator.speed import levers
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
    assert program.bytes_by_scope(matmuls=True) == {"other": 4 * (200 + 2)}
    assert program.collectives() == {"all-reduce": 1}
    assert program.bytes_sent() == {"all-reduce": 4 * 2}


@pytest.mark.parametrize(
    ("use", "usual", "deterministic"),
    [
        (Use(1024, 12, 12, 64, rows=32), 98, 770),
        (Use(8192, 32, 8, 128), 257, 4225),
        (Use(32768, 32, 8, 128), 1028, 66052),
    ],
)
def test_the_workspace_is_what_cudnn_9_19_asks_for_on_an_h100(use, usual, deterministic):
    assert [round(workspace(use, x) / 2**20) for x in (False, True)] == [usual, deterministic]


def test_a_tpu7x_has_two_devices_a_chip():
    slice_ = parse_topology("tpu7x-16")
    assert (slice_.grid, slice_.chips, slice_) == ("2x2x2", 16, parse_topology("v7x-16"))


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


def plan(line, code=0, first="", **environment):
    program = f"{first}\nfrom minillm_jax._cli.main import main; main()"
    command = [sys.executable, "-c", program, "plan", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout) if "--json" in line else done.stdout


@compiles
def test_packed_examples_cost_an_h100_about_what_documents_do():
    line = "--json --topology h100-1 --preset minillm-124m --n-layers 2 --batch-size 32"
    plain, packed = plan(line), plan(f"{line} --packed")
    for found in (plain, packed):
        assert found["fits"] and found["attention"] == "cudnn"
    scopes = plain["bytes_outside_matmuls"]["by_scope"]
    logits = 2 * 32 * 1024 * 50304
    assert 3 * logits < scopes["loss"] < 3.3 * logits  # Read twice in bfloat16, and written once.
    assert scopes.keys() >= {"norm", "ffn", "rope", "optimizer"}
    assert plain["bytes_in_matmuls"]["kernel"] > 0 and not any(
        plain["roofline"]["waiting_seconds"].values()
    )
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
    found = plan(line, XLA_CLIENT_MEM_FRACTION="0.028")
    assert found["fits"] and found["microbatch_size"] < 32 and found["remat"] == "none"


SMALL = "--json --preset minillm-124m --n-layers 1 --save-program step.txt"
PARAMETERS = 50304 * 768 + 4 * 768**2 + 3 * 768 * 2048


def cudnn_calls():
    return re.findall(r'custom_call_target="__cudnn\$fmha(\w+)"', Path("step.txt").read_text())


@compiles
@pytest.mark.parametrize(
    ("more", "fsdp"),
    [
        ("--microbatch-size 1", 1),
        ("--microbatch-size 4 --packed", 1),
        ("--microbatch-size 1 --mesh data=2,fsdp=4", 4),
    ],
)
def test_each_gradient_crosses_the_data_axis_once_a_step(more, fsdp):
    found = plan(f"{SMALL} --topology h100-8 --batch-size 32 {more}")
    assert found["bytes_sent"]["all-reduce"] == pytest.approx(2 * PARAMETERS / fsdp, rel=0.005)


@compiles
@pytest.mark.parametrize(("remat", "forward"), [("minimal", 1), ("full", 2)])
def test_minimal_remat_keeps_attentions_output(remat, forward):
    plan(f"{SMALL} --topology h100-1 --batch-size 2 --remat {remat}")
    assert cudnn_calls() == ["Softmax"] * forward + ["SoftmaxBackward"]


@compiles
def test_a_deterministic_step_takes_xlas_attention_where_cudnns_workspace_is_too_large():
    line = f"{SMALL} --topology h100-1 --batch-size 1 --context-len 16384 --deterministic"
    roomy = plan(f"{line} --remat none")
    assert roomy["attention"] == "cudnn" and roomy["peak_bytes"] > 2 * 12 * 16384**2
    tight = plan(f"{line} --remat none", XLA_CLIENT_MEM_FRACTION="0.06")
    assert tight["fits"] and "would not fit" in tight["why_this_attention"] and not cudnn_calls()


@compiles
def test_chunks_of_the_loss_that_are_too_small_show_in_the_roofline():
    small = "from minillm_jax._ops import chunked_loss as x; x.FEWEST_ROWS['gpu'] = 128\n"
    small += "x.LOGITS_PER_DEVICE['gpu'] = 1"
    roofline = plan(f"{SMALL} --topology h100-1 --batch-size 8", first=small)["roofline"]
    assert roofline["waiting_seconds"]["loss"] > roofline["matmul_seconds"]


@compiles
def test_the_compiler_knows_the_option_of_every_lever():
    options = [x for lever in levers("gpu", 8) for x in lever.get("compiler_options", ())]
    line = f"--json --topology h100-2 {TINY} --n-layers 1 --compiler-options {' '.join(options)}"
    assert len(options) > 4 and plan(line)["fits"]
