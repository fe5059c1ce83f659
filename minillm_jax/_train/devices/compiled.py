"""A step compiled ahead of its first call, and the memory that the compiler says it takes."""

import math
import re
import time
from dataclasses import dataclass

import jax

from minillm_jax._train.step import Step

USED_ON_A_TPU = re.compile(r"(?:Used |HLO temporaries \()([0-9.]+)([KMGT])")


@dataclass(frozen=True)
class Compiled:
    step: Step
    peak_bytes: float
    """The peak on each device, arguments included. Infinite if the compiler gave no figure."""
    seconds: float
    program: jax.stages.Compiled | None
    """None when the compiler gave up for lack of memory."""

    def fits(self, memory: float) -> bool:
        return self.program is not None and self.peak_bytes <= memory


def compile_ahead(step: Step, traced: jax.stages.Traced) -> Compiled:
    start = time.perf_counter()
    try:
        program = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        used = USED_ON_A_TPU.search(str(error))
        peak = float(used[1]) * 1024 ** (1 + "KMGT".index(used[2])) if used else math.inf
        return Compiled(step, peak, time.perf_counter() - start, None)
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    assert memory is not None
    peak = memory.peak_memory_in_bytes
    if step.execution.platform != "tpu":  # One block holds the temporaries, with gaps between them.
        fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = max(peak, memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh_outputs)
    return Compiled(step, peak, seconds, program)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the main memory ran out, and not one of a TPU's small ones."""
    text = str(error).lower()
    is_main = not re.search(r"memory space (?!hbm)", text)
    return is_main and ("out of memory" in text or "hlo temporaries" in text)
