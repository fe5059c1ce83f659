"""Which module a run trains: a preset's, `--init`'s, the caller's, or the one that it stored."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.sidecars import sidecars_of
from minillm_jax._checkpoint.snapshot import AnySnapshot, matching_module, reconfigured
from minillm_jax._model.config import DERIVED, FREE_TO_CHANGE, ModelConfig, shared_fields
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.sizes import weight_shapes
from minillm_jax._model.traits import decoder_config
from minillm_jax._train.settings.architecture import model_changes
from minillm_jax._train.setup.factory import ModelFactory
from minillm_jax._train.setup.special_tokens import with_room
from minillm_jax._train.sharded_init import InitProgram, trace_factory
from minillm_jax._train.trainee import Trainee, shared_arrays

DEFAULT_PRESET = "demo"
OF_EXPERTS = ("experts_per_token", "norm_topk_prob", "router_aux_loss_coef")


def choose_model(
    settings: Mapping[str, Any], model: Any, source: AnySnapshot | None, where: str
) -> tuple[Trainee, str | None]:
    """The trainee, and the preset that it follows.

    `model` is the caller's module or factory. `source` is what `--init` holds, or what a run to
    resume holds but for its arrays.
    """
    changes, seed = model_changes(settings), settings.get("seed", 0)
    factory = None if model is None else ModelFactory(model, "model=")
    if "module" in settings:
        factory = ModelFactory.at(settings["module"])
    takes_config = factory is not None and factory.takes_config
    preset, config = None, source.config if source else None
    if source is None and (factory is None or takes_config):
        preset = settings.get("preset", DEFAULT_PRESET)
        config = ModelConfig.preset(preset, **changes)
        _require_usable_experts(config, is_stock=factory is None)
    require(
        preset or source or "preset" not in settings,
        "The module takes no config, so preset cannot reach it; leave it out.",
    )

    module: Any = None
    init = None
    offered = (source and takes_config and source.factory_config) or config
    if factory:
        offered = offered and _with_free_changes(offered, changes)
        module, init = factory.trace(offered, seed)
        if takes_config:  # The factory has had the sizes, and may have derived others from them.
            changes = {name: x for name, x in changes.items() if name in FREE_TO_CHANGE}
    elif source is None:
        module, init = trace_factory(lambda: _drawn_with(jax.random.key(seed), config))
    sidecars = source.sidecars if source else sidecars_of(module)
    is_fresh = sidecars is None and _has_fresh_weights(module, init)
    if (
        source
        and not source.weights
        and settings.get("special_tokens")
        and isinstance(module, Decoder)
    ):
        module = with_room(module, source.vocab_size)  # As the run's first launch did.
    if source:
        module = matching_module(module, source.config, source.differs, where)

    is_resuming = source is not None and not source.weights
    if isinstance(module, Decoder):
        config = _with_free_changes(module.config, changes)
        module = reconfigured(module, {name: getattr(config, name) for name in FREE_TO_CHANGE})
    elif config and (is_resuming or takes_config):
        config = _with_free_changes(config, changes)
    else:
        config = None
        require(
            not changes,
            f"{type(module).__name__} is not a Decoder and takes no config, so "
            f"{' and '.join(changes)} cannot reach it; set that in the module itself.",
        )
    stored = shared_arrays(module, source.arrays, where) if source and not is_resuming else {}
    config = decoder_config(module) or config
    is_derived = takes_config and config and offered != shared_fields(config)
    factory_config = offered if is_derived else None
    return Trainee(module, config, stored, init, sidecars or {}, is_fresh, factory_config), preset


def _require_usable_experts(config: ModelConfig, is_stock: bool) -> None:
    """A factory may make experts of its own from these fields."""
    for name in OF_EXPERTS if is_stock and not config.n_experts else ():
        require(getattr(config, name) == getattr(ModelConfig, name), f"{name} needs --n-experts.")
    require(
        config.n_experts < 2 or config.experts_per_token > 1 or not config.norm_topk_prob,
        "A token's only expert would always get a share of 1, so the router could not learn which "
        "is best; give --no-norm-topk-prob.",
    )


def _drawn_with(key: PRNGKeyArray, config: Any) -> Decoder:
    """A preset's decoder takes the seed's own key, where `nnx.Rngs` would derive another."""
    return Decoder(config, rngs=SimpleNamespace(params=lambda: key))  # type: ignore[arg-type]


def _has_fresh_weights(module: Any, init: InitProgram | None) -> bool:
    """Whether a decoder's embedding, or if that is swapped its next matrix, is as `rngs` drew it.

    Of a module with no decoder, nothing speaks against it.
    """
    found = [(at, x) for at, x in nnx.iter_modules(module) if isinstance(x, Decoder)]
    if not found:
        return True
    path, decoder = ((), module) if isinstance(module, Decoder) else found[0]
    config, weights = shared_fields(decoder.config), decoder.weights()
    stock = weight_shapes(config).items()
    name = next((n for n, x in stock if x[1:] and getattr(weights.get(n), "shape", 0) == x), None)
    if init and (whole_name := ".".join(map(str, (*path, name)))) in init.outputs:
        return init.is_drawn_afresh(whole_name)
    key = decoder._seed.key
    if name is None or key is None or isinstance(weights[name], jax.ShapeDtypeStruct):
        return False
    drawn = trace_factory(lambda: _drawn_with(key, config))[1].run({name: None})[name]
    return bool(jnp.allclose(weights[name], drawn, rtol=1e-2, atol=1e-7))  # It may be cast.


def _with_free_changes(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    changes = {name: value for name, value in changes.items() if value or name not in DERIVED}
    for name, value in changes.items():
        require(
            name in FREE_TO_CHANGE or value == getattr(config, name),
            f"{name} is {getattr(config, name)} in the weights, and cannot become {value}.",
        )
    return dataclasses.replace(config, **changes)
