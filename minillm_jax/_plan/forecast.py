"""The step that `train` runs, compiled for devices that are not there, and what it will cost."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax

from minillm_jax._base.hardware import stated_rates
from minillm_jax._base.limits import require_within
from minillm_jax._model.sizes import flops_per_token
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._plan.program import Program
from minillm_jax._plan.topology import Topology
from minillm_jax._train.devices.compiled import Compiled, compile_ahead
from minillm_jax._train.devices.mesh import possible_meshes
from minillm_jax._train.devices.placement import mesh_shape, place, placement_settings
from minillm_jax._train.devices.search import search
from minillm_jax._train.settings.config import DeviceConfig
from minillm_jax._train.setup.job import Job

STATE_BYTES_PER_PARAMETER = 12


def best_layout(job: Job, topology: Topology, packed: bool) -> Compiled:
    require_within("batch_size", job.config.batch.batch_size)
    with topology.devices() as devices:

        def compile_for(choices: DeviceConfig) -> Compiled:
            step = job.step(place(job, devices, packed=packed, choices=choices))
            return compile_ahead(step, step.trace(job.batch_shape, packed))

        return search(job, _meshes(job, devices, topology.memory), topology.memory, compile_for)


def forecast(compiled: Compiled, job: Job, topology: Topology, mfu: float) -> dict[str, Any]:
    rates, execution = stated_rates(topology.kind), compiled.step.execution
    model = job.model.decoder_config
    assert rates and model
    tokens, text = math.prod(job.batch_shape), compiled.program and compiled.program.as_text()
    at_peak = tokens * flops_per_token(model, job.seq_len) / (rates.flops * topology.chips)
    kernel, program = execution.kernel, Program(text or "")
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
        "why_this_attention": execution.why_this_kernel,
        "collectives": program.collectives(),
        **placement_settings(job, execution),
        "compile_seconds": round(compiled.seconds, 1),
        "bytes_outside_matmuls": moved,
        "roofline": roofline,
        "estimate": {"mfu": mfu, "tokens_per_s": tokens / seconds, "step_seconds": seconds},
        "stand_ins": topology.stand_ins(kernel),
    }


def _meshes(job: Job, devices: Sequence[jax.Device], memory: int) -> list[MeshShape]:
    """The one that `train` would take, and then the one that splits the state furthest."""
    usual = mesh_shape(job, devices, asked := job.config.device.mesh)
    possible = possible_meshes(len(devices), job.model.decoder_config, job.config.batch.batch_size)
    furthest = usual if asked else min(possible, key=lambda mesh: mesh.data)
    state = STATE_BYTES_PER_PARAMETER * job.model.skeleton.parameters / (usual.fsdp * usual.tensor)
    return [usual, furthest] if usual != furthest and state < memory else [furthest]
