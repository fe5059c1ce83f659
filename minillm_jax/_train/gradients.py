"""A batch's loss and gradients, summed over its microbatches and then over the replicas."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.skeleton import Arrays
from minillm_jax._train.objective import Objective, Outcome
from minillm_jax._train.state import TrainState
from minillm_jax.losses import Scalar

Found = tuple[tuple[Scalar, Outcome], Arrays]
"""As from `jax.value_and_grad`."""


def loss_and_gradients(
    objective: Objective, state: TrainState, batch: Batch, key: PRNGKeyArray
) -> Found:
    """The module's variables pass from each microbatch to the next."""
    execution, weights = objective.execution, state.trainable(objective.frozen)
    microbatches, total = execution.microbatches, objective.mean.count(batch)
    replicas = execution.mesh_shape.data if execution.sums_locally else 1
    if replicas > 1:
        # Each replica differentiates a copy of its own. Left to itself, the compiler would send
        # every microbatch's gradients, and those of a tied table twice.
        weights = jax.tree.map(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), weights)
        execution = dataclasses.replace(execution, is_replica=True)
    of_a_part = dataclasses.replace(objective, execution=execution)

    def share_of_loss(
        weights: Arrays, variables: Arrays, rows: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, Outcome]:
        loss, outcome = of_a_part(state.weights | weights | variables, rows, key, training=True)
        if (parts := microbatches * replicas) == 1:
            return loss, outcome
        share = jnp.where(total == 0, 1 / parts, objective.mean.count(rows) / total)
        return share * loss, outcome._replace(metrics=optax.tree.scale(share, outcome.metrics))

    def of_microbatch(variables: Arrays, rows: Batch, key: PRNGKeyArray) -> Found:
        function, count = share_of_loss, objective.mean.count
        if replicas > 1:  # A shard_map over `data` alone makes XLA abort on some meshes.
            function, count = jax.vmap(function, spmd_axis_name="data"), jax.vmap(count)
            rows = jax.tree.map(lambda x: x.reshape(replicas, -1, x.shape[1]), rows)
            key = jax.random.split(key, replicas)
        loss, back, outcome = jax.vjp(
            lambda weights: function(weights, variables, rows, key), weights, has_aux=True
        )
        [gradients], metrics = back(jnp.ones_like(loss)), outcome.metrics
        if objective.has_own_loss:  # Its mean over rows in which nothing counts may be NaN.
            is_empty = (count(rows) == 0) & (jnp.isnan(loss) | (total != 0))
            loss, metrics, gradients = _zero_if(is_empty, (loss, metrics, gradients))
        return (loss, Outcome(metrics, outcome.variables)), gradients

    if microbatches == 1:
        figures, gradients = of_microbatch(state.variables, batch, key)
    else:
        inputs = _in_microbatches(objective, batch), jax.random.split(key, microbatches)
        figures, gradients = _accumulated(of_microbatch, weights, state.variables, inputs)

    def over_replicas(x: Array) -> Array:
        # A matrix travels in the dtype of the matmuls, as it does between FSDP's shards.
        sent = x.astype(execution.matmul_dtype) if x.ndim > 2 else x
        return jax.lax.reduce_sum(sent, (0,)).astype(x.dtype)  # `sum` would widen it first.

    return jax.tree.map(over_replicas if replicas > 1 else lambda x: x, (figures, gradients))


def _in_microbatches(objective: Objective, batch: Batch) -> Batch:
    """Rows are dealt out in turn, so that each stays on the device that it arrived on."""
    execution, group_size = objective.execution, objective.mean.together

    def split(x: Array) -> Array:
        groups = x.reshape(-1, execution.microbatches, group_size * x.shape[1])
        parts = groups.swapaxes(0, 1).reshape(execution.microbatches, -1, x.shape[1])
        return execution.shard(parts, None, "batch")

    return jax.tree.map(split, batch)


def _accumulated(
    of_microbatch: Callable[..., Found], weights: Arrays, variables: Arrays, inputs: Any
) -> Found:
    def add(carried: tuple[Arrays, Arrays], inputs: Any) -> tuple[tuple[Arrays, Arrays], Any]:
        summed, variables = carried
        (loss, outcome), gradients = of_microbatch(variables, *inputs)
        return (optax.tree.add(summed, gradients), outcome.variables), (loss, outcome.metrics)

    first = (optax.tree.zeros_like(weights), variables)
    (gradients, variables), figures = jax.lax.scan(add, first, inputs)
    loss, metrics = jax.tree.map(lambda x: x.sum(0), figures)
    return (loss, Outcome(metrics, variables)), gradients


def _zero_if(condition: Array, tree: Any) -> Any:
    """`condition` is a scalar, or has one value for each replica."""
    return jax.tree.map(
        lambda x: jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), 0, x), tree
    )
