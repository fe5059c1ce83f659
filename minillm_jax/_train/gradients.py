"""A batch's loss and gradients, summed over its microbatches and then over the replicas."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.skeleton import Arrays, Skeleton, from_stored, to_stored
from minillm_jax._ops.sharding import parameter_sharding
from minillm_jax._train.objective import Objective, Outcome
from minillm_jax._train.state import TrainState
from minillm_jax.losses import Scalar

Found = tuple[tuple[Scalar, Outcome], Arrays]
"""As from `jax.value_and_grad`."""


def loss_and_gradients(
    objective: Objective,
    state: TrainState,
    batch: Batch,
    key: PRNGKeyArray,
    differentiate: bool = True,
) -> Found:
    """The module's variables pass from each microbatch to the next.

    A caller that takes its own derivative must not `differentiate`: our kernels allow only one.
    """
    summed = functools.partial(_summed, objective, state, batch, key, differentiate=differentiate)
    if objective.execution.sums_locally:
        # The caller's code may bar it: with a variable that it changes, such as a batch norm's
        # statistics, or with an operation that has no rule for vmap.
        with contextlib.suppress(Exception):  # A fault of any other kind is met again below.
            return summed(replicas=objective.execution.mesh_shape.data)
    return summed(replicas=1)


def _summed(
    objective: Objective,
    state: TrainState,
    batch: Batch,
    key: PRNGKeyArray,
    replicas: int,
    differentiate: bool,
) -> Found:
    execution, weights = objective.execution, state.trainable(objective.frozen)
    microbatches, total = execution.microbatches, objective.mean.count(batch)
    of_a_part, count = objective, objective.mean.count

    def share_of_loss(
        weights: Arrays, variables: Arrays, rows: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, Outcome]:
        loss, outcome = of_a_part(state.weights | weights | variables, rows, key, training=True)
        if (parts := microbatches * replicas) == 1:
            return loss, outcome
        share = jnp.where(total == 0, 1 / parts, objective.mean.count(rows) / total)
        return share * loss, outcome._replace(metrics=optax.tree.scale(share, outcome.metrics))

    function: Callable[..., tuple[Scalar, Outcome]] = share_of_loss
    if replicas > 1:
        # Each replica differentiates a copy of its own. Left to itself, the compiler would send
        # every microbatch's gradients, and those of a tied table twice.
        copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), weights)
        weights = _split_as_weights(copies, objective)
        inside = dataclasses.replace(execution, is_replica=True)
        of_a_part = dataclasses.replace(objective, execution=inside)
        function, count = _on_each_replica(function, objective.skeleton), jax.vmap(count)

    def of_microbatch(variables: Arrays, rows: Batch, key: PRNGKeyArray) -> Found:
        if replicas > 1:
            rows = jax.tree.map(lambda x: x.reshape(replicas, -1, x.shape[1]), rows)
        of_weights = functools.partial(function, variables=variables, rows=rows, key=key)
        if differentiate:
            loss, back, outcome = jax.vjp(of_weights, weights, has_aux=True)
            [gradients] = back(jnp.ones_like(loss))
        else:
            (loss, outcome), gradients = of_weights(weights), {}
        gradients = _split_as_weights(gradients, objective) if replicas > 1 else gradients
        metrics = outcome.metrics
        if objective.has_own_loss:  # Its mean over rows in which nothing counts may be NaN.
            is_empty = (count(rows) == 0) & (jnp.isnan(loss) | (total != 0))
            loss, metrics, gradients = _zero_if(is_empty, (loss, metrics, gradients))
        return (loss, Outcome(metrics, outcome.variables)), gradients

    if microbatches == 1:
        (loss, outcome), gradients = of_microbatch(state.variables, batch, key)
    else:
        inputs = _in_microbatches(objective, batch), jax.random.split(key, microbatches)
        like = weights if differentiate else {}
        (loss, outcome), gradients = _accumulated(of_microbatch, like, state.variables, inputs)
    if replicas == 1:
        return (loss, outcome), gradients

    def over_replicas(x: Array) -> Array:
        # A matrix travels in the dtype of the matmuls, as it does between FSDP's shards.
        sent = x.astype(execution.matmul_dtype) if x.ndim > 2 else x
        return jax.lax.reduce_sum(sent, (0,)).astype(x.dtype)  # `sum` would widen it first.

    loss, metrics, gradients = jax.tree.map(over_replicas, (loss, outcome.metrics, gradients))
    return (loss, outcome._replace(metrics=metrics)), gradients


def _split_as_weights(of_replicas: Arrays, objective: Objective) -> Arrays:
    """Each replica's array, on its own devices. Left alone, FSDP's parts could be kept whole."""
    mesh, slots = objective.execution.mesh, objective.skeleton.weights
    assert mesh is not None

    def layout(name: str) -> NamedSharding:
        own = parameter_sharding(mesh, slots[name].axes, slots[name].shape).spec
        return NamedSharding(mesh, PartitionSpec("data", *own))

    return {
        name: jax.lax.with_sharding_constraint(x, layout(name)) for name, x in of_replicas.items()
    }


def _on_each_replica(
    function: Callable[..., tuple[Scalar, Outcome]], skeleton: Skeleton
) -> Callable[..., tuple[Scalar, Outcome]]:
    """Each draws random numbers of its own.

    A shard_map over `data` alone would say the same, but it makes XLA abort on some meshes.
    """
    kinds = {name: x.key_kind for name, x in skeleton.variables.items() if x.key_kind is not None}
    streams = {*kinds, *(name.removesuffix("key") + "count" for name in kinds)}
    axes = {name: 0 if name in kinds else None for name in skeleton.variables}

    @functools.partial(
        jax.vmap, in_axes=(0, axes, 0, 0), out_axes=(0, 0, axes), spmd_axis_name="data"
    )
    def mapped(weights: Arrays, variables: Arrays, *inputs: Any) -> tuple[Scalar, Any, Arrays]:
        loss, (metrics, after) = function(weights, variables, *inputs)
        if any(after[name] is not variables[name] for name in variables.keys() - streams):
            raise NotImplementedError("A variable that changes must see the whole microbatch.")
        return loss, metrics, after

    def call(
        weights: Arrays, variables: Arrays, rows: Batch, key: PRNGKeyArray
    ) -> tuple[Scalar, Outcome]:
        replicas = len(rows.tokens)
        own = {name: _for_each(variables[name], kind, replicas) for name, kind in kinds.items()}
        loss, metrics, after = mapped(
            weights, variables | own, rows, jax.random.split(key, replicas)
        )
        return loss, Outcome(metrics, after | {name: after[name][0] for name in kinds})

    return call


def _for_each(stored: Array, kind: Any, replicas: int) -> Array:
    """A module's random keys. The first replica gets them as they are, so its result is kept."""
    keys = from_stored(stored, kind)
    # Far from the numbers that a stream of Flax's folds in, which count its calls.
    numbers = ~jnp.arange(replicas, dtype=jnp.uint32)
    folded = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (None, 0))(keys.ravel(), numbers)
    return to_stored(folded.reshape(replicas, *keys.shape)).at[0].set(stored)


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
