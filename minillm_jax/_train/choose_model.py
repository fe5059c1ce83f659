"""Which module a run trains: a preset's, `--init`'s, the caller's, or the one that it stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from minillm_jax._errors import require
from minillm_jax._model.config import DERIVED, FREE_TO_CHANGE, ModelConfig
from minillm_jax._model.decoder import BLANK, Decoder, has_fresh_weights
from minillm_jax._model.traits import decoder_config, decoder_in
from minillm_jax._storage.companions import companions_of
from minillm_jax._storage.saved import Saved, matching_module, reconfigured
from minillm_jax._train.maker import Maker
from minillm_jax._train.remembered import MODEL
from minillm_jax._train.trainee import Trainee, shared_arrays

DEFAULT_PRESET = "demo"


def choose_model(
    values: Mapping[str, Any], module: nnx.Module | None, source: Saved | None, where: str
) -> tuple[Trainee, str | None]:
    """The trainee, and the preset that it follows.

    `source` is what `--init` holds, or what a run to resume holds but for its arrays.
    """
    changes = {name: values[name] for name in MODEL if name in values}
    maker = Maker(values["module"]) if "module" in values else None
    resuming = source is not None and not source.weights
    preset, config = None, source.config if source else None
    if source is None and module is None and (maker is None or maker.takes_config):
        preset = values.get("preset", DEFAULT_PRESET)
        config = ModelConfig.preset(preset, **changes)
    require(
        preset or source or "preset" not in values,
        "The module takes no config, so preset cannot reach it; leave it out.",
    )
    if maker:
        module = maker(config and _with_free_changes(config, changes), values.get("seed", 0))
    companions, decoder = source.companions if source else None, None
    if module is not None and source is None:
        companions, decoder = companions_of(module), decoder_in(module)
    is_fresh = companions is None and (decoder is None or has_fresh_weights(decoder))
    if source:
        module = matching_module(module, source.config, source.differs, where)
    elif module is None:
        assert config is not None
        module = Decoder(config, weights=BLANK)

    if isinstance(module, Decoder):
        config = _with_free_changes(module.config, changes)
        module = reconfigured(module, {name: getattr(config, name) for name in FREE_TO_CHANGE})
    elif config and (resuming or (maker and maker.takes_config)):
        config = _with_free_changes(config, changes)
    else:
        config = None
        require(
            not changes,
            f"{type(module).__name__} is not a Decoder and takes no config, so "
            f"{' and '.join(changes)} cannot reach it; set that in the module itself.",
        )
    config = decoder_config(module) or config
    stored = shared_arrays(module, source.arrays, where) if source and not resuming else {}
    return Trainee(module, config, stored, companions or {}, is_fresh), preset


def _with_free_changes(config: ModelConfig, changes: Mapping[str, Any]) -> ModelConfig:
    changes = {name: value for name, value in changes.items() if value or name not in DERIVED}
    for name, value in changes.items():
        require(
            name in FREE_TO_CHANGE or value == getattr(config, name),
            f"{name} is {getattr(config, name)} in the weights, and cannot become {value}.",
        )
    return dataclasses.replace(config, **changes)
