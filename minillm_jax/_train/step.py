"""One optimizer step, compiled whole: every microbatch, the clipping and the update."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray

from minillm_jax._data.batches import Batch
from minillm_jax._model.skeleton import Arrays
from minillm_jax._objective import Objective, Outcome
from minillm_jax._sharding import sharding
from minillm_jax._train.optimizers import Optimizer
from minillm_jax._train.state import TrainState, blank_state
from minillm_jax.losses import Scalar


class StepResult(NamedTuple):
    loss: Scalar
    grad_norm: Scalar
    """Before clipping."""
    metrics: dict[str, Scalar]


@dataclass(frozen=True, eq=False)
class StepPlan:
    """Everything that the compiled step holds constant."""

    objective: Objective
    optimizer: Optimizer
    microbatches: int = 1
    seed: int = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """The compiler's."""

    @functools.cached_property
    def step(self) -> jax.stages.Wrapped:
        """One for the plan's life, so that what is compiled ahead is not compiled again."""
        return compile_step(self)


def compile_step(plan: StepPlan) -> jax.stages.Wrapped:
    """`state, result = step(state, batch, steps_done, lr)`, which uses up the state given."""
    layout = None
    if (mesh := plan.objective.run.mesh) is not None:
        layout = (blank_state(plan.objective, plan.optimizer).shardings(), sharding(mesh))
    step, options = functools.partial(train_step, plan), dict(plan.options)
    return jax.jit(step, donate_argnums=0, out_shardings=layout, compiler_options=options)


def trace_step(plan: StepPlan, shape: tuple[int, int], packed: bool) -> jax.stages.Traced:
    """For batches of this shape, with no array in existence."""
    assert plan.objective.run.mesh is not None
    rows = sharding(plan.objective.run.mesh, "batch")
    ids, mask = (jax.ShapeDtypeStruct(shape, x, sharding=rows) for x in (jnp.int32, jnp.float32))
    batch = Batch._make([ids, ids, mask, ids if packed else None, None])
    state = blank_state(plan.objective, plan.optimizer)
    return plan.step.trace(state, batch, np.int32(0), np.float32(0))


def train_step(
    plan: StepPlan, state: TrainState, batch: Batch, steps_done: Int[Array, ""], lr: Scalar
) -> tuple[TrainState, StepResult]:
    key = jax.random.fold_in(jax.random.split(jax.random.key(plan.seed))[1], steps_done)
    learning = state.learning(plan.objective.frozen)
    (loss, outcome), gradients = loss_and_gradients(plan, state, batch, key)
    metrics = outcome.metrics
    if plan.objective.has_own_loss:  # As with ours, a batch in which nothing counts adds nothing.
        is_void = (plan.objective.mean.count(batch) == 0) & jnp.isnan(loss)
        loss, metrics, gradients = jax.tree.map(
            lambda x: jnp.where(is_void, 0, x), (loss, metrics, gradients)
        )
    grad_norm, clipped = optax.tree.norm(gradients), gradients
    if plan.optimizer.clip_norm:
        # PyTorch's formula. optax's has no 1e-6.
        scale = jnp.minimum(1.0, plan.optimizer.clip_norm / (grad_norm + 1e-6))
        clipped = optax.tree.scale(scale, gradients)

    def loss_at(weights: Arrays) -> Scalar:
        moved = state._replace(weights=state.weights | weights)
        return loss_and_gradients(plan, moved, batch, key, differentiate=False)[0][0]

    # What optax's line searches and plateau schedules ask for.
    extras = {"value": loss, "grad": gradients, "value_fn": loss_at}
    if plan.optimizer.is_ours:
        extras = {"steps_done": steps_done, "lr": lr}
    with jax.named_scope("optimizer"):
        learnt, moments = plan.optimizer.update(clipped, state.optimizer, learning, **extras)
    after = TrainState(state.weights | learnt, outcome.variables, moments)
    return after, StepResult(loss, grad_norm, metrics)


def loss_and_gradients(
    plan: StepPlan, state: TrainState, batch: Batch, key: PRNGKeyArray, differentiate: bool = True
) -> tuple[tuple[Scalar, Outcome], Arrays]:
    """Of the whole batch. The module's variables pass from one microbatch to the next."""
    objective, learning = plan.objective, state.learning(plan.objective.frozen)

    def loss(weights: Arrays, variables: Arrays, *inputs: Any) -> tuple[Scalar, Outcome]:
        return objective(state.weights | weights | variables, *inputs, training=True)

    def of_microbatch(*inputs: Any) -> tuple[tuple[Scalar, Outcome], Arrays]:
        if differentiate:
            return jax.value_and_grad(loss, has_aux=True)(learning, *inputs)
        return loss(learning, *inputs), {}

    if plan.microbatches == 1:
        return of_microbatch(state.variables, batch, key)
    total = objective.mean.count(batch)

    def accumulate(
        carried: tuple[Arrays, Arrays], inputs: tuple[Batch, PRNGKeyArray]
    ) -> tuple[tuple[Arrays, Arrays], Any]:
        summed, variables = carried
        (value, outcome), gradients = of_microbatch(variables, *inputs)
        share = jnp.where(
            total == 0, 1 / plan.microbatches, objective.mean.count(inputs[0]) / total
        )
        # The mean over a microbatch in which nothing counts may well be NaN.
        gradients, figures = jax.tree.map(
            lambda x: jnp.where(share == 0, 0, share * x), (gradients, (value, outcome.metrics))
        )
        return (optax.tree.add(summed, gradients), outcome.variables), figures

    def split(x: Array) -> Array:
        # Rows are dealt out in turn, so that each stays on the device that it arrived on.
        groups = x.reshape(-1, plan.microbatches, objective.mean.together * x.shape[1])
        parts = groups.swapaxes(0, 1).reshape(plan.microbatches, -1, x.shape[1])
        return objective.run.shard(parts, None, "batch")

    inputs = (jax.tree.map(split, batch), jax.random.split(key, plan.microbatches))
    zero = optax.tree.zeros_like(learning if differentiate else {})
    (gradients, variables), figures = jax.lax.scan(accumulate, (zero, state.variables), inputs)
    value, metrics = jax.tree.map(jnp.sum, figures)
    return (value, Outcome(metrics, variables)), gradients
