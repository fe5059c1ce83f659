"""A fitted snapshot as a layout's file or folder."""

from pathlib import Path

from bridge._files.configs import write_config_file
from bridge._files.pickle_writer import write_pickle
from bridge._files.safetensors import write_safetensors, write_shards
from bridge._files.training import OPTIMIZER
from bridge._layouts.fitting import unsaid_by
from bridge._layouts.layout import Layout
from bridge._layouts.plain_tokenizer import with_whole_tokenizer
from bridge._layouts.table import Table
from bridge._optimizer.adamw import export_optimizer, recipe_of
from bridge._optimizer.trainer import write_trainer_files
from minillm_jax._base.errors import log
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import SOURCE_TRAINER, write_sidecars

SHARD_BYTES = 640 * 2**20


def write_file(layout: Layout, snapshot: Snapshot, file: Path) -> None:
    tensors = _with_its_head(layout, Table(layout, snapshot.config).to_theirs(snapshot.weights))
    content = layout._file_content(snapshot, tensors)
    if snapshot.optimizer:
        content["optimizer"] = export_optimizer(snapshot, layout)
    write_pickle(file, content)
    write_sidecars(file.parent, with_whole_tokenizer(snapshot.sidecars), f"{file.stem}.")
    _tell_what_is_lost(layout, snapshot)


def write_folder(layout: Layout, snapshot: Snapshot, folder: Path) -> None:
    assert layout.files is not None
    folder.mkdir()
    weights_file, config_file = (folder / name for name in layout.files)
    # transformers' Trainer loads the names as they are, and passes over those that it lacks.
    stored = layout if snapshot.optimizer else layout._in_a_folder()
    tensors = Table(stored, snapshot.config).to_theirs(snapshot.weights)
    tensors, config, others = layout._folder_content(snapshot, tensors)
    write_config_file(config_file, config)
    if layout._is_sharded:
        write_shards(folder, tensors, SHARD_BYTES)
    elif weights_file.suffix == ".safetensors":
        write_safetensors(weights_file, tensors)
    else:
        write_pickle(weights_file, _with_its_head(layout, tensors))
    write_sidecars(folder, {name: x for name, x in others.items() if name != SOURCE_TRAINER})
    layout._add_records(folder, snapshot)
    if snapshot.optimizer:
        write_pickle(folder / OPTIMIZER, export_optimizer(snapshot, layout))
        if layout._is_for_trainer and not snapshot.optimizer.momentum:  # It has no Muon.
            write_trainer_files(folder, snapshot, recipe_of(snapshot.optimizer))
    _tell_what_is_lost(layout, snapshot)


def _with_its_head(layout: Layout, tensors: Lazy) -> Lazy:
    """A state dict has a tied matrix under both its names."""
    return tensors | {layout.head: tensors.get(layout.head, tensors[layout.embed])}


def _tell_what_is_lost(layout: Layout, snapshot: Snapshot) -> None:
    lost = unsaid_by(layout, snapshot.config)
    if "context_len" not in layout.keys:
        lost["context_len"] = snapshot.config.context_len
    if lost:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in lost.items())
        log.warning(
            "The %s layout has no key for it, so read this model with %s.", layout.name, flags
        )
