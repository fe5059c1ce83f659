"""The layout of a step that fits a slice with the least recomputation."""

import dataclasses
from collections.abc import Iterator
from typing import get_args

from minillm_jax._errors import log
from minillm_jax._limits import require_within
from minillm_jax._model.config import Remat
from minillm_jax._plan.compiled import Compiled, compile_ahead
from minillm_jax._plan.topology import GIB, Topology
from minillm_jax._sharding import MeshShape, divisors, possible_meshes
from minillm_jax._train.placement import Workload, place
from minillm_jax._train.resolve import Resolved

STATE_BYTES_PER_PARAMETER = 12


def search(resolved: Resolved, topology: Topology, packed: bool) -> Compiled:
    """Settings that are given stay. If nothing fits, this is the layout that came nearest."""
    work, devices, memory = resolved.workload, topology.devices(), topology.chip.memory
    tried: list[Compiled] = []

    def attempt(mesh: MeshShape, remat: Remat, microbatch: int) -> Compiled:
        choice = dataclasses.replace(work, mesh=str(mesh), remat=remat, microbatch_size=microbatch)
        tried.append(compile_ahead(resolved, place(choice, devices, packed=packed), packed))
        log.info(
            "Compiled %s, remat %s, microbatches of %d: %.2f GiB.",
            *(mesh, remat, microbatch, tried[-1].peak_bytes / GIB),
        )
        return tried[-1]

    require_within("batch_size", work.batch_size)
    meshes = list(_meshes(work, topology))
    for remat in [work.remat] if work.remat else get_args(Remat):
        for mesh in meshes:
            rows = work.batch_size // mesh.batch_shards
            *smaller, largest = [work.microbatch_size] if work.microbatch_size else divisors(rows)
            if (whole := attempt(mesh, remat, largest)).peak_bytes <= memory:
                return whole
            if not smaller or (least := attempt(mesh, remat, 1)).peak_bytes > memory:
                continue
            # Memory grows about linearly with the microbatch, which rules most sizes out.
            per_row = (whole.peak_bytes - least.peak_bytes) / (largest - 1)
            for size in reversed(smaller[1:]):
                likely = least.peak_bytes + per_row * (size - 1) <= memory
                if likely and (between := attempt(mesh, remat, size)).peak_bytes <= memory:
                    return between
            return least
    return min(tried, key=lambda compiled: compiled.peak_bytes)


def _meshes(work: Workload, topology: Topology) -> Iterator[MeshShape]:
    """The one that `train` would take, and then the one that splits the state furthest."""
    usual = work.mesh_shape(topology.chips)
    possible = possible_meshes(topology.chips, work.config, work.batch_size)
    furthest = usual if work.mesh else min(possible, key=lambda mesh: mesh.data)
    state = STATE_BYTES_PER_PARAMETER * work.parameters / (usual.fsdp * usual.tensor)
    if usual != furthest and state < topology.chip.memory:
        yield usual
    yield furthest
