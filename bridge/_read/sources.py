"""Finds the tensors, config, tokenizer and optimizer of a PyTorch checkpoint, wherever they lie."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge._files.configs import read_config_file
from bridge._files.distributed import METADATA, read_distributed
from bridge._files.parallel import PART, joined, parts_with
from bridge._files.pickles import is_tensor, lazy_tensor, read_pickle
from bridge._files.safetensors import read_safetensors
from bridge._files.training import (
    BESIDE_WEIGHTS,
    Training,
    first_of,
    refuse_deepspeed,
    training_reader,
)
from bridge._layouts.layout import Layout
from bridge._layouts.registry import LAYOUTS, refuse_early
from minillm_jax._base.errors import InputError, log, require
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._data.text.tokenizer import HUB_PATTERNS, SIDECAR_NAMES, Sidecars, read_sidecars
from minillm_jax._io.documents import read_json
from minillm_jax._io.hub import fetch
from minillm_jax._io.paths import LFS_POINTER, read_range, refuse_lfs_pointer
from minillm_jax._io.staging import folder_of_files_beside

STATE_KEYS = ("model", "state_dict", "model_state_dict", "_model", "model_state")
# nanoGPT's `config` is that of the training, so it comes last.
CONFIG_KEYS = ("model_args", "model_config", "cfg", "config", "hyper_parameters")
STEP_KEYS = ("step", "step_count", "iter_num", "_checkpoint_step", "global_step")
FABRICS = "fabric_state/checkpoint.pt"
INNER_FOLDERS = ("fabric_state", "pytorch_model_fsdp_0")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model_fsdp.bin",
    f"pytorch_model_fsdp_0/{METADATA}",
    METADATA,
    FABRICS,
)
USUAL_NAMES = (*WEIGHT_FILES, *(one.files[0] for one in LAYOUTS.values() if one.files))
LIKE_WEIGHTS = re.compile(r"(model|consolidated|checkpoint|ckpt)(\.[a-z]\w*)?\.(safetensors|pth?)")
ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ENDINGS = (".safetensors", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True)
class Source:
    where: object
    tensors: Lazy
    configs: list[Mapping[str, Any]]
    """Whatever might be the model's config, the likeliest first."""
    sidecars: Sidecars = field(default_factory=dict)
    step: int | None = None
    read_training: Callable[[], Training] | None = None
    files: Sequence[Path] = ()
    """The files that it is read from."""
    marks: Collection[str] = ()
    """The names of its config files, and of the entries in its pickle."""


def download(hub_id: str, revision: str | None, layout: Layout | None) -> Path:
    own = layout.files if layout and layout.files else ()
    folder = fetch(hub_id, revision, ["config.json", ADAPTER, *HUB_PATTERNS])
    if (folder / "config.json").exists() and not layout:
        refuse_early(read_json(folder / "config.json"), hub_id)  # Before the large files.
    for name in ADAPTER_WEIGHTS if (folder / ADAPTER).exists() else ():
        if (fetch(hub_id, revision, [name]) / name).exists():
            break
    for patterns in (
        *([[re.sub(r"\.00\.", ".*.", name) for name in own]] if own else []),
        ["model*.safetensors", "model.safetensors.index.json"],
        ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
        ["consolidated.*.pth", "params.json"],
    ):
        folder = fetch(hub_id, revision, patterns)
        if any(folder.glob(patterns[0])):
            break
    return folder


def open_source(path: Path, layout: Layout | None = None) -> Source:
    """`layout` is the one that the caller has named."""
    pairs = [one.files for one in (layout, *LAYOUTS.values()) if one and one.files]
    file = _weight_file(step_in(path), layout) if path.is_dir() else path
    if file.name in dict(pairs).values():
        file = _weight_file(file.parent, layout)
    folder = file.parent.parent if file.parent.name in INNER_FOLDERS else file.parent
    names = dict.fromkeys(config for _, config in sorted(pairs, key=lambda x: x[0] != file.name))
    beside = {name: read_config_file(folder / name) for name in names if (folder / name).exists()}
    if "config.json" in beside and file.name in WEIGHT_FILES and not layout:
        refuse_early(beside["config.json"], folder)
    if file == path:
        _tell_of_an_adapter(file)
    tensors, extras = _read_weights(file)
    inside = [extras[key] for key in CONFIG_KEYS if isinstance(extras.get(key), dict)]
    nested = [value for config in inside for value in config.values() if isinstance(value, dict)]
    beside_it = folder_of_files_beside(file) if folder == file.parent else folder
    shards = read_json(file)["weight_map"].values() if file.suffix == ".json" else ()
    own = [folder / name for name in (*beside, *BESIDE_WEIGHTS) if beside]
    own += [folder / f"{file.stem}.{name}" for name in SIDECAR_NAMES]
    return Source(
        file,
        tensors,
        [*inside, *nested, *beside.values()],
        read_sidecars(beside_it, f"{file.stem}.") or read_sidecars(folder),
        _step(extras, folder),
        training_reader(extras, folder, standard=file.name in WEIGHT_FILES),
        [
            *parts_with(file),
            *(file.parent.glob("*.distcp") if file.name == METADATA else ()),
            *filter(Path.exists, own),
            *(file.parent / shard for shard in set(map(str, shards))),
        ],
        [*beside, *extras],
    )


def other_weights(folder: Path, file: Path, any_layout: bool) -> list[Path]:
    """The other whole sets of weights in the folder that `file` was chosen from."""
    names = [x for x in (USUAL_NAMES if any_layout else WEIGHT_FILES) if x != FABRICS]
    if file not in [folder / name for name in names]:
        return []
    if any_layout:
        names += sorted(x.name for x in folder.iterdir() if LIKE_WEIGHTS.fullmatch(x.name))
    return [x for name in dict.fromkeys(names) if (x := folder / name) != file and _is_there(x)]


def _is_there(file: Path) -> bool:
    """Not if it is an index whose shards were deleted, or if Git LFS has not fetched it."""
    if file.is_file() and file.suffix == ".json":
        shards = set(map(str, dict(read_json(file).get("weight_map") or {}).values()))
        return all(not x.endswith(".json") and _is_there(file.parent / x) for x in shards)
    return file.is_file() and not read_range(file, 0, 64).startswith(LFS_POINTER)


def _tell_of_an_adapter(file: Path) -> None:
    if (file.parent / ADAPTER).exists():
        log.warning("%s is read without the adapter beside it; name the folder to have both.", file)


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in WEIGHT_FILES)


def step_in(folder: Path, step: int | None = None) -> Path:
    """In a pico-train or Trainer run, that checkpoint or the newest. Else the folder itself."""
    if step is None and (has_weights(folder) or (folder / ADAPTER).exists()):
        return folder
    parent = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    if step is None and (parent / "latest").is_dir():
        return parent / "latest"
    inside = [path for path in parent.iterdir() if path.is_dir()] if parent.is_dir() else []
    steps = {number: path for path in inside if (number := _numbered(path)) is not None}
    if step is None:
        return steps[max(steps)] if steps else folder
    require(step in steps, f"{folder} has no checkpoint {step}; it has {sorted(steps) or 'none'}.")
    return steps[step]


def _numbered(folder: Path) -> int | None:
    match = re.fullmatch(r"(?:step[_-]|checkpoint-)([0-9]+)", folder.resolve().name)
    return int(match[1]) if match else None


def _weight_file(folder: Path, layout: Layout | None) -> Path:
    for name in (*(layout.files[:1] if layout and layout.files else ()), *USUAL_NAMES):
        if (folder / name).is_file():
            return folder / name
    refuse_deepspeed(folder)
    require(
        not any(folder.glob("*.distcp")) and not any(folder.glob("pytorch_model_fsdp*")),
        f"{folder} has FSDP's shards, but not the hidden {METADATA} file that lists them. Copy "
        "that too, or save with the FULL_STATE_DICT or SHARDED_STATE_DICT type.",
    )
    found = sorted(path.name for path in folder.iterdir() if path.suffix in ENDINGS)
    require(found, f"{folder} holds no weights; name a checkpoint file, its folder or a run.")
    require(
        not re.search(r"-\d+-of-\d+\.", found[0]),
        f"{folder} has shards, but no model.safetensors.index.json to list them; copy that too.",
    )
    require(
        not found[1:] or all(map(PART.fullmatch, found)),
        f"{folder} holds {', '.join(found[:5])}; name the file that you mean.",
    )
    return folder / found[0]


def read_tensors(file: Path) -> Lazy:
    return _read_file(file)[0]


def _read_weights(file: Path) -> tuple[Lazy, dict[str, Any]]:
    if file.name == METADATA:
        return read_distributed(file, STATE_KEYS), {}
    if PART.fullmatch(file.name):
        return joined([_read_file(part)[0] for part in parts_with(file)], file.parent), {}
    return (read_shards(file, read_tensors), {}) if file.suffix == ".json" else _read_file(file)


def _read_file(path: Path) -> tuple[Lazy, dict[str, Any]]:
    """The tensors, and whatever else was saved with them."""
    refuse_deepspeed(path)
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(64), path)
    if path.suffix == ".safetensors":
        return read_safetensors(path), {}
    content = read_pickle(path)
    extras = content if isinstance(content, dict) else {}
    owners = [extras, *(x for x in [extras.get("app")] if isinstance(x, dict))]  # As FSDP's guide.
    for state in [*(owner.get(key) for owner in owners for key in STATE_KEYS), extras]:
        if isinstance(state, dict) and state and all(map(is_tensor, state.values())):
            tensors = {str(name): lazy_tensor(tensor, name, path) for name, tensor in state.items()}
            return tensors, extras
    raise InputError(
        f"{path} has no state dict, bare or under {', '.join(STATE_KEYS[:3])}; "
        "save model.state_dict(), not the module itself."
    )


def read_shards(index: Path, read: Callable[[Path], Lazy]) -> Lazy:
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict):
        raise InputError(f"{index} has no weight_map; name a checkpoint file or its folder.")
    tensors: Lazy = {}
    for shard in sorted(set(map(str, shard_of.values()))):
        # Judged by its spelling, since the Hub's cache links every file to a folder outside.
        inside = not Path(shard).is_absolute() and ".." not in Path(shard).parts
        require(inside, f"{index} names the shard {shard}, which is outside its folder.")
        require(
            (index.parent / shard).is_file(),
            f"The shard {index.parent / shard} is missing; copy it too.",
        )
        found = read(index.parent / shard)
        twice = sorted(found.keys() & tensors.keys())
        require(not twice, f"{twice[:1]} is in two shards of {index.parent}; save the model again.")
        tensors |= found
    return tensors


def _step(extras: Mapping[str, Any], folder: Path) -> int | None:
    step = first_of(extras, STEP_KEYS)
    if isinstance(step, int | float) or (step is not None and is_tensor(step)):
        return max(int(step), 0)
    return _numbered(folder)
