"""Whether a source is tokens already, and of whose making."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from minillm_jax._base.errors import require
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.locations import find
from minillm_jax._data.read.splits import split_in
from minillm_jax._data.report import Report
from minillm_jax._data.store.shards import LIST, open_shards
from minillm_jax._data.store.store import CHECKSUMS, HEADER, TOKENS, Store, open_store
from minillm_jax._data.store.token_files import (
    has_llmc_header,
    is_bare,
    open_nanogpt,
    open_token_files,
)
from minillm_jax._data.store.token_width import UNKNOWN, Width
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES
from minillm_jax._io.hub import DATA_SETS, HubUnreachable
from minillm_jax._io.paths import exists, is_local, kind_of, locate
from minillm_jax._io.transfer import require_complete


def open_prepared(
    source: str, validation_fraction: float = 0.0, width: Width = UNKNOWN
) -> Store | None:
    """None for files that have yet to be tokenised."""
    if source.startswith(DATA_SETS):
        with contextlib.suppress(HubUnreachable):  # A run that holds its tokens may need no files.
            _token_files(source, validation_fraction, width)  # It refuses any.
        return None
    if not is_local(source) and set("*?[") & set(source):
        return _token_files(source, validation_fraction, width)
    path = locate(source)
    require_complete(path)
    if kind_of(path) == "folder":
        if exists(path / LIST):
            return open_shards(path)
        if exists(path / HEADER) and _is_meant_as_a_store(path):
            return open_store(path)
        if not exists(path / "train.bin"):
            return _token_files(source, validation_fraction, width)
        train, validation = (
            path / "train.bin",
            path / "val.bin" if exists(path / "val.bin") else None,
        )
    else:
        # Megatron's own flag takes the name without its ending.
        is_prefix = not exists(path) and exists(f"{path}.idx")
        train = epath.Path(f"{path}.bin") if is_prefix else path
        train, validation = train.with_suffix(".bin") if train.suffix == ".idx" else train, None
        if train.suffix != ".bin" or not exists(train):
            return _token_files(source, validation_fraction, width)
    bare = functools.partial(open_nanogpt, train, validation, width)
    if is_bare(train):
        return bare()
    store = open_token_files(
        [train], [validation] if validation else [], validation_fraction, width
    )
    return dataclasses.replace(store, as_opened_earlier=bare)


def all_prepared(
    sources: Sequence[str], validation_fraction: float = 0.0, width: Width = UNKNOWN
) -> list[Store]:
    """Every source, or none if they are raw files."""
    stores = [open_prepared(source, validation_fraction, width) for source in sources]
    named = [source for source, store in zip(sources, stores, strict=True) if store]
    require(
        len(named) in (0, len(sources)),
        f"{''.join(named[:1])} holds prepared tokens, so it cannot be given with raw files here.",
    )
    return [store for store in stores if store]


def _is_meant_as_a_store(folder: epath.Path) -> bool:
    """A data set may have a store.json of its own."""
    return any(exists(folder / name) for name in (TOKENS, CHECKSUMS)) or (
        b"format_version" in (folder / HEADER).read_bytes()
    )


def _token_files(source: str, validation_fraction: float, width: Width) -> Store | None:
    found = find(source)
    names = set(map(str, found.files))

    def is_tokens(name: str, address: str) -> bool:
        if name.endswith(".ds"):
            return (
                found.is_one_file
                or found.is_pattern
                or bool({f"{name}.index", f"{name}.metadata"} & names)
            )
        if not name.endswith(".bin") or Path(name).name == TOKENS:
            return False
        is_named = found.is_one_file or found.is_pattern or f"{name[:-4]}.idx" in names
        return is_named or (not address.startswith(DATA_SETS) and has_llmc_header(locate(address)))

    tokens = {path: x for path, x in found.files.items() if is_tokens(str(path), x.name)}
    # Beside the files that they were made from, they are left for those.
    if not tokens or any(map(_is_raw_data, found.files.values())):
        return None
    require(
        not source.startswith(DATA_SETS),
        f"{source} holds token files, which are read in place; download them with `hf download`, "
        "and give their folder.",
    )
    by_split: dict[str, list[epath.Path]] = {"train": [], "validation": []}
    splits, report = {path: split_in(str(path).replace("/", ".")) for path in tokens}, Report()
    for path, file in tokens.items():
        split = "train" if len(set(splits.values())) == 1 else splits[path] or "train"
        if split == "test":
            report.skip(file.name, "the test split")
        else:
            by_split[split].append(locate(file.name))
    report.announce()
    require(by_split["train"], f"{source} has only held-out files; name those to train on.")
    return open_token_files(by_split["train"], by_split["validation"], validation_fraction, width)


def _is_raw_data(file: DataFile) -> bool:
    """A small JSON file or a list of merges is more likely a log, or part of the tokenizer."""
    name = Path(file.name).name
    is_beside = name in SIDECAR_NAMES or (name.endswith(".json") and file.size < 2**16)
    return file.stated_form not in (None, "binary") and not is_beside
