"""All that is particular to runs of earlier formats, but for two things that need other code.

Format 1's order of the data is in `_data/batches/shuffle.py`. The sliding window that formats 1 to
3 lost is restored on export, in `bridge/_layouts/hugging_face/migrations.py`.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._io.paths import exists
from minillm_jax._model.config import ModelConfig

KEYS = {1: ("model", "settings", "data"), 2: ("module", "loss_fn", "optimizer", "shuffle")}
"""The keys of `run.json` that each format added, and that a run of it must have."""
MODEL_KEYS = {
    1: (
        *("vocab_size", "context_len", "d_model", "n_layers", "n_heads", "n_kv_heads", "head_dim"),
        *("ffn_dim", "tie_embeddings", "norm_eps", "rope_theta", "rope_scaling", "qkv_bias"),
        *("qk_norm", "dropout"),
    ),
    4: (
        *("windows", "rope_layers", "window_rope_theta", "rope_dim", "qk_norm_across_heads"),
        *("norm_place", "norm_offset", "activation", "attention_scale", "attention_cap"),
        *("embedding_scale", "residual_scale", "logit_divisor", "logit_cap"),
    ),
    6: ("n_experts", "experts_per_token", "norm_topk_prob", "router_aux_loss_coef"),
}
"""Likewise for its `model`."""
SETTINGS: dict[int, dict[str, Any]] = {
    2: {"freeze": []},
    3: {"validation_data": [], "data_weights": [], "columns": [], "shuffle": True},
    4: {"optimizer": "adamw", "cooldown_steps": 0, "scale_schedule": False, "lora_targets": []}
    | dict.fromkeys(("muon_momentum", "muon_lr_scale", "muon_weight_decay", "muon_scaling"))
    | dict.fromkeys(("lora_rank", "lora_alpha", "dpo_beta", "cooldown_from")),
    6: {"warmup_start": 0, "separate_documents": False, "special_tokens": []}
    | dict.fromkeys(("branch_from", "trained_token_ids", "dynamics_sequences")),
}
"""The settings that each format added, with the values that give an earlier run."""


def upgraded(values: dict[str, Any], where: object) -> dict[str, Any]:
    """The contents of `run.json`, with the settings that its format lacks."""
    version = values["format_version"]

    def known_to_it(added: Mapping[int, Sequence[str]]) -> list[str]:
        return [key for since, keys in added.items() if since <= version for key in keys]

    # A default in the place of a lost key would silently give another model, or another run.
    missing = [key for key in known_to_it(KEYS) if key not in values]
    if isinstance(model := values.get("model"), dict):
        missing += [f"model.{key}" for key in known_to_it(MODEL_KEYS) if key not in model]
        unknown = ", ".join(sorted(model.keys() - ModelConfig.__dataclass_fields__.keys()))
        require(
            not unknown,
            f"The model in {where} has {unknown}, which this version does not compute; open it "
            "with the version that wrote it.",
        )
    require(not missing, f"{where} lacks {', '.join(missing)}; repair it.")
    for since, defaults in SETTINGS.items():
        if version < since and isinstance(values["settings"], dict):
            values = values | {"settings": defaults | values["settings"]}
    if version < 6 and isinstance(old := values["settings"], dict) and old.get("learning_dynamics"):
        values["settings"] = old | {"dynamics_sequences": old.get("eval_sequences")}
    return values


def was_left_unmerged(part: epath.Path) -> bool:
    """Under a path with brackets, format 1 left each host's arrays apart.

    One host has them all. Such a run may since have been moved to any path.
    """
    return not exists(part / "manifest.ocdbt") and not exists(part / "ocdbt.process_1")


def has_saved(record: RunRecord, metrics: Sequence[Mapping[str, Any]]) -> bool:
    """Before format 5, only the metrics show whether a run has ever saved."""
    settings = record.settings or {}
    named = [1 if x == "log" else int(x) for x in settings.get("save_at", ())]
    due = min(*named, *(settings.get(name) or 1 for name in ("save_every", "steps")))
    return record.data is None or any(row["step"] >= due or "val_loss" in row for row in metrics)


def as_described_then(now: RunRecord, before: RunRecord) -> RunRecord:
    """Before format 5, a loss went by its name, without the arguments bound to it."""
    if before.format_version >= 5 or now.loss_fn is None:
        return now
    return dataclasses.replace(now, loss_fn=now.loss_fn.partition("(")[0])


def module_changes(before: RunRecord, now: RunRecord) -> list[str]:
    """Format 4 describes a module only in words. Of earlier ones, only the class compares."""
    told = r".*" if before.format_version >= 4 else r"\w*"
    was, is_now = (re.findall(told, x.module or "")[0] for x in (before, now))
    return [] if was == is_now else [f"the module was {before.module}, now {now.module}"]


def predates_corrections(record: RunRecord | None) -> bool:
    """Before format 5, a target of -100 counted, and `mixed` left the user's matmuls alone."""
    return bool(record and record.data and record.format_version < 5)
