"""XLA's options for the step: the few that we set, and then the user's."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from minillm_jax._errors import InputError, cause_of
from minillm_jax._ops.execution import Execution
from minillm_jax._sharding import sharding
from minillm_jax._train.workload import Workload

LEVELS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}  # JAX 0.10 takes only XLA's numbers for them.
FOR_CUDNN_DROPOUT = {"xla_gpu_enable_command_buffer": ""}  # A recorded call would repeat its mask.


def compiler_options(run: Execution, work: Workload, given: Sequence[str]) -> dict[str, Any]:
    """None of libtpu's is set unasked, as none has been tried."""
    options: dict[str, Any] = {}
    if work.deterministic:
        options["xla_gpu_deterministic_ops"] = True
    if run.platform == "gpu" and run.mesh and run.mesh.size > 1:
        options["optimization_level"] = LEVELS["O1"]  # Collectives then overlap the arithmetic.
    if run.kernel == "cudnn" and work.config and work.config.dropout:
        options |= FOR_CUDNN_DROPOUT
    theirs = {name: _typed(value) for name, _, value in (x.partition("=") for x in given)}
    if theirs and run.mesh:
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(run.mesh))
        try:
            jax.jit(jnp.negative, compiler_options=theirs).lower(number).compile()
        except (jax.errors.JaxRuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The compiler refuses --compiler-options {' '.join(given)} ({cause_of(error)}). "
                "A resumed run remembers them; the flag with no value clears them."
            ) from None
    return options | theirs


def _typed(value: str) -> Any:
    try:
        return json.loads(value.lower())
    except ValueError:
        return LEVELS.get(value, value)
