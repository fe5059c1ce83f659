"""XLA's options for the step: the few that we set, and then the user's."""

import json
from typing import Any

import jax
import jax.numpy as jnp

from minillm_jax._base.errors import InputError, cause_of
from minillm_jax._model.config import ModelConfig
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import sharding
from minillm_jax._train.settings.config import DeviceConfig

LEVELS = {"O0": 9, "O1": 19, "O2": 29, "O3": 39}  # JAX 0.10 takes only XLA's numbers for them.
FOR_CUDNN_DROPOUT = {"xla_gpu_enable_command_buffer": ""}  # A recorded call would repeat its mask.


def compiler_options(
    execution: Execution, device: DeviceConfig, model: ModelConfig | None
) -> dict[str, Any]:
    """None of libtpu's is set unasked, as none has been tried."""
    options: dict[str, Any] = {}
    given = device.compiler_options
    if device.deterministic:
        options["xla_gpu_deterministic_ops"] = True
    if execution.platform == "gpu" and execution.mesh and execution.mesh.size > 1:
        options["optimization_level"] = LEVELS["O1"]  # Collectives then overlap the arithmetic.
    if execution.kernel == "cudnn" and model and model.dropout:
        options |= FOR_CUDNN_DROPOUT
    theirs = {name: _typed(value) for name, _, value in (x.partition("=") for x in given)}
    if theirs and execution.mesh:
        number = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding(execution.mesh))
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
