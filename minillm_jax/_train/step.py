"""One optimizer step, compiled whole: every microbatch, the clipping and AdamW."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._data.batches import Batch
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder, head, hidden_states
from minillm_jax._model.execution import Execution
from minillm_jax._model.loss import cross_entropy, shares_of_mean
from minillm_jax._model.weights import Weights, weight_specs
from minillm_jax._sharding import sharding
from minillm_jax._train.recipe import Recipe

Scalar = Float[Array, ""]


class TrainState(NamedTuple):
    weights: Weights
    mu: Weights
    nu: Weights


class StepResult(NamedTuple):
    loss: Scalar
    grad_norm: Scalar
    """Before clipping."""


@dataclass(frozen=True)
class StepPlan:
    """Everything that the compiled step holds constant."""

    config: ModelConfig
    recipe: Recipe
    run: Execution
    microbatches: int = 1
    seed: int = 0
    deterministic: bool = False


def weight_shardings(config: ModelConfig, mesh: Mesh) -> dict[str, NamedSharding]:
    return {
        name: sharding(mesh, *spec.axes, shape=spec.shape)
        for name, spec in weight_specs(config).items()
    }


def first_state(weights: Weights) -> TrainState:
    return TrainState(weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))


def compile_step(plan: StepPlan) -> jax.stages.Wrapped:
    """`state, result = step(state, batch, steps_done, lr)`, which uses up the state given."""
    layout = None
    if plan.run.mesh is not None:
        shardings = weight_shardings(plan.config, plan.run.mesh)
        layout = (TrainState._make([shardings] * 3), sharding(plan.run.mesh))
    options = {"xla_gpu_deterministic_ops": True} if plan.deterministic else None
    step = functools.partial(train_step, plan)
    return jax.jit(step, donate_argnums=0, out_shardings=layout, compiler_options=options)


def train_step(
    plan: StepPlan, state: TrainState, batch: Batch, steps_done: Int[Array, ""], lr: Scalar
) -> tuple[TrainState, StepResult]:
    key = jax.random.fold_in(jax.random.split(jax.random.key(plan.seed))[1], steps_done)
    loss, gradients = loss_and_gradients(plan, state.weights, batch, key)
    grad_norm = optax.tree.norm(gradients)
    if plan.recipe.clip_norm:
        # PyTorch's formula. optax's has no 1e-6.
        scale = jnp.minimum(1.0, plan.recipe.clip_norm / (grad_norm + 1e-6))
        gradients = optax.tree.scale(scale, gradients)
    return adamw(plan, state, gradients, steps_done, lr), StepResult(loss, grad_norm)


def loss_and_gradients(
    plan: StepPlan, weights: Weights, batch: Batch, key: PRNGKeyArray
) -> tuple[Scalar, Weights]:
    # Shares of the whole step's mean, since microbatches can differ in how many tokens count.
    batch = batch._replace(mask=shares_of_mean(batch.mask))

    @jax.value_and_grad
    def of_microbatch(weights: Weights, part: Batch, key: PRNGKeyArray) -> Scalar:
        model = Decoder(plan.config, weights=weights)
        hidden = hidden_states(model, part.tokens, plan.run, key, part.segments)
        return cross_entropy(plan.run, hidden, head(model), part.targets, part.mask)

    def accumulate(
        total: tuple[Scalar, Weights], inputs: tuple[Batch, PRNGKeyArray]
    ) -> tuple[tuple[Scalar, Weights], None]:
        return optax.tree.add(total, of_microbatch(weights, *inputs)), None

    def split(x: Array) -> Array:
        # Rows are dealt out in turn, so that each stays on the device that it arrived on.
        parts = x.reshape(-1, plan.microbatches, x.shape[1]).swapaxes(0, 1)
        return plan.run.shard(parts, None, "batch")

    if plan.microbatches == 1:
        return of_microbatch(weights, batch, key)
    inputs = (jax.tree.map(split, batch), jax.random.split(key, plan.microbatches))
    zero = (jnp.float32(0), optax.tree.zeros_like(weights))
    return jax.lax.scan(accumulate, zero, inputs)[0]


@jax.named_scope("adamw")
def adamw(
    plan: StepPlan, state: TrainState, gradients: Weights, steps_done: Int[Array, ""], lr: Scalar
) -> TrainState:
    recipe = plan.recipe
    decayed = {
        name: recipe.decay == "all" or len(spec.shape) == 2
        for name, spec in weight_specs(plan.config).items()
    }
    optimizer = optax.adamw(
        lr,
        recipe.beta1,
        recipe.beta2,
        recipe.adam_eps,
        weight_decay=recipe.weight_decay,
        mask=decayed,
    )
    # The state is ours, not optax's, so that checkpoints do not depend on optax's internals.
    moments = optax.tree.set(
        optimizer.init(state.weights), count=steps_done, mu=state.mu, nu=state.nu
    )
    updates, moments = optimizer.update(gradients, moments, state.weights)
    weights = optax.apply_updates(state.weights, updates)
    return TrainState(weights, optax.tree.get(moments, "mu"), optax.tree.get(moments, "nu"))
