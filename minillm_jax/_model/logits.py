"""The logits and the cross-entropy of any model, a chunk at a time where it allows that."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from minillm_jax._base.errors import require
from minillm_jax._model.calls import for_inference
from minillm_jax._model.context import Context
from minillm_jax._model.foreign import given_execution, noting_heads
from minillm_jax._ops import loss_form
from minillm_jax._ops.chunked_loss import (
    Form,
    Head,
    Hidden,
    PerToken,
    chunked_cross_entropy,
    chunked_log_probs,
)
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import log_probs
from minillm_jax._ops.token_ids import Tokens

Logits = Float[Array, "batch time vocab"]

LAST_STEPS = ("__call__", "unembed")
"""The methods that have a say after the hidden states."""


def logits_of(model: Any, tokens: Tokens) -> Logits:
    logits = model(tokens)
    shape = getattr(logits, "shape", None)
    found = f"a {type(logits).__name__}" if shape is None else f"the shape {shape}"
    require(
        shape is not None and len(shape) == 3 and shape[:2] == tokens.shape,
        f"For ids of shape {tokens.shape}, {type(model).__name__} must return one array of logits "
        f"[batch, time, vocab], but it returned {found}.",
    )
    return logits


def inference_logits(model: Any, tokens: Tokens, execution: Execution) -> Logits:
    """The logits of a copy that runs in this execution, without dropout."""
    with execution.as_default():
        return logits_of(for_inference(model, Context(execution)), tokens)


def summed_loss(model: Any, tokens: Tokens, targets: Tokens, shares: PerToken) -> Float[Array, ""]:
    """The sum of each token's cross-entropy times its share."""
    if isinstance(found := _factors(model, tokens), tuple):
        return chunked_cross_entropy(*found, targets, shares)
    return -(log_probs(found, jnp.asarray(targets)) * shares).sum()


def target_log_probs(model: Any, tokens: Tokens, targets: Tokens) -> PerToken:
    """`log_probs(model(tokens), targets)`, holding only a chunk of the logits where it can."""
    if isinstance(found := _factors(model, tokens), tuple):
        return chunked_log_probs(*found, jnp.asarray(targets))
    return log_probs(found, jnp.asarray(targets))


def _factors(
    model: Any, tokens: Tokens
) -> tuple[Form, Execution, float | None, Hidden, Head] | Logits:
    """Or the logits themselves, if they are not known to be a product."""
    factors, cap = None, None
    if _supports_chunked_loss(model, "_uncapped_factors", "hidden_and_head"):
        factors, cap = model._uncapped_factors(tokens), model.config.logit_cap
    elif _supports_chunked_loss(model, "hidden_and_head"):
        factors = model.hidden_and_head(tokens)
    if factors:
        context = getattr(model, "_call_context", None)
        execution = context.execution if context else Execution.natural_for(factors[1].dtype)
        return loss_form(execution), execution, cap, factors[0], factors[1]
    if (given := given_execution(model)) is None:
        return logits_of(model, tokens)
    with noting_heads(model) as noted:
        logits = logits_of(model, tokens)
    return next(
        ((loss_form(given), given, None, x, head) for y, x, head in noted if y is logits), logits
    )


def overrides(model: object, base: type, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(base, method)


def _defined_in(model: object, method: str) -> int:
    """How far up from the instance, which is 0, a method is defined. Past the top if nowhere."""
    owners = [model, *type(model).__mro__]
    return next((depth for depth, one in enumerate(owners) if method in vars(one)), len(owners))


def _supports_chunked_loss(model: object, offer: str, *others: str) -> bool:
    """An inherited `offer` knows nothing of what a subclass has overridden since."""
    offered = _defined_in(model, offer)
    return all(offered <= _defined_in(model, method) for method in (*LAST_STEPS, *others))
