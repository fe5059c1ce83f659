"""What the routers of a model chose in a call: the load-balancing loss, and the experts' loads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from minillm_jax._model.layers import MixtureOfExperts


class Balance(NamedTuple):
    loss: Float[Array, ""]
    """As transformers computes it, from the choices of all layers together."""
    coefficient: float
    loads: Float[Array, "layers experts"]
    """The tokens that each expert took, as a multiple of an even share."""


def keep_routes(model: nnx.Module) -> None:
    """Makes each mixture of experts note its choices. Give it a copy, never the user's own."""
    for layer in _mixtures(model):
        layer.routes = nnx.Intermediate(())


def balance(model: nnx.Module, is_token: Bool[Array, "batch time"]) -> Balance | None:
    """Of the calls since `keep_routes`, without the padding. None if no router chose anything."""
    layers = [
        layer for layer in _mixtures(model) if hasattr(layer, "routes") and layer.routes.get_value()
    ]
    if not layers:
        return None
    width = max(layer.router.shape[0] for layer in layers)
    taken, likely, loads = [], [], []
    for probabilities, chosen in (call for layer in layers for call in layer.routes.get_value()):
        # A loss of the user's may have called the model on other rows than the batch's.
        counts = is_token.ravel() if is_token.size == len(chosen) else jnp.ones(len(chosen))
        weights = (counts / jnp.maximum(counts.sum(), 1))[:, None]
        experts, per_token = probabilities.shape[1], chosen.shape[1]
        is_chosen = (chosen[:, :, None] == jnp.arange(width)[None, None]).any(1)
        taken.append(experts * (is_chosen * weights).sum(0))
        likely.append(jnp.pad((probabilities * weights).sum(0), (0, width - experts)))
        loads.append(taken[-1] / per_token)
    loss = (jnp.stack(taken).mean(0) * jnp.stack(likely).mean(0)).sum()
    coefficient = sum(layer.aux_loss_coef for layer in layers) / len(layers)
    return Balance(loss, coefficient, jnp.stack(loads))


def _mixtures(model: nnx.Module) -> list[Any]:
    return [part for _, part in nnx.iter_modules(model) if isinstance(part, MixtureOfExperts)]
