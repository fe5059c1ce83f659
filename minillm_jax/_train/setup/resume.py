"""What a run that is under way remembers, and what may not change when it resumes."""

import math
from collections.abc import Mapping
from typing import Any

from flax import nnx

from minillm_jax._base.errors import log, require, require_known, some_of
from minillm_jax._checkpoint import migrations
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._model.config import DERIVED
from minillm_jax._model.structure import changes_since
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.optim.optimizers import UNUSED_SETTINGS
from minillm_jax._train.settings.architecture import FIELD_OF, as_settings
from minillm_jax._train.settings.config import (
    ON_RESUME,
    SETTINGS,
    DataConfig,
    MethodConfig,
    ModelSource,
)
from minillm_jax._train.settings.declare import OnResume, names
from minillm_jax._train.settings.parse import checked
from minillm_jax._train.settings.recipe import Recipe, as_carried, scaled

STORED = [name for name, rule in ON_RESUME.items() if rule != OnResume.UNSTORED]
"""What a run stores, and all that is read from one. Someone else's must not name code to run."""
FIXED = [name for name, rule in ON_RESUME.items() if rule == OnResume.FIXED]
PLACED = [name for name, rule in ON_RESUME.items() if rule == OnResume.PLACED]
SETTLED_BY_A_RUN = ("steps", "seq_len", "precision", "validation_data", *PLACED)
OF_THE_SOURCE_RUN = {*names(DataConfig), *names(ModelSource), *names(MethodConfig)}
OF_THE_SOURCE_RUN |= {"scale_schedule", "branch_from", "cooldown_from"}
OF_THE_SOURCE_RUN -= {"shuffle", "validation_fraction", "separate_documents"}
"""What a run that was converted with its optimizer leaves behind."""
ELSEWHERE = "or choose another --out"
TO_RESUME = f"to resume, {ELSEWHERE}"
NEEDS_A_NEW_RUN = "LoRA, DPO and a branch need a new --out. For the first two, give this as --init."


def with_remembered(
    given: Mapping[str, Any],
    record: RunRecord,
    devices: int,
    where: object,
    purpose: str = TO_RESUME,
) -> dict[str, Any]:
    """The settings given, and for the rest those that the run stored."""
    held = record.settings or {}
    require_known(held, SETTINGS, where)
    stored = checked({n: x for n, x in held.items() if n in STORED and n not in FIELD_OF}, where)
    if record.data is None:
        is_laid_out_alike = not given.keys() & {"batch_size", "seq_len"}
        return _adopted(given, _placed(stored, given, devices if is_laid_out_alike else 0))
    _require_whole(record, where)
    if stored.get("scale_schedule"):  # That has been done, and stays as it is.
        given = scaled(given, stored["schedule_steps"])
    now, before = (
        {**values, **{name: sorted(values.get(name, ())) for name in ("freeze", "lora_targets")}}
        for values in (given, stored | as_settings(record.factory_config or record.model))
    )
    differing = [
        f"{name} was {before.get(name)}, now {now[name]}"
        for name in FIXED
        if name in given and now[name] != before.get(name) and not _follows(name, now[name])
    ]
    require(
        not differing,
        f"These settings differ from the run's and would change its result: "
        f"{'; '.join(differing)}. Leave them out {purpose}.",
    )
    changes = {name: value for name, value in given.items() if not _follows(name, value)}
    return _placed(stored, given, devices) | changes


def _placed(stored: dict[str, Any], given: Mapping[str, Any], devices: int) -> dict[str, Any]:
    """The settings without the placement, if that was for other devices."""
    mesh = stored.get("mesh")
    is_alike = mesh and "mesh" not in given and math.prod(MeshShape.parse(mesh)) == devices
    return {name: value for name, value in stored.items() if is_alike or name not in PLACED}


def _follows(name: str, value: object) -> bool:
    """A size of 0 follows the others, and the run has stored what it came to."""
    return name in DERIVED and value == 0


def _require_whole(record: RunRecord, where: object) -> None:
    """A default in the place of a lost setting would silently give another run."""
    stored = record.settings or {}
    unused = UNUSED_SETTINGS.get(record.optimizer or stored.get("optimizer", ""), ())

    def is_lost(name: str) -> bool:
        may_be_null = SETTINGS[name].default is None or name in unused
        is_null = stored.get(name) is None and (name in SETTLED_BY_A_RUN or not may_be_null)
        return is_null or name not in stored

    needed = dict.fromkeys(name for name in (*SETTLED_BY_A_RUN, *FIXED) if name not in FIELD_OF)
    missing = list(filter(is_lost, needed))
    require(not missing, f"{where} lacks the settings {', '.join(missing)}; repair it.")


def require_same_parts(
    before: RunRecord, now: RunRecord, module: nnx.Module, allows_changes: bool, remedy: str
) -> None:
    """Only whether the loss and the optimizer are the caller's can be told, not what they do."""
    if before.data is None:  # A converted run has not trained here yet.
        require(not (now.settings or {}).get("dpo_beta"), NEEDS_A_NEW_RUN)
        return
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
    now = migrations.as_described_then(now, before)
    if before.structure is not None:
        changes = changes_since(before.structure, module)
    else:
        changes = migrations.module_changes(before, now)
    if before.loss_fn != now.loss_fn:
        changes.append(f"loss_fn was {before.loss_fn}, now {now.loss_fn}")
    require(
        not changes or allows_changes,
        f"The code differs from the run's: {some_of(changes, 3)}. Give the same, {remedy}. To go "
        "on with the change, give --allow changed-code.",
    )


def _adopted(given: Mapping[str, Any], carried: dict[str, Any]) -> dict[str, Any]:
    """A run that was converted with its optimizer knows only some settings."""
    require(
        "preset" not in given and "init" not in given,
        "This run already has its model; leave out --preset and --init to continue it.",
    )
    require(
        not given.keys() & {"lora_rank", "dpo_beta", "branch_from", "cooldown_from"},
        NEEDS_A_NEW_RUN,
    )
    total = {} if "epochs" in given or "steps" not in carried else {"steps": carried["steps"]}
    require(
        total or {"steps", "epochs"} & given.keys(),
        "Give --steps, the total to continue this run to.",
    )
    if "schedule" not in carried and "schedule" not in given:
        log.warning("The optimizer came without a schedule, so the learning rate is held.")
    if "clip_norm" not in carried and "clip_norm" not in given:
        log.warning("The optimizer came without clipping, so there is none; see --clip-norm.")
    known = {name: carried[name] for name in names(Recipe) if name in carried}
    if given.get("schedule", known.get("schedule")) != known.get("schedule"):
        known.pop("cooldown_steps", None)
    values = as_carried(known, gets_a_schedule=given.get("schedule", "constant") != "constant")
    for name in known.keys() & values.keys() & given.keys():
        if values[name] != given[name]:
            log.warning("%s was carried as %s, and is now %s.", name, values[name], given[name])
    others = {
        n: x for n, x in carried.items() if n not in (*OF_THE_SOURCE_RUN, *names(Recipe), "steps")
    }
    return others | values | total | dict(given)
