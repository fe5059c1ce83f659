"""Direct preference optimisation, as TRL computes it. The reference is the run's first weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.run_folder import FIRST_WEIGHTS
from minillm_jax._model.calls import set_context
from minillm_jax._model.skeleton import named_leaves
from minillm_jax._train.methods.rows import add_trained_rows
from minillm_jax._train.trainee import Trainee
from minillm_jax.losses import Batch, LossFn, Scalar, mean_over, target_log_probs

USUAL_BETA = 0.1


def dpo_loss(beta: float) -> LossFn:
    """Each chosen row is followed by its rejected one."""

    @mean_over(lambda batch: _is_a_pair(batch).sum(), together=2)
    def dpo(model: Any, batch: Batch) -> tuple[Scalar, dict[str, Scalar]]:
        def of_answers(one: Any) -> Float[Array, "pairs 2"]:
            each = target_log_probs(
                add_trained_rows(_without_dropout(one)), batch.tokens, batch.targets
            )
            return (each * batch.mask).sum(-1).reshape(-1, 2)

        def mean(values: Array) -> Scalar:
            return (values * _is_a_pair(batch)).sum() / jnp.maximum(_is_a_pair(batch).sum(), 1)

        first = of_answers(_as_at_first(model))
        now = of_answers(model)
        chosen, rejected = beta * (now - first).T
        metrics = {"rewards/chosen": chosen, "rewards/rejected": rejected}
        # Before the first update the two passes tie, but for how each happens to be rounded.
        is_ahead = chosen - rejected > beta * 1e-6 * abs(first).sum(-1)
        metrics |= {"rewards/margins": chosen - rejected, "rewards/accuracies": is_ahead}
        metrics |= {"logps/chosen": now[:, 0], "logps/rejected": now[:, 1]}
        return mean(-jax.nn.log_sigmoid(chosen - rejected)), jax.tree.map(mean, metrics)

    return dpo


def with_reference(model: Trainee, frozen: frozenset[str]) -> Trainee:
    """Only the weights that learn need a copy. Under LoRA those are its small factors."""
    copy = nnx.clone(model.trained)
    require(not hasattr(copy, FIRST_WEIGHTS), f"DPO needs the name {FIRST_WEIGHTS}; rename yours.")
    trainable = model.skeleton.weights.keys() - frozen
    first = {
        name: nnx.Param(leaf, axes=model.skeleton.slots[name].axes)
        for name, _, leaf in named_leaves(copy)
        if name in trainable
    }
    setattr(copy, FIRST_WEIGHTS, nnx.Dict(first))
    copies = {f"{FIRST_WEIGHTS}.{name}": name for name in first}
    constants = frozenset(model.constants | copies.keys())
    return dataclasses.replace(model, wrapped=copy, constants=constants, copies=copies)


def _is_a_pair(batch: Batch) -> Bool[Array, " pairs"]:
    """And not two rows of padding."""
    return jnp.any(batch.mask.reshape(len(batch.mask) // 2, -1) > 0, axis=-1)


def _as_at_first(model: Any) -> Any:
    copy = nnx.clone(model)
    first = getattr(copy, FIRST_WEIGHTS)
    for name, held, _ in list(named_leaves(copy)):
        if name in first:
            held.set_value(first[name][...])
    return copy


def _without_dropout(model: Any) -> Any:
    model.eval()
    contexts = (getattr(part, "_call_context", None) for _, part in nnx.iter_modules(model))
    context = next(filter(None, contexts), None)
    return set_context(model, dataclasses.replace(context, dropout_key=None)) if context else model
