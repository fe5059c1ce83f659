"""What a run that is under way remembers, and what may not change when it resumes."""

import math
from collections.abc import Mapping
from typing import Any

from minillm_jax._errors import log, require
from minillm_jax._model.config import ModelConfig
from minillm_jax._sharding import MeshShape
from minillm_jax._storage.run_folder import RunRecord
from minillm_jax._train.recipe import Recipe
from minillm_jax._train.settings import TrainSettings, names

MODEL = [name for name in names(ModelConfig) if name in names(TrainSettings) and name != "init"]
RECIPE = names(Recipe)
DECIDE_THE_RESULT = [
    *("preset", "init", *MODEL, *RECIPE, "freeze"),
    *("batch_size", "seq_len", "seed", "precision", "text_column", "validation_fraction"),
    "eval_sequences",  # Losses on other sequences could not tell which checkpoint is best.
]
PLACEMENT = ["mesh", "microbatch_size", "remat", "scan_layers"]


def with_remembered(given: Mapping[str, Any], record: RunRecord, devices: int) -> dict[str, Any]:
    """Settings that are not given again stay as the run stored them."""
    stored = {name: value for name, value in (record.settings or {}).items() if value is not None}
    if record.data is None:
        return _adopted(given, stored)
    now, before = (
        {**values, "freeze": sorted(values.get("freeze", ()))} for values in (given, stored)
    )
    differing = [
        f"{name} was {before.get(name)}, now {now[name]}"
        for name in DECIDE_THE_RESULT
        if name in given and now[name] != before.get(name)
    ]
    require(
        not differing,
        f"These settings differ from the run's and would change its result: "
        f"{'; '.join(differing)}. Leave them out to resume, or choose another --out.",
    )
    if "mesh" in given or math.prod(MeshShape.parse(stored["mesh"])) != devices:
        stored = {name: value for name, value in stored.items() if name not in PLACEMENT}
    return stored | dict(given)


def require_same_parts(before: RunRecord, now: RunRecord) -> None:
    """Only whether the loss and the optimizer are the caller's can be told, not what they do."""
    if before.data is None:  # A converted run has not trained here yet.
        return
    remedy = "or choose another --out"
    require(
        before.module or not now.module,
        f"This run trains the stock decoder, not {now.module}; leave that out, {remedy}.",
    )
    for part, default in (("loss_fn", "cross-entropy"), ("optimizer", "AdamW")):
        began, given = getattr(before, part), getattr(now, part)
        require(
            given or not began,
            f"This run began with its own {part} ({began}), which is code and so is not stored; "
            f"pass the same {part}= to train() in Python, {remedy}.",
        )
        require(
            began == given or (began and part == "loss_fn"),
            f"This run's {part} is {began or default}, not {given}; resume it so, {remedy}.",
        )
    if before.loss_fn != now.loss_fn:
        log.warning(
            "The run began with the loss_fn %s, and now has %s.", before.loss_fn, now.loss_fn
        )


def _adopted(given: Mapping[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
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
    return held | {name: carried[name] for name in RECIPE if name in carried} | dict(given)
