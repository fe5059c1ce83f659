"""The step that `train` runs, compiled for devices that are not there, and what it will cost."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from minillm_jax._base.hardware import stated_rates
from minillm_jax._base.limits import require_within
from minillm_jax._model.sizes import flops_per_token
from minillm_jax._ops.fused import noting_uses
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._plan.cards import without_a_card
from minillm_jax._plan.cudnn import workspace
from minillm_jax._plan.program import Program
from minillm_jax._plan.topology import Topology
from minillm_jax._train.devices.compiled import Compiled, compile_ahead
from minillm_jax._train.devices.mesh import possible_meshes
from minillm_jax._train.devices.placement import mesh_for, place, placement_settings
from minillm_jax._train.devices.search import search
from minillm_jax._train.settings.config import DeviceConfig
from minillm_jax._train.setup.job import Job

STATE_BYTES_PER_PARAMETER = 12


def best_layout(job: Job, topology: Topology, packed: bool) -> Compiled:
    require_within("batch_size", job.config.batch.batch_size)
    with topology.devices() as devices:

        def compile_for(choices: DeviceConfig) -> Compiled:
            step = job.step(place(job, devices, packed=packed, choices=choices))
            if on_gpus := step.execution.platform == "gpu":
                options = {**step.compiler_options, **without_a_card(choices.deterministic)}
                step = dataclasses.replace(step, compiler_options=options)
            with noting_uses() as uses:
                traced = step.trace(job.batch_shape, packed)
            found = compile_ahead(step, traced)
            most = max((workspace(x, choices.deterministic) for x in uses if on_gpus), default=0)
            return dataclasses.replace(found, peak_bytes=found.peak_bytes + most)

        return search(job, _meshes(job, topology), topology.memory, compile_for)


def forecast(compiled: Compiled, job: Job, topology: Topology, mfu: float) -> dict[str, Any]:
    rates, execution = stated_rates(topology.kind), compiled.step.execution
    model = job.model.decoder_config
    assert rates and model
    tokens, text = math.prod(job.batch_shape), compiled.program and compiled.program.as_text()
    at_peak = tokens * flops_per_token(model, job.seq_len) / (rates.flops * topology.chips)
    kernel, program = execution.kernel, Program(text or "")
    if text and kernel == "splash" and not re.search(r"splash_mha_fwd.*tpu_custom_call", text):
        kernel = "xla"  # No layer could use it.
    moved = in_matmuls = roofline = None
    if text:
        by_scope, whole = program.bytes_by_scope(), program.bytes_by_scope(whole=True)
        total = sum(by_scope.values())
        moved = {"total": total, "by_scope": by_scope, "with_slices_whole": sum(whole.values())}
        in_matmuls = program.bytes_by_scope(matmuls=True)
        heads_share = 6 * model.vocab_size * model.d_model / flops_per_token(model, job.seq_len)
        waiting = seconds_waiting(in_matmuls, at_peak, heads_share, rates.bandwidth)
        roofline = {
            "matmul_seconds": at_peak,
            "memory_seconds": total / rates.bandwidth,
            "waiting_seconds": waiting,
            "tokens_per_s": tokens / (at_peak + total / rates.bandwidth + sum(waiting.values())),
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
        "bytes_sent": program.bytes_sent(),
        **placement_settings(job, execution),
        "compile_seconds": round(compiled.seconds, 1),
        "bytes_outside_matmuls": moved,
        "bytes_in_matmuls": in_matmuls,
        "roofline": roofline,
        "estimate": {"mfu": mfu, "tokens_per_s": tokens / seconds, "step_seconds": seconds},
        "stand_ins": topology.stand_ins(kernel),
    }


def seconds_waiting(
    moved: Mapping[str, int], at_peak: float, heads_share: float, bandwidth: float
) -> dict[str, float]:
    """How much longer the matmuls' own traffic takes than their arithmetic."""
    of_loss = moved.get("loss", 0)
    parts = {
        "loss": (of_loss, heads_share),
        "layers": (sum(moved.values()) - of_loss, 1 - heads_share),
    }
    return {x: max(count / bandwidth - share * at_peak, 0) for x, (count, share) in parts.items()}


def _meshes(job: Job, topology: Topology) -> list[MeshShape]:
    """The one that `train` would take, and then the one that splits the state furthest."""
    asked, memory = job.config.device.mesh, topology.memory
    usual = mesh_for(job, asked, topology.chips, topology.nodes, memory)
    possible = possible_meshes(
        topology.chips, job.model.decoder_config, job.config.batch.batch_size
    )
    furthest = usual if asked else min(possible, key=lambda mesh: mesh.data)
    state = STATE_BYTES_PER_PARAMETER * job.model.skeleton.parameters / (usual.fsdp * usual.tensor)
    return [usual, furthest] if usual != furthest and state < memory else [furthest]
