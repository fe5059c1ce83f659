"""The step that `train` runs, compiled for devices that are not there, and what is in it."""

import collections
import re
import time
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from minillm_jax._data.batches import Batch
from minillm_jax._model.weights import weight_shapes
from minillm_jax._sharding import sharding
from minillm_jax._train.step import StepPlan, TrainState, compile_step, weight_shardings

COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
OUT_OF_MEMORY = re.compile(r"(?:Used |HLO temporaries \()([0-9.]+)([KMGT])")


@dataclass(frozen=True)
class Compiled:
    plan: StepPlan
    peak_bytes: int
    """On each chip, arguments included."""
    seconds: float
    program: str | None
    """None when the compiler gave up for lack of memory."""

    @property
    def attention(self) -> str:
        if self.program is None:
            return self.plan.run.kernel
        return "splash" if re.search(r"splash_mha_fwd.*tpu_custom_call", self.program) else "xla"

    @property
    def collectives(self) -> dict[str, int]:
        return dict(collections.Counter(COLLECTIVE.findall(self.program or "")))


def lowered(plan: StepPlan, batch_size: int, seq_len: int, packed: bool) -> jax.stages.Lowered:
    mesh = plan.run.mesh
    assert mesh is not None
    shardings = weight_shardings(plan.config, mesh)
    weights = {
        name: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=shardings[name])
        for name, shape in weight_shapes(plan.config).items()
    }
    ids, mask = (
        jax.ShapeDtypeStruct((batch_size, seq_len), dtype, sharding=sharding(mesh, "batch"))
        for dtype in (jnp.int32, jnp.float32)
    )
    batch = Batch._make([ids, ids, mask, ids if packed else None])
    state = TrainState._make([weights] * 3)
    return compile_step(plan).lower(state, batch, np.int32(0), np.float32(0))


def compile_ahead(plan: StepPlan, batch_size: int, seq_len: int, packed: bool) -> Compiled:
    start = time.perf_counter()
    try:
        compiled = lowered(plan, batch_size, seq_len, packed).compile()
    except jax.errors.JaxRuntimeError as error:
        used = OUT_OF_MEMORY.search(str(error))
        if used is None or "hbm" not in str(error).lower():
            raise
        peak = float(used[1]) * 1024 ** (1 + "KMGT".index(used[2]))
        return Compiled(plan, int(peak), time.perf_counter() - start, None)
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis()
    assert memory is not None
    return Compiled(plan, memory.peak_memory_in_bytes, seconds, compiled.as_text())
