"""From the settings given, the preset and what a run has stored, to the settings in force."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minillm_jax._errors import log, require, validated
from minillm_jax._files import locate
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.tokens import check_length
from minillm_jax._sharding import MeshShape
from minillm_jax._storage.run_folder import RunRecord
from minillm_jax._train.recipe import Recipe, default_recipe
from minillm_jax._train.settings import TrainSettings, names

DEFAULT_STEPS = 1000
LONGEST_DEFAULT_SEQUENCE = 2048

MODEL = [name for name in names(ModelConfig) if name in names(TrainSettings) and name != "init"]
RECIPE = names(Recipe)
DECIDE_THE_RESULT = [
    *("preset", "init", *MODEL, *RECIPE),
    *("batch_size", "seq_len", "seed", "precision", "text_column", "validation_fraction"),
    "eval_sequences",  # Losses on other sequences could not tell which checkpoint is best.
]
PLACEMENT = ["mesh", "microbatch_size", "remat", "scan_layers"]
OF_ONE_LAUNCH = ["out", "profile", "multihost", "coordinator", "num_processes", "process_id"]


@dataclass(frozen=True)
class Resolved:
    settings: TrainSettings
    config: ModelConfig
    recipe: Recipe
    seq_len: int
    steps: int

    def values(self) -> dict[str, Any]:
        """What a run stores, so that it can be resumed with no flag but `--out`."""
        values = dataclasses.asdict(self.settings) | dataclasses.asdict(self.recipe)
        values |= {name: getattr(self.config, name) for name in MODEL}
        values |= {"seq_len": self.seq_len, "steps": self.steps}
        values["data"] = [str(locate(path)) for path in self.settings.data]
        return {name: value for name, value in values.items() if name not in OF_ONE_LAUNCH}


def resolve(given: Mapping[str, Any], pretrained: ModelConfig | None) -> Resolved:
    """For a new run, from a preset or else from the config of the weights that it starts from."""
    settings = validated(TrainSettings, given, "Settings")
    changes = {name: given[name] for name in MODEL if name in given}
    if pretrained is None:
        settings = dataclasses.replace(settings, preset=settings.preset or "demo")
        config = ModelConfig.preset(settings.preset or "demo", **changes)
        seq_len = settings.seq_len or config.context_len
    else:
        config = dataclasses.replace(pretrained, **_harmless(changes, pretrained))
        seq_len = settings.seq_len or min(config.context_len, LONGEST_DEFAULT_SEQUENCE)
    check_length(seq_len, config)
    usual = default_recipe(None if pretrained else settings.preset)
    steps = settings.steps or usual.schedule_steps or DEFAULT_STEPS
    if not usual.schedule_steps:
        span = given.get("schedule_steps", steps)
        usual = dataclasses.replace(usual, schedule_steps=span, warmup_steps=min(span // 20, 2000))
    recipe = dataclasses.replace(usual, **{name: given[name] for name in RECIPE if name in given})
    return Resolved(settings, config, recipe, seq_len, steps)


def resume(given: Mapping[str, Any], record: RunRecord, devices: int) -> Resolved:
    """Settings that are not given again stay as the run stored them."""
    stored = {name: value for name, value in (record.settings or {}).items() if value is not None}
    if record.data is None:
        return _adopt(given, stored, record.model)
    differing = [
        f"{name} was {stored.get(name)}, now {given[name]}"
        for name in DECIDE_THE_RESULT
        if name in given and given[name] != stored.get(name)
    ]
    require(
        not differing,
        f"These settings differ from the run's and would change its result: "
        f"{'; '.join(differing)}. Leave them out to resume, or choose another --out.",
    )
    if "mesh" in given or math.prod(MeshShape.parse(stored["mesh"])) != devices:
        stored = {name: value for name, value in stored.items() if name not in PLACEMENT}
    return resolve(stored | dict(given), record.model)


def _adopt(given: Mapping[str, Any], carried: dict[str, Any], config: ModelConfig) -> Resolved:
    """A run that was converted with its optimizer knows only some settings."""
    require(
        "preset" not in given and "init" not in given,
        "This run already has its model; leave out --preset and --init to continue it.",
    )
    require("steps" in given, "Give --steps, the total to continue this run to.")
    if "schedule" not in carried and "schedule" not in given:
        log.warning("The optimizer came without a schedule, so the learning rate is held.")
    if "clip_norm" not in carried and "clip_norm" not in given:
        log.warning("The optimizer came without clipping, so there is none; see --clip-norm.")
    for name in RECIPE:
        if name in given and carried.get(name, given[name]) != given[name]:
            log.warning("%s was carried as %s, and is now %s.", name, carried[name], given[name])
    held = {"clip_norm": 0.0, "schedule": "constant", "warmup_steps": 0}
    return resolve(held | {n: carried[n] for n in RECIPE if n in carried} | dict(given), config)


def _harmless(changes: dict[str, Any], pretrained: ModelConfig) -> dict[str, Any]:
    for name, value in changes.items():
        require(
            name in ("dropout", "context_len") or value == getattr(pretrained, name),
            f"{name} is {getattr(pretrained, name)} in the weights, and cannot become {value}.",
        )
    return changes
