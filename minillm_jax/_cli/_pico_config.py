"""A pico-train YAML file as our settings. What it leaves out has pico-train's default."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from bridge._files.configs import read_config_file
from minillm_jax._base.errors import InputError, log, require
from minillm_jax._io.hub import DATA_SETS, is_hub_id
from minillm_jax._io.paths import locate
from minillm_jax._train.settings.parse import checked
from minillm_jax._train.settings.recipe import ADAMW, PICO_RECIPE

SECTIONS = ("model", "data", "training", "checkpointing", "evaluation", "monitoring")
DYNAMICS, OPTIMIZATION = "checkpointing.learning_dynamics", "training.optimization"
RENAMED = {
    **{f"model.{name}": name for name in ("d_model", "n_layers", "vocab_size", "norm_eps")},
    "model.max_seq_len": "context_len",
    "model.attention_n_heads": "n_heads",
    "model.attention_n_kv_heads": "n_kv_heads",
    "model.activation_hidden_dim": "ffn_dim",
    "model.position_emb_theta": "rope_theta",
    "data.dataloader.batch_size": "batch_size",
    "data.tokenizer.name": "tokenizer",
    "training.max_steps": "steps",
    f"{OPTIMIZATION}.lr": "lr",
    f"{OPTIMIZATION}.lr_warmup_steps": "warmup_steps",
    "checkpointing.save_every_n_steps": "save_every",
    f"{DYNAMICS}.layer_suffixes": "dynamics_layers",
    f"{DYNAMICS}.sequence_idx": "dynamics_position",
    f"{DYNAMICS}.batch_size": "dynamics_batch_size",
}
EVERY = 10**9
USUAL = {
    # The recipe is spelt out, since --init takes the preset's place.
    **{name: getattr(PICO_RECIPE, name) for name in ("lr", *ADAMW, "clip_norm", "schedule")},
    **{"final_lr_fraction": 0.0, "preset": "pico-medium", "batch_size": 1024},
    **{"seed": 42, "shuffle": False, "save_every": 1000, "keep": EVERY, "learning_dynamics": True},
}
PRECISIONS = {"bf16-mixed": "mixed", "32": "float32", "32-true": "float32"}
THE_ONLY = {
    "model.model_type": "pico_decoder",
    f"{OPTIMIZATION}.optimizer": "adamw",
    f"{OPTIMIZATION}.lr_scheduler": "linear_with_warmup",
}
AS_WE_DO = {"checkpointing.training.auto_resume": True, "checkpointing.save_to_hf": False}
DECIDING, LAID_OUT = (
    ("model.", f"{OPTIMIZATION}."),
    (f"{OPTIMIZATION}.gradient_accumulation_steps",),
)
REASONS = {
    ("training.fabric.", *LAID_OUT): "the batch is laid out on "
    "the devices at hand, which changes no result",
    ("evaluation.",): "Paloma is not run; see --eval-tasks",
    ("monitoring.logging.",): "every step is logged",
    ("",): "there is no such setting here",
}


def read_pico_config(path: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` are the settings that the command line gives."""
    whole = read_config_file(Path(locate(path)))
    require(
        whole.keys() & SECTIONS,
        f"{path} has none of pico-train's sections ({', '.join(SECTIONS)}). A file of our own "
        "settings is TOML.",
    )
    keys = dict(_flattened(whole, ""))
    for section in SECTIONS:
        require(keys.get(section) is None, f"{path}: {section} must hold indented keys.")
    for key, value in THE_ONLY.items():
        found = keys.pop(key, value)
        require(found == value, f"{path} has {key} {found!r:.60}, and only {value} is computed.")
    settings = dict(USUAL)
    if keys.get("model.attention_n_kv_heads", 0) is None:
        keys["model.attention_n_kv_heads"] = 0  # As many as there are heads.
    for key in RENAMED.keys() & keys.keys():
        value = keys.pop(key)
        require(value is not None, f"{path} gives {key} no value; give one, or remove the line.")
        settings |= checked({RENAMED[key]: value}, f"{path}, {key}")
    settings |= _lengths(settings, flags) | {"eval_every": settings["save_every"]}
    settings["learning_dynamics"] = settings.get("dynamics_layers") != ()
    precision = str(keys.pop("training.fabric.precision", "bf16-mixed"))
    if precision not in PRECISIONS and "precision" not in flags:
        raise InputError(f"{path} has the precision {precision}, which we lack; give --precision.")
    settings["precision"] = PRECISIONS.get(precision)
    settings = _data(keys, flags, path) | settings | _places(keys)
    if keys.get("data.tokenizer.vocab_size") == settings.get("vocab_size", 50304):
        del keys["data.tokenizer.vocab_size"]
    _name_the_rest(keys, path)
    return checked(settings, path)


def _lengths(stated: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A schedule that the file does not end spans the run."""
    if (
        "steps" not in stated
        and flags.keys() & {"steps", "epochs"}
        and "scale_schedule" not in flags
    ):
        return {}
    steps = stated.get("steps", PICO_RECIPE.schedule_steps)
    warmup = stated.get("warmup_steps", PICO_RECIPE.warmup_steps)
    return {"steps": steps, "schedule_steps": steps, "warmup_steps": warmup}


def _flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        is_section = isinstance(value, dict)
        yield from (
            _flattened(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]
        )


def _data(keys: dict[str, Any], flags: Collection[str], path: str) -> dict[str, Any]:
    """With --data, Pico's default tokenizer and validation set would be strangers to it."""
    is_picos = "data" not in flags

    def located(name: object) -> str:
        return DATA_SETS * is_hub_id(str(name)) + str(name)

    data = located(keys.pop("data.dataset.name", "pico-lm/pretokenized-dolma"))
    fixed = keys.pop(f"{DYNAMICS}.eval_data", is_picos and "pico-lm/pretokenized-paloma-tinsy")
    settings: dict[str, Any] = {"data": data}
    if is_picos:
        settings["tokenizer"] = "allenai/OLMo-7B-0724-hf"
    if is_picos and data.startswith(DATA_SETS):
        log.warning("%s trains on %s, all of which is downloaded first; see --data.", path, data)
    if fixed and "validation_fraction" not in flags:
        settings |= {"validation_data": located(fixed), "eval_sequences": EVERY}
    return settings


def _places(keys: dict[str, Any]) -> dict[str, Any]:
    folder, name = (keys.pop(f"checkpointing.{key}", None) for key in ("runs_dir", "run_name"))
    entity, project = (keys.pop(f"monitoring.wandb.{key}", None) for key in ("entity", "project"))
    settings = {"out": name and f"{folder or 'runs'}/{name}"}
    if keys.pop("monitoring.save_to_wandb", False):
        require(project, "save_to_wandb needs monitoring.wandb.project.")
        settings["wandb"] = f"{entity}/{project}" if entity else str(project)
    return settings


def _name_the_rest(keys: Mapping[str, Any], path: str) -> None:
    left = [key for key, x in keys.items() if x is not None and AS_WE_DO.get(key, ...) != x]
    for key in left:
        require(
            not key.startswith(DECIDING) or key in LAID_OUT or not keys[key],
            f"{path} has {key}, which is no setting here and may change the result; remove it.",
        )
    for starts, reason in REASONS.items():
        if named := [key for key in left if key.startswith(starts)]:
            log.warning("Not used from %s, as %s: %s.", path, reason, ", ".join(named))
        left = [key for key in left if key not in named]
