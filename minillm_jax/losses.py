"""What a `loss_fn` is given, the default one, and the parts to write another from.

A loss is a function `(model, batch)`. It returns a mean over its batch, or that and a dict of
scalars to log:

    def z_loss(model, batch):
        logits = model(batch.tokens)
        nll = masked_mean(-log_probs(logits, batch.targets), batch.mask)
        z = masked_mean(jax.nn.logsumexp(logits, -1) ** 2, batch.mask)
        return nll + 1e-4 * z, {"z": z}
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from minillm_jax._base.errors import require
from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.logits import summed_loss, target_log_probs
from minillm_jax._ops.plain import log_probs, shares_of_mean
from minillm_jax._ops.token_ids import IGNORED_TARGET

__all__ = ["Batch", "cross_entropy", "log_probs", "masked_mean", "mean_over", "target_log_probs"]

Scalar = Float[Array, ""]
LossFn = Callable[[Any, Batch], Any]
Count = Callable[[Batch], Any]


def masked_mean(
    values: Float[Array, "batch time"], mask: Float[Array | np.ndarray, "batch time"]
) -> Scalar:
    """The mean over the tokens that count: sum(values * mask) / max(sum(mask), 1)."""
    return (values * shares_of_mean(mask)).sum()


def mean_over(
    count: Literal["sequences"] | Count, *, together: int = 1
) -> Callable[[LossFn], LossFn]:
    """Says what a loss averages over, if that is not the tokens of `batch.mask`.

    Microbatches are weighed by it, so that accumulation changes nothing. `count` is "sequences",
    for a mean over the rows, or a function that gives the number that a batch's loss is divided by.
    A loss that compares rows, as DPO's does, says how many neighbouring rows must stay `together`.
    """
    require(
        count == "sequences" or callable(count),
        f'mean_over takes "sequences" or a function of the batch, not {count!r}.',
    )
    require(type(together) is int and together > 0, f"together is {together!r}; give 1 or more.")

    def declare(loss_fn: LossFn) -> LossFn:
        @functools.wraps(loss_fn)
        def declared(model: Any, batch: Batch) -> Any:
            return loss_fn(model, batch)

        declared.mean_over = count, together  # type: ignore[attr-defined]
        return declared

    return declare


def _counted(batch: Batch) -> Float[Array, "batch time"]:
    return jnp.where(batch.targets == IGNORED_TARGET, 0, batch.mask)


def _at_least_one_token(batch: Batch) -> Scalar:
    total = _counted(batch).sum()
    return jnp.where(total == 0, 0, jnp.maximum(total, 1))


@mean_over(_at_least_one_token)
def cross_entropy(model: Any, batch: Batch) -> Scalar:
    """The default loss. As in PyTorch, a target of -100 is left out of the mean."""
    return summed_loss(model, batch.tokens, batch.targets, shares_of_mean(_counted(batch)))
