"""Runs side by side: the settings in which they differ, what they cost, and how they ended."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from minillm_jax._model.sizes import active_parameters, count_parameters
from minillm_jax._train.logs.history import History
from minillm_jax._train.settings.architecture import as_settings
from minillm_jax._train.settings.config import ON_RESUME, SETTINGS
from minillm_jax._train.settings.declare import OnResume
from minillm_jax._train.settings.parse import in_words

OF_THE_SCORES = ("eval_limit", "eval_fewshot", "eval_chat")
DECIDING = [
    *(name for name, rule in ON_RESUME.items() if rule == OnResume.FIXED),
    *("data", "validation_data", "tokenizer", "chat_template"),
    *OF_THE_SCORES,
]
"""Where and how often a run saves, and on which devices, changes no result."""
LAST_STEPS = 20  # One step's loss says more of its batch than of the model.


def differing_settings(histories: Sequence[History]) -> list[dict[str, str]]:
    """For each run."""
    each = list(map(_settings, histories))
    differing = [name for name in each[0] if any(x[name] != each[0][name] for x in each)]
    return [{name: _short(name, x[name], each) for name in differing} for x in each]


def outcome(history: History) -> dict[str, float]:
    """Of a validation loss or a score, the last one that was logged."""
    record, found = history.record, dict[str, Any]()
    if record and record.model and not record.module:
        found["parameters"] = count_parameters(record.model)
        if record.model.n_experts:
            found["active_parameters"] = active_parameters(record.model)
    for cost, name in (
        ("step", "step"),
        ("tokens", "tokens"),
        ("flops", "flops"),
        ("time", "minutes"),
    ):
        if (spent := history.spent(cost)) is not None:  # type: ignore[arg-type]
            found[name] = int(spent[-1]) if cost in ("step", "tokens") else float(spent[-1])
    # What was logged before a branch is another model's, perhaps on other data.
    since = record.branch.step if record and record.branch else 0
    if own := [row for row in history.rows if row["step"] > since]:
        found["loss"] = float(np.mean(history.values("loss")[-min(len(own), LAST_STEPS) :]))
    for row in own:
        found |= {name: x for name, x in row.items() if name.startswith(("val_", "eval/"))}
    return found


def _settings(history: History) -> dict[str, Any]:
    record, stored = history.record, history.settings
    values = {name: stored.get(name, SETTINGS[name].default) for name in DECIDING}
    if record and record.model:  # An earlier format's settings lack the newer fields.
        values |= {name: x for name, x in as_settings(record.model).items() if name not in stored}
    values = {name: list(x) if isinstance(x, tuple) else x for name, x in values.items()}
    return values | {part: getattr(record, part, None) for part in ("module", "loss_fn")}


def _short(name: str, value: Any, each: Sequence[dict[str, Any]]) -> str:
    """Data goes by the part of its path that is not the same in every run."""
    if name not in ("data", "validation_data"):
        return in_words(value)
    shared = commonprefix([path for x in each for path in x[name]]).rpartition("/")[0]
    return in_words([path.removeprefix(f"{shared}/") if shared else path for path in value])
