"""A module and a loss, joined into one pure function of named arrays."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from minillm_jax import losses
from minillm_jax._base.errors import require
from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.autocast import refuse_rounded_integers
from minillm_jax._model.calls import set_context
from minillm_jax._model.context import Context
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.logits import overrides
from minillm_jax._model.routing import balance, keep_routes
from minillm_jax._model.skeleton import Arrays, Skeleton, named_arrays, named_leaves
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.token_ids import IGNORED_TARGET
from minillm_jax.losses import LossFn, Scalar

TRAINERS_METRICS = ("step", "loss", "lr", "grad_norm", "tokens_per_s")
LOSS_STREAM = 2**31 - 1  # Dropout folds the blocks' numbers into the same key.


class Outcome(NamedTuple):
    metrics: dict[str, Scalar]
    variables: Arrays
    """The module's other variables, as the call left them."""


@dataclass(frozen=True)
class Mean:
    """What `losses.mean_over` has said of a loss."""

    over: Any = None
    together: int = 1

    @property
    def counts_rows(self) -> bool:
        return self.over == "sequences"

    def count(self, batch: Batch) -> Scalar:
        """How many things the loss of this batch is a mean over."""
        if self.counts_rows:
            return jnp.float32(len(batch.tokens))
        return jnp.float32(self.over(batch) if self.over else batch.mask.sum())


def mean_of(loss_fn: LossFn) -> Mean:
    while isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    return Mean(*getattr(loss_fn, "mean_over", ()))


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss as JAX's transformations need it. Training and scoring both call it."""

    skeleton: Skeleton
    execution: Execution
    loss_fn: LossFn = losses.cross_entropy
    frozen: frozenset[str] = frozenset()

    def __call__(
        self, arrays: Arrays, batch: Batch, key: PRNGKeyArray, *, training: bool
    ) -> tuple[Scalar, Outcome]:
        trace = jax.make_jaxpr(lambda: self._loss(arrays, batch, key, training)[0])
        model = self.skeleton.fill(arrays)
        refuse_rounded_integers(model, self.execution, lambda: trace().jaxpr, self.has_own_loss)
        return self._loss(arrays, batch, key, training)

    def _loss(
        self, arrays: Arrays, batch: Batch, key: PRNGKeyArray, training: bool
    ) -> tuple[Scalar, Outcome]:
        model = self.skeleton.fill(arrays)
        if training:
            keep_routes(model)
        else:
            model.eval()
        for name, variable, _ in named_leaves(model) if self.execution.scan else ():
            if name in self.frozen:  # Stacked with weights that learn, it would get a gradient too.
                variable.set_metadata(frozen=True)
        dropout_key = key if training else None
        context = Context(self.execution, dropout_key=dropout_key, segments=batch.segments)
        with self.execution.as_default():
            batch = batch._replace(key=jax.random.fold_in(key, LOSS_STREAM))
            loss, metrics = _checked(self.loss_fn(set_context(model, context), batch))
        loss, of_experts = _with_balance(model, loss, batch)
        return loss, Outcome(metrics | of_experts, self._variables(model))

    @property
    def trainable_parameters(self) -> int:
        slots = self.skeleton.weights
        return sum(math.prod(slots[name].shape) for name in slots.keys() - self.frozen)

    @property
    def has_own_loss(self) -> bool:
        return not getattr(self.loss_fn, "__module__", "").startswith("minillm_jax.")

    @property
    def mean(self) -> Mean:
        return mean_of(self.loss_fn)

    def _variables(self, model: nnx.Module) -> Arrays:
        slots = self.skeleton.variables
        found = named_arrays(model) if slots else {}
        for name, slot in slots.items():
            require(name in found, f"The module removed its variable {name} in a call.")
            now = jnp.asarray(found[name])
            require(
                now.shape == slot.shape and jnp.result_type(now, slot.dtype) == slot.dtype,
                f"The module turned its variable {name} from {slot.dtype}{list(slot.shape)} into "
                f"{now.dtype}{list(now.shape)}; create it with the shape and dtype that it keeps.",
            )
        return {name: jnp.asarray(found[name], slot.dtype) for name, slot in slots.items()}


def _with_balance(
    model: nnx.Module, loss: Scalar, batch: Batch
) -> tuple[Scalar, dict[str, Scalar]]:
    """The balancing loss adds its gradient but not its value, so losses compare with dense ones."""
    is_target = (batch.mask > 0) & (batch.targets != IGNORED_TARGET)
    is_token = jnp.cumsum(is_target[:, ::-1], axis=1)[:, ::-1] > 0  # Padding follows the last.
    if (found := balance(model, is_token)) is None:
        return loss, {}
    metrics = {"balance_loss": found.loss, "max_expert_load": found.loads.max()}
    metrics |= {f"expert_load/{n}": load for n, load in enumerate(found.loads.mean(0))}
    return loss + found.coefficient * (found.loss - jax.lax.stop_gradient(found.loss)), metrics


def default_loss(module: nnx.Module) -> LossFn:
    """Cross-entropy, or the `loss` that a subclass of `Decoder` has put in its place."""
    if not isinstance(module, Decoder) or not overrides(module, Decoder, "loss"):
        return losses.cross_entropy

    @functools.wraps(losses.cross_entropy, assigned=())
    def overridden(model: Decoder, batch: Batch) -> Any:
        return model.loss(batch.tokens, batch.targets, batch.mask)

    overridden.__name__ = f"{type(module).__name__}.loss"
    return overridden


def require_free_name(name: object, who: str) -> None:
    require(
        isinstance(name, str) and name not in TRAINERS_METRICS and not name.startswith("val_"),
        f"{who} cannot log a metric as {name!r}. Names are strings, and the trainer keeps "
        f"{', '.join(TRAINERS_METRICS)} and val_* for itself.",
    )


def _checked(result: Any) -> tuple[Scalar, dict[str, Scalar]]:
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    require(
        isinstance(metrics, Mapping),
        f"loss_fn must return a scalar or (scalar, dict), not (..., {type(metrics).__name__}).",
    )
    for name in metrics:
        require_free_name(name, "loss_fn")
    scalars = {name: _scalar(value, f"the metric {name}") for name, value in metrics.items()}
    return _scalar(loss, "the loss"), scalars


def _scalar(value: Any, what: str) -> Scalar:
    shape = () if isinstance(value, int | float) else getattr(value, "shape", None)
    found = f"a {type(value).__name__}" if shape is None else f"an array of shape {shape}"
    require(shape == (), f"loss_fn must return {what} as a scalar, not as {found}.")
    return jnp.asarray(value, jnp.float32)
