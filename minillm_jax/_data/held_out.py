"""Keeps held-out files out of the training data, however they were named, and reads a copy once.

`listing.py` sees one source at a time. This sees them together, as a shell's pattern gives them.
"""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import PurePosixPath

from minillm_jax._data.fields import without_nulls
from minillm_jax._data.files import FORMS, DataFile
from minillm_jax._data.listing import AGAIN, Source
from minillm_jax._data.places import find
from minillm_jax._data.splits import Card, split_in, splits_by_name
from minillm_jax._data.tables import read_rows
from minillm_jax._errors import InputError, require, some_of
from minillm_jax._files import is_local, locate
from minillm_jax._hub import DATA_SETS

CARD_LEVELS = 3
"""How many folders above a file its data set's card may be."""
NO_TEXTS = {*FORMS, ".bin", ".ds"} - {".txt"}
"""The endings of files whose names are no titles, so that a split's word in one counts."""
TO_TRAIN_ON_IT = "To train on it anyway, give --allow held-out."


def held_out_by_name(names: Sequence[str]) -> list[str | None]:
    """The split that each source is named for, beside the others. None for one to train on."""
    paths = [PurePosixPath(str(locate(name))) for name in names]
    has_split_folders = any(split_in(path.parent.name) == "train" for path in paths)
    if has_split_folders and len({path.parent.parent for path in paths}) == 1:
        ends = [PurePosixPath(*path.parts[-2:]) for path in paths]
    else:
        ends = [PurePosixPath(path.name) for path in paths]
    splits = splits_by_name({end: bool({*end.suffixes} & NO_TEXTS) for end in ends})
    is_choice = len(set(splits.values())) == 1
    return [None if is_choice or splits[end] == "train" else splits[end] for end in ends]


def with_splits_apart(sources: Sequence[Source], validates: bool) -> list[Source]:
    """If it `validates`, a validation split does so. Otherwise it is left out, like the others."""
    by_name = held_out_by_name([source.name for source in sources])
    read_card = functools.cache(_card_in)
    splits: dict[DataFile, str | None] = {}
    for source, named in zip(sources, by_name, strict=True):
        for file in source.files:
            cards = ((folder, read_card(folder)) for folder in _folders_above(file.name))
            folder, card = next((pair for pair in cards if pair[1]), ("", None))
            listed = card and card.split_of(file.name.removeprefix(f"{folder}/"))
            splits[file] = None if listed == "train" else listed or named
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


def without_copies(sources: Sequence[Source], scored: Sequence[DataFile]) -> list[Source]:
    """Of files with the same records, one that is held out wins, and otherwise the first."""
    validation = [file for source in sources for file in source.validation]
    unread = [file for source in sources for file in source.unread]
    training = [file for source in sources for file in source.files]
    held_out = dict.fromkeys([*scored, *validation, *unread])
    first = _first_copies([*held_out, *training])

    def only_firsts(source: Source) -> Source:
        for file in (x for x in source.files if first[x] is not x):
            is_held_out = first[file] in held_out
            source.report.skip(file.name, "a copy of held-out data" if is_held_out else AGAIN)
        return source._replace(files=[file for file in source.files if first[file] is file])

    kept = list(map(only_firsts, sources))
    if training and not any(source.files for source in kept):
        raise InputError(
            f"{training[0].name} is a copy of {first[training[0]].name}, which is held out, so "
            "nothing is left to train on; give other data."
        )
    return kept


def _first_copies(files: Sequence[DataFile]) -> dict[DataFile, DataFile]:
    """Only files that begin alike are read whole. A distant one needs a like size or name too."""
    likes: dict[int | str, list[DataFile]] = defaultdict(list)
    for file in files:
        likes[file.size].append(file)
        likes[PurePosixPath(file.name).name.partition(".")[0]].append(file)
    groups = [[file for file in files if is_local(file.name)]]
    groups += [x for x in likes.values() if not all(is_local(file.name) for file in x)]
    first, digest = {file: file for file in files}, functools.cache(_digest)
    for group in (group for group in groups if group[1:]):
        alike = defaultdict(list)
        for file in group:
            alike[digest(file, 1)].append(file)
        for candidates in (x for x in alike.values() if x[1:]):
            seen: dict[object, DataFile] = {}
            for file in candidates:
                first[file] = first[seen.setdefault(digest(file, None), file)]
    return first


def _digest(file: DataFile, parts: int | None) -> object:
    """Of its first parts, whatever the format, the compression and the line endings."""
    total = hashlib.sha256()
    try:
        with contextlib.closing(_parts(file)) as each:
            for part in itertools.islice(each, parts):
                total.update(part.encode(errors="surrogatepass"))
    except InputError:  # If it is to be read, that will say so.
        return file
    return total.digest()


def _parts(file: DataFile) -> Generator[str, None, None]:
    if not file.is_a_table:
        yield from file.blocks()
        return
    for row in read_rows(file):
        fields = without_nulls(row.fields())
        plain = {key: x if isinstance(x, list | dict) else str(x) for key, x in fields.items()}
        yield json.dumps(plain, sort_keys=True, default=str)
