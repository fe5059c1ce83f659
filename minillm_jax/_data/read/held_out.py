"""Keeps held-out files out of the training data, however they were named.

`listing.py` sees one source at a time. This sees them together, as a shell's pattern gives them.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._data.read.files import FORMS, DataFile
from minillm_jax._data.read.listing import ABOUT_THE_DATA, METADATA_NAMES, Source
from minillm_jax._data.read.locations import find
from minillm_jax._data.read.splits import PLAIN, Card, split_in, splits_by_name
from minillm_jax._io.hub import DATA_SETS
from minillm_jax._io.paths import is_local, locate

CARD_LEVELS = 3
"""How many folders above a file its data set's card may be."""
NO_TEXTS = {*FORMS, ".bin", ".ds"} - {".txt"}
"""The endings of files whose names are no titles, so that a split's word in one counts."""
ALSO_HELD_OUT = re.compile(r"(dev|eval|holdout|heldout|test)[sA-Z]?\.(txt|jsonl?|[ct]sv|parquet).*")
"""Whole names that count even among texts."""
TO_TRAIN_ON_IT = "To train on it anyway, give --allow held-out."


def held_out_among(names: Sequence[str]) -> list[str | None]:
    """The split of each source, by a card or by its name. None for one to train on."""
    read_card = functools.cache(_card_in)
    named = zip(names, _by_name(names), strict=True)
    splits = [_by_card(str(locate(name)), read_card) or split for name, split in named]
    is_choice = len(set(splits)) == 1
    return [None if is_choice or split == "train" else split for split in splits]


def _by_name(names: Sequence[str]) -> list[str | None]:
    """A folder that they do not all share tells a split if one to train on lies beside it."""
    paths = [PurePosixPath(str(locate(name))) for name in names]
    shared = set.intersection(*({*path.parents} for path in paths)) if paths else set()
    steps = (x for path in paths for x in (path, *path.parents))
    with_train = {x.parent for x in steps if split_in(x.name) == "train"}

    def is_telling(folder: PurePosixPath) -> bool:
        is_beside = split_in(folder.name) and folder.parent in with_train
        return folder not in shared and bool(is_beside or folder.name.lower() in PLAIN)

    ends = [x.relative_to(next(filter(is_telling, x.parents), x).parent) for x in paths]
    splits = splits_by_name({end: bool({*end.suffixes} & NO_TEXTS) for end in ends})
    return [splits[end] for end in ends] if len(set(splits.values())) > 1 else [None] * len(ends)


def _by_card(name: str, read_card: Callable[[str], Card | None]) -> str | None:
    cards = ((folder, read_card(folder)) for folder in _folders_above(name))
    return next((x.split_of(name.removeprefix(f"{at}/")) for at, x in cards if x), None)


def _by_whole_name(name: str) -> str | None:
    found = ALSO_HELD_OUT.fullmatch(name.rpartition("/")[2])
    return found and split_in(found[1])


def with_splits_apart(sources: Sequence[Source], validates: bool) -> list[Source]:
    """If it `validates`, a validation split does so. Otherwise it is left out, like the others."""
    sources = _without_descriptions(sources)
    by_name = _by_name([source.name for source in sources])
    read_card = functools.cache(_card_in)
    splits: dict[DataFile, str | None] = {}
    for source, named in zip(sources, by_name, strict=True):
        for file in source.files:
            split = _by_card(file.name, read_card) or named or _by_whole_name(file.name)
            splits[file] = None if split == "train" else split
        root = str(locate(source.name))
        if any(file.name.startswith(f"{root}/") for file in source.files):
            _require_one_config(source, read_card(root))
    if len(set(splits.values())) < 2:  # One split alone was chosen.
        return list(sources)
    require(
        None in splits.values(),
        f"{some_of([x.name for x in sources])} has only held-out splits. {TO_TRAIN_ON_IT}",
    )

    def is_validating(file: DataFile) -> bool:
        return validates and splits[file] == "validation"

    validation, kept = list(filter(is_validating, splits)), []
    for source in sources:
        for file in (x for x in source.files if splits[x] and not is_validating(x)):
            source.report.skip(file.name, f"the {splits[file]} split")
            source.unread.append(file)
        kept.append(source._replace(files=[x for x in source.files if not splits[x]]))
    if not validation:
        return kept
    kept[0].report.note("The validation split is held out.", some_of([x.name for x in validation]))
    # As when a folder has them, its validation split stands for all of its training files.
    joined = kept[0]._replace(files=[], validation=validation, unread=[])
    for source in kept:
        joined.files.extend(source.files)
        joined.validation.extend(source.validation)
        joined.unread.extend(source.unread)
        if source.report is not joined.report:
            joined.report.add(source.report)
    return [joined]


def _without_descriptions(sources: Sequence[Source]) -> list[Source]:
    """A shell's `*` also gives a data set's README and its metadata."""
    kept, has_tables = [], any(file.is_named_a_table for x in sources for file in x.files)
    for source in sources:
        name = source.name.rpartition("/")[2]
        is_about_it = ABOUT_THE_DATA.fullmatch(name) or name in METADATA_NAMES
        if is_about_it and has_tables and sources[1:]:
            source.report.skip(source.name, "about the data")
            source = source._replace(files=[])
        kept.append(source)
    return kept


def _folders_above(name: str) -> list[str]:
    """Inside its bucket, or its data set on the Hub."""
    parts, root = name.split("/"), 5 if name.startswith(DATA_SETS) else 2 if is_local(name) else 3
    return ["/".join(parts[:end]) for end in range(len(parts) - 1, root - 1, -1)][:CARD_LEVELS]


def _card_in(folder: str) -> Card | None:
    with contextlib.suppress(InputError, OSError):  # A README above the data may be anything.
        return next(map(Card.read, find(f"{folder}/README.md").files.values()), None)
    return None


def _require_one_config(source: Source, card: Card | None) -> None:
    if card and card.default is None and len(card.configs) > 1:
        raise InputError(
            f"{source.name} has the configs {some_of(card.configs)}, and none is the default; name "
            "the folder or the files of one. To read them all, give --allow held-out."
        )
