"""The step that `train` runs, compiled for devices that are not there, and what it will cost."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax

from minillm_jax._hardware import stated_rates
from minillm_jax._limits import require_within
from minillm_jax._model.weights import flops_per_token
from minillm_jax._plan.program import Program
from minillm_jax._plan.topology import Topology
from minillm_jax._sharding import MeshShape, possible_meshes
from minillm_jax._train.compiled import Compiled, compile_ahead
from minillm_jax._train.placement import place
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.search import search
from minillm_jax._train.step import trace_step
from minillm_jax._train.workload import Workload

STATE_BYTES_PER_PARAMETER = 12


def best_layout(resolved: Resolved, topology: Topology, packed: bool) -> Compiled:
    work = resolved.workload
    require_within("batch_size", work.batch_size)
    with topology.devices() as devices:

        def compile_for(chosen: Workload) -> Compiled:
            plan = resolved.plan(placement := place(chosen, devices, packed=packed))
            step = trace_step(plan, (work.batch_size, work.seq_len), packed)
            return compile_ahead(placement, plan, step)

        return search(work, _meshes(work, devices, topology.memory), topology.memory, compile_for)


def forecast(compiled: Compiled, work: Workload, topology: Topology, mfu: float) -> dict[str, Any]:
    rates, run = stated_rates(topology.kind), compiled.placement.run
    assert rates and work.config
    tokens, text = work.batch_size * work.seq_len, compiled.program and compiled.program.as_text()
    at_peak = tokens * flops_per_token(work.config, work.seq_len) / (rates.flops * topology.chips)
    kernel, program = run.kernel, Program(text or "")
    if text and kernel == "splash" and not re.search(r"splash_mha_fwd.*tpu_custom_call", text):
        kernel = "xla"  # No layer could use it.
    moved = roofline = None
    if text:
        by_scope, whole = program.bytes_by_scope(), program.bytes_by_scope(whole=True)
        total = sum(by_scope.values())
        moved = {"total": total, "by_scope": by_scope, "with_slices_whole": sum(whole.values())}
        roofline = {
            "matmul_seconds": at_peak,
            "memory_seconds": total / rates.bandwidth,
            "tokens_per_s": tokens / (at_peak + total / rates.bandwidth),
        }
    seconds = at_peak / mfu
    return {
        "topology": topology.name,
        "chips": topology.chips,
        "fits": compiled.fits(topology.memory),
        "peak_bytes": int(compiled.peak_bytes) if math.isfinite(compiled.peak_bytes) else None,
        "chip_bytes": topology.memory,
        "attention": kernel,
        "why_this_attention": compiled.placement.why_this_kernel,
        "collectives": program.collectives(),
        **compiled.placement.settings(),
        "compile_seconds": round(compiled.seconds, 1),
        "bytes_outside_matmuls": moved,
        "roofline": roofline,
        "estimate": {"mfu": mfu, "tokens_per_s": tokens / seconds, "step_seconds": seconds},
        "stand_ins": topology.stand_ins(kernel),
    }


def _meshes(work: Workload, devices: Sequence[jax.Device], memory: int) -> list[MeshShape]:
    """The one that `train` would take, and then the one that splits the state furthest."""
    usual = work.mesh_shape(devices)
    possible = possible_meshes(len(devices), work.config, work.batch_size)
    furthest = usual if work.mesh else min(possible, key=lambda mesh: mesh.data)
    state = STATE_BYTES_PER_PARAMETER * work.parameters / (usual.fsdp * usual.tensor)
    return [usual] * (usual != furthest and state < memory) + [furthest]
