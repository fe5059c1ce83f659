"""One optimizer step, compiled whole: every microbatch, the clipping and the update."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.skeleton import Arrays
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.sharding import sharding
from minillm_jax._train.gradients import loss_and_gradients
from minillm_jax._train.objective import Objective
from minillm_jax._train.optim.optimizers import Optimizer
from minillm_jax._train.state import TrainState, blank_state
from minillm_jax.losses import Scalar


class StepResult(NamedTuple):
    loss: Scalar
    grad_norm: Scalar
    """Before clipping."""
    metrics: dict[str, Scalar]


@dataclass(frozen=True, eq=False)
class Step:
    """Everything that the compiled step holds constant."""

    objective: Objective
    optimizer: Optimizer
    seed: int = 0
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def execution(self) -> Execution:
        return self.objective.execution

    @functools.cached_property
    def blank(self) -> TrainState:
        """The state's shapes, dtypes and shardings, with no values."""
        return blank_state(self.objective, self.optimizer)

    @functools.cached_property
    def compiled(self) -> jax.stages.Wrapped:
        """`train_step` under jit. It is made once, so what is compiled ahead is not lost."""
        return compile_step(self)

    def trace(self, shape: tuple[int, int], packed: bool) -> jax.stages.Traced:
        """Traces it for batches of this shape, with no array in existence."""
        assert self.execution.mesh is not None
        of_rows = functools.partial(
            jax.ShapeDtypeStruct, shape, sharding=sharding(self.execution.mesh, "batch")
        )
        ids, mask = of_rows(jnp.int32), of_rows(jnp.float32)
        batch = Batch._make([ids, ids, mask, ids if packed else None, None])
        return self.compiled.trace(self.blank, batch, np.int32(0), np.float32(0))


def train_step(
    step: Step, state: TrainState, batch: Batch, steps_done: Int[Array, ""], lr: Scalar
) -> tuple[TrainState, StepResult]:
    """The state after one step. Its randomness follows from the seed and the step's number."""
    key = jax.random.fold_in(jax.random.split(jax.random.key(step.seed))[1], steps_done)
    (loss, outcome), gradients = loss_and_gradients(step.objective, state, batch, key)
    clipped, grad_norm = _clipped(gradients, step.optimizer.clip_norm)

    def loss_at(weights: Arrays) -> Scalar:
        moved = state._replace(weights=state.weights | weights)
        return loss_and_gradients(step.objective, moved, batch, key, differentiate=False)[0][0]

    if step.optimizer.is_ours:
        extras: dict[str, Any] = {"steps_done": steps_done, "lr": lr}
    else:  # What optax's line searches and plateau schedules ask for.
        extras = {"value": loss, "grad": gradients, "value_fn": loss_at}
    with jax.named_scope("optimizer"):
        trainable = state.trainable(step.objective.frozen)
        updated, moments = step.optimizer.update(clipped, state.optimizer, trainable, **extras)
    after = TrainState(state.weights | updated, outcome.variables, moments)
    return after, StepResult(loss, grad_norm, outcome.metrics)


def _clipped(gradients: Arrays, clip_norm: float) -> tuple[Arrays, Scalar]:
    """The gradients after clipping, and their norm before. optax's formula lacks PyTorch's 1e-6."""
    norm = optax.tree.norm(gradients)
    if not clip_norm:
        return gradients, norm
    return optax.tree.scale(jnp.minimum(1.0, clip_norm / (norm + 1e-6)), gradients), norm


def compile_step(step: Step) -> jax.stages.Wrapped:
    """`state, result = compiled(state, batch, steps_done, lr)`, which uses up the state given."""
    layout = None
    if (mesh := step.execution.mesh) is not None:
        layout = (step.blank.shardings(), sharding(mesh))
    function, options = functools.partial(train_step, step), dict(step.compiler_options)
    return jax.jit(function, donate_argnums=0, out_shardings=layout, compiler_options=options)
