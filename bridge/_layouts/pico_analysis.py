"""A run's learning dynamics, where pico-analyze looks for them."""

import re
from pathlib import Path
from typing import Any

from etils import epath

from bridge._files.configs import write_config_file
from bridge._files.pickle_writer import write_pickle
from bridge._layouts.layout import Config
from minillm_jax._base.errors import log
from minillm_jax._checkpoint.dynamics_files import read_dynamics, recorded_steps
from minillm_jax._checkpoint.lazy_array import LazyArray
from minillm_jax._checkpoint.run_folder import RunFolder

CONFIG = "training_config.yaml"
FILES = re.compile(
    rf"{re.escape(CONFIG)}|checkpoints/step_\d+/learning_dynamics/"
    r"(train|val)_(activations|weights|gradients)\.pt"
)
OF_TRANSFORMERS = ("architectures", "auto_map")


def write_for_analysis(folder: Path, run: epath.Path, model: Config) -> None:
    if not (steps := recorded_steps(run)):
        return
    for step in steps:
        inside, files = (
            folder / f"checkpoints/step_{step}/learning_dynamics",
            read_dynamics(run, step),
        )
        inside.mkdir(parents=True)
        weights = files.pop("weights")
        files |= {f"{name.partition('_')[0]}_weights": weights for name in files}
        for name, tensors in files.items():
            write_pickle(inside / f"{name}.pt", {k: LazyArray.of(x) for k, x in tensors.items()})
    write_config_file(folder / CONFIG, _training_config(run, model))
    log.info("The learning dynamics of %d steps go with it, for pico-analyze.", len(steps))


def _training_config(run: epath.Path, model: Config) -> dict[str, Any]:
    settings = RunFolder(run).record().settings or {}
    keys = {"layer_suffixes": "layers", "sequence_idx": "position", "batch_size": "batch_size"}
    return {
        "model": {key: value for key, value in model.items() if key not in OF_TRANSFORMERS},
        "data": {"dataloader": {"batch_size": settings.get("batch_size")}},
        "training": {"max_steps": settings.get("steps")},
        "checkpointing": {
            "run_name": run.name,
            "save_every_n_steps": settings.get("save_every"),
            "learning_dynamics": {key: settings.get(f"dynamics_{x}") for key, x in keys.items()},
        },
    }
