"""A run's learning dynamics on the disk: `learning_dynamics/step_N/NAME.safetensors`."""

import re
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from etils import epath

from minillm_jax._base.errors import InputError, require, writing
from minillm_jax._io.documents import read_versioned
from minillm_jax._io.paths import children, exists, make_folder, read_bytes, to_json, write_whole

FORMAT_VERSION = 1
FOLDER, MANIFEST = "learning_dynamics", "dynamics.json"
NAME = re.compile("weights|(train|val)_(activations|gradients)")

Tensors = dict[str, np.ndarray]


def recorded_steps(run: epath.Path) -> list[int]:
    found = (re.fullmatch("step_([0-9]+)", name) for name in children(run / FOLDER))
    return sorted(int(x[1]) for x in found if x and is_recorded(run, int(x[1])))


def is_recorded(run: epath.Path, step: int) -> bool:
    return exists(_folder(run, step) / MANIFEST)


def write_dynamics(run: epath.Path, step: int, files: Mapping[str, Tensors]) -> None:
    folder = _folder(run, step)
    with writing(folder):
        make_folder(folder)
        for name, tensors in files.items():
            packed = {key: np.ascontiguousarray(x) for key, x in tensors.items()}
            write_whole(folder / f"{name}.safetensors", safetensors.numpy.save(packed))
        listing = {"format_version": FORMAT_VERSION, "step": step, "files": list(files)}
        write_whole(folder / MANIFEST, to_json(listing))


def read_dynamics(run: epath.Path, step: int) -> dict[str, Tensors]:
    folder = _folder(run, step)
    names = read_versioned(folder / MANIFEST, FORMAT_VERSION).get("files")
    require(  # An export names its files after these.
        isinstance(names, list)
        and "weights" in names
        and all(map(NAME.fullmatch, map(str, names))),
        f"{folder / MANIFEST} lists other files than a run records; restore it, or move it away.",
    )
    try:
        return {x: safetensors.numpy.load(read_bytes(folder / f"{x}.safetensors")) for x in names}  # type: ignore[union-attr]
    except (safetensors.SafetensorError, FileNotFoundError, TypeError) as error:
        raise InputError(f"{folder} is damaged ({error}); restore it, or move it away.") from None


def _folder(run: epath.Path, step: int) -> epath.Path:
    return run / FOLDER / f"step_{step}"
