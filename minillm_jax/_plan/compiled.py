"""The step that `train` runs, compiled for devices that are not there, and what is in it."""

import collections
import re
import time
from dataclasses import dataclass

import jax

from minillm_jax._train.placement import Placement
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.step import trace_step

COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
OUT_OF_MEMORY = re.compile(r"(?:Used |HLO temporaries \()([0-9.]+)([KMGT])")


@dataclass(frozen=True)
class Compiled:
    placement: Placement
    peak_bytes: int
    """On each chip, arguments included."""
    seconds: float
    program: str | None
    """None when the compiler gave up for lack of memory."""

    @property
    def attention(self) -> str:
        if self.program is None:
            return self.placement.run.kernel
        return "splash" if re.search(r"splash_mha_fwd.*tpu_custom_call", self.program) else "xla"

    @property
    def collectives(self) -> dict[str, int]:
        return dict(collections.Counter(COLLECTIVE.findall(self.program or "")))


def traced(resolved: Resolved, placement: Placement, packed: bool) -> jax.stages.Traced:
    work = resolved.workload
    return trace_step(resolved.plan(placement), (work.batch_size, work.seq_len), packed)


def compile_ahead(resolved: Resolved, placement: Placement, packed: bool) -> Compiled:
    start = time.perf_counter()
    try:
        compiled = traced(resolved, placement, packed).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        used = OUT_OF_MEMORY.search(str(error))
        if used is None or "hbm" not in str(error).lower():
            raise
        peak = float(used[1]) * 1024 ** (1 + "KMGT".index(used[2]))
        return Compiled(placement, int(peak), time.perf_counter() - start, None)
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    assert memory is not None
    return Compiled(placement, memory.peak_memory_in_bytes, seconds, compiled.as_text())
