"""The layout of a step that fits a device's memory with the least recomputation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import get_args

from minillm_jax._errors import log
from minillm_jax._limits import GIB
from minillm_jax._model.config import Remat
from minillm_jax._sharding import MeshShape
from minillm_jax._train.compiled import Compiled
from minillm_jax._train.room import least_activations
from minillm_jax._train.workload import Workload

USABLE = 0.95  # The rest is left for the batches, validation and a fragmented allocator.


def search(
    work: Workload,
    meshes: Sequence[MeshShape],
    memory: int,
    compile_for: Callable[[Workload], Compiled],
) -> Compiled:
    """Settings that are given stay. If nothing fits, this is the layout that came nearest."""
    remats = [work.remat] if work.remat else get_args(Remat)
    choices, room = [(remat, mesh) for remat in remats for mesh in meshes], USABLE * memory
    tried: list[Compiled] = []
    for remat, mesh in choices:
        weights = 4 * work.parameters / (mesh.fsdp * mesh.tensor)
        sizes = work.microbatch_sizes(mesh)
        hopeful = [x for x in sizes if weights + least_activations(work, mesh, remat, x) <= room]
        sizes = hopeful or sizes[: (remat, mesh) == choices[-1]]
        known = (0, weights)
        while sizes:
            size = sizes.pop()
            chosen = dataclasses.replace(work, mesh=str(mesh), remat=remat, microbatch_size=size)
            tried.append(compile_for(chosen))
            peak = tried[-1].peak_bytes
            log.info(
                "Compiled %s, remat %s, microbatches of %d: %s of %.2f GiB.",
                *(mesh, remat, size, gibibytes(peak), memory / GIB),
            )
            if tried[-1].fits(room):
                return tried[-1]
            if math.isfinite(peak):  # It is about linear in the size, which rules most sizes out.
                per_row, known = (peak - known[1]) / (size - known[0]), (size, peak)
                sizes[1:] = [x for x in sizes[1:] if peak - per_row * (size - x) <= room]
    return min(tried, key=lambda compiled: compiled.peak_bytes)


def gibibytes(peak: float) -> str:
    return f"{peak / GIB:.2f} GiB" if math.isfinite(peak) else "more than all"
