"""The layout of a step that fits a device's memory with the least recomputation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import get_args

from minillm_jax._base.errors import log
from minillm_jax._base.limits import GIB
from minillm_jax._base.types import Remat
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.compiled import Compiled
from minillm_jax._train.devices.memory_check import least_activations
from minillm_jax._train.devices.placement import microbatch_sizes
from minillm_jax._train.settings.config import DeviceConfig
from minillm_jax._train.setup.job import Job

USABLE = 0.95  # The rest is left for the batches, validation and a fragmented allocator.


def search(
    job: Job,
    meshes: Sequence[MeshShape],
    memory: int,
    compile_for: Callable[[DeviceConfig], Compiled],
) -> Compiled:
    """Settings that are given stay. If nothing fits, this is the layout that came nearest."""
    asked = job.config.device
    found = _search(job, asked, meshes, memory, compile_for)
    if found.fits(USABLE * memory) or asked.attention != "auto":
        return found
    if found.step.execution.kernel != "cudnn":
        return found
    # With --deterministic, cuDNN's workspace grows with the square of the length.
    log.info("Nothing fits with cuDNN's attention and its workspace, so XLA's is tried.")
    other = _search(job, dataclasses.replace(asked, attention="xla"), meshes, memory, compile_for)
    return min(found, other, key=lambda compiled: compiled.peak_bytes)


def _search(
    job: Job,
    asked: DeviceConfig,
    meshes: Sequence[MeshShape],
    memory: int,
    compile_for: Callable[[DeviceConfig], Compiled],
) -> Compiled:
    remats = [asked.remat] if asked.remat else get_args(Remat)
    choices, room = [(remat, mesh) for remat in remats for mesh in meshes], USABLE * memory
    tried: list[Compiled] = []
    for remat, mesh in choices:
        weights = 4 * job.model.skeleton.parameters / (mesh.fsdp * mesh.tensor)
        sizes = microbatch_sizes(job, mesh, asked.microbatch_size)
        hopeful = [x for x in sizes if weights + least_activations(job, mesh, remat, x) <= room]
        sizes = hopeful or (sizes[:1] if (remat, mesh) == choices[-1] else [])
        known = (0, weights)
        while sizes:
            size = sizes.pop()
            chosen = dataclasses.replace(asked, mesh=str(mesh), remat=remat, microbatch_size=size)
            tried.append(compile_for(chosen))
            peak = tried[-1].peak_bytes
            log.info(
                "Compiled %s, remat %s, microbatches of %d: %s of %.2f GiB.",
                mesh,
                remat,
                size,
                gibibytes(peak),
                memory / GIB,
            )
            if tried[-1].fits(room):
                return tried[-1]
            if math.isfinite(peak):  # It is about linear in the size, which rules most sizes out.
                per_row, known = (peak - known[1]) / (size - known[0]), (size, peak)
                sizes[1:] = [x for x in sizes[1:] if peak - per_row * (size - x) <= room]
    return min(tried, key=lambda compiled: compiled.peak_bytes)


def gibibytes(peak: float) -> str:
    return f"{peak / GIB:.2f} GiB" if math.isfinite(peak) else "more than all"
