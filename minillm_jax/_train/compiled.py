"""A step compiled ahead of its first call, and the memory that the compiler says it takes."""

import math
import re
import time
from dataclasses import dataclass

import jax

from minillm_jax._train.placement import Placement
from minillm_jax._train.step import StepPlan

USED_ON_A_TPU = re.compile(r"(?:Used |HLO temporaries \()([0-9.]+)([KMGT])")


@dataclass(frozen=True)
class Compiled:
    placement: Placement
    plan: StepPlan
    peak_bytes: float
    """On each device, arguments included. Infinite if the compiler gave up without a figure."""
    seconds: float
    program: jax.stages.Compiled | None
    """None when the compiler gave up for lack of memory."""

    def fits(self, memory: float) -> bool:
        return self.program is not None and self.peak_bytes <= memory


def compile_ahead(placement: Placement, plan: StepPlan, step: jax.stages.Traced) -> Compiled:
    start = time.perf_counter()
    try:
        program = step.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        used = USED_ON_A_TPU.search(str(error))
        peak = float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])) if used else math.inf
        return Compiled(placement, plan, peak, time.perf_counter() - start, None)
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    assert memory is not None
    peak = memory.peak_memory_in_bytes
    if placement.run.platform != "tpu":  # One block holds the temporaries, with gaps between them.
        fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = max(peak, memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs)
    return Compiled(placement, plan, peak, seconds, program)


def is_out_of_memory(error: BaseException) -> bool:
    """Of the device's main memory. A kernel that overflows a TPU's small memories is not meant."""
    text = str(error).lower()
    is_main = not re.search(r"memory space (?!hbm)", text)
    return is_main and ("out of memory" in text or "hlo temporaries" in text)
