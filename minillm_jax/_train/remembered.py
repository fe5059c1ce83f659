"""What a run that is under way remembers, and what may not change when it resumes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from flax import nnx

from minillm_jax._data.prepare import USUAL_FRACTION
from minillm_jax._errors import log, require, require_known, some_of
from minillm_jax._model.config import DERIVED, ModelConfig
from minillm_jax._model.structure import changes_since
from minillm_jax._sharding import MeshShape
from minillm_jax._storage.run_folder import RunRecord
from minillm_jax._train import flags
from minillm_jax._train.choose_recipe import scaled
from minillm_jax._train.optimizers import UNUSED_SETTINGS
from minillm_jax._train.recipe import Recipe, as_carried
from minillm_jax._train.settings import TrainSettings, checked, names

MODEL = [name for name in names(ModelConfig) if name in names(TrainSettings) and name != "init"]
RECIPE = names(Recipe)
DECIDE_THE_RESULT = [
    *("preset", "init", *MODEL, *RECIPE, "freeze"),
    *("batch_size", "seq_len", "seed", "precision", "text_column", "validation_fraction"),
    *("columns", "data_weights", "shuffle"),
    *("lora_rank", "lora_alpha", "lora_targets", "dpo_beta", "scale_schedule", "cooldown_from"),
    "eval_sequences",  # Losses on other sequences could not tell which checkpoint is best.
]
PLACEMENT = ["mesh", "microbatch_size", "remat", "scan_layers"]
MAY_HOLD = {
    *DECIDE_THE_RESULT,
    *PLACEMENT,
    *("steps", "data", "validation_data", "tokenizer", "chat_template", "token_dtype"),
    *("save_every", "save_at", "keep", "eval_every", "wandb"),
    *("sample_prompts", "sample_tokens", "sample_chat", "learning_dynamics"),
    *("dynamics_layers", "dynamics_position", "dynamics_batch_size"),
    *("attention", "attention_block", "fused_backward", "compiler_options", "deterministic"),
}
"""What a run stores, and all that is read from one. Someone else's must not name code to run."""
OF_THE_SOURCE_RUN = {*names(flags.DataFlags), *names(flags.ModelFlags), *names(flags.MethodFlags)}
OF_THE_SOURCE_RUN |= {"scale_schedule", "cooldown_from"}
OF_THE_SOURCE_RUN -= {"shuffle", "validation_fraction", "optimizer"}
"""What a run that was converted with its optimizer leaves behind."""
NEVER_NULL = [*PLACEMENT, "precision", "batch_size", "seq_len", "steps", "seed", "clip_norm"]
NEVER_NULL += ["validation_data", "data_weights", "columns", "shuffle"]
NEEDS_A_NEW_RUN = "LoRA, DPO and a branch need a new --out. For the first two, give this as --init."


def with_remembered(
    given: Mapping[str, Any], record: RunRecord, devices: int, where: object
) -> dict[str, Any]:
    """Settings that are not given again stay as the run stored them."""
    held = record.settings or {}
    require_known(held, names(TrainSettings), where)
    stored = checked({name: x for name, x in held.items() if name in MAY_HOLD}, where)
    if record.data is None:
        is_laid_out_alike = not given.keys() & {"batch_size", "seq_len"}
        return _adopted(given, _placed(stored, given, devices * is_laid_out_alike))
    _require_whole(record, where)
    if given.get("validation_fraction") == USUAL_FRACTION and "validation_fraction" not in stored:
        given = {name: value for name, value in given.items() if name != "validation_fraction"}
    if stored.get("scale_schedule"):  # That has been done, and stays as it is.
        given = scaled(given, stored["schedule_steps"])
    now, before = (
        {**values, **{name: sorted(values.get(name, ())) for name in ("freeze", "lora_targets")}}
        for values in (given, stored)
    )
    differing = [
        f"{name} was {before.get(name)}, now {now[name]}"
        for name in DECIDE_THE_RESULT
        if name in given and now[name] != before.get(name) and not _follows(name, now[name])
    ]
    require(
        not differing,
        f"These settings differ from the run's and would change its result: "
        f"{'; '.join(differing)}. Leave them out to resume, or choose another --out.",
    )
    changes = {name: value for name, value in given.items() if not _follows(name, value)}
    return _placed(stored, given, devices) | changes


def _placed(stored: dict[str, Any], given: Mapping[str, Any], devices: int) -> dict[str, Any]:
    """Without the placement, if that was for other devices."""
    mesh = stored.get("mesh")
    is_alike = mesh and "mesh" not in given and math.prod(MeshShape.parse(mesh)) == devices
    return {name: value for name, value in stored.items() if is_alike or name not in PLACEMENT}


def _follows(name: str, value: object) -> bool:
    """A size of 0 follows the others, and the run has stored what it came to."""
    return name in DERIVED and value == 0


def _require_whole(record: RunRecord, where: object) -> None:
    """A default in the place of a lost setting would silently give another run."""
    stored = record.settings or {}
    unused = UNUSED_SETTINGS.get(record.optimizer or stored.get("optimizer", ""), ())
    needed = [*NEVER_NULL, *(name for name in RECIPE if name not in unused)]
    missing = [name for name in dict.fromkeys(needed) if stored.get(name) is None]
    missing += [name for name in DECIDE_THE_RESULT if name not in (*stored, *missing, "freeze")]
    require(not missing, f"{where} lacks the settings {', '.join(missing)}; repair it.")


def require_same_parts(
    before: RunRecord, now: RunRecord, module: nnx.Module, allows_changes: bool
) -> None:
    """Only whether the loss and the optimizer are the caller's can be told, not what they do."""
    if before.data is None:  # A converted run has not trained here yet.
        require(not (now.settings or {}).get("dpo_beta"), NEEDS_A_NEW_RUN)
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
    if before.structure is not None:
        changes = changes_since(before.structure, module)
    else:  # Format 4 has only the words, and earlier ones put all but the class otherwise.
        told = r".*" if before.format_version >= 4 else r"\w*"
        was, is_now = (re.findall(told, x.module or "")[0] for x in (before, now))
        changes = [f"the module was {before.module}, now {now.module}"] * (was != is_now)
    only_the_name = now.loss_fn and now.loss_fn.partition("(")[0]
    if before.loss_fn != (now.loss_fn if before.format_version >= 5 else only_the_name):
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
    require(not given.keys() & {"lora_rank", "dpo_beta", "cooldown_from"}, NEEDS_A_NEW_RUN)
    total = {} if "epochs" in given or "steps" not in carried else {"steps": carried["steps"]}
    require(
        total or {"steps", "epochs"} & given.keys(),
        "Give --steps, the total to continue this run to.",
    )
    if "schedule" not in carried and "schedule" not in given:
        log.warning("The optimizer came without a schedule, so the learning rate is held.")
    if "clip_norm" not in carried and "clip_norm" not in given:
        log.warning("The optimizer came without clipping, so there is none; see --clip-norm.")
    known = {name: carried[name] for name in RECIPE if name in carried}
    if given.get("schedule", known.get("schedule")) != known.get("schedule"):
        known.pop("cooldown_steps", None)
    values = as_carried(known, gets_a_schedule=given.get("schedule", "constant") != "constant")
    for name in known.keys() & values.keys() & given.keys():
        if values[name] != given[name]:
            log.warning("%s was carried as %s, and is now %s.", name, values[name], given[name])
    others = {n: x for n, x in carried.items() if n not in (*OF_THE_SOURCE_RUN, *RECIPE, "steps")}
    return others | values | total | dict(given)
