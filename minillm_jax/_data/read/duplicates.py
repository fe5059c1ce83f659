"""The same data in two files, told by their content: a copy is read once, and none may leak."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.fields import Columns, without_nulls
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.held_out import TO_TRAIN_ON_IT
from minillm_jax._data.read.listing import AGAIN, Source
from minillm_jax._data.read.records import Ids, record_in
from minillm_jax._data.read.tables import read_rows
from minillm_jax._data.report import Report
from minillm_jax._io.paths import is_local

SEARCHED_BYTES = 2**26
"""Read of the held-out files, and again of those to train on. The smallest come first."""


def without_copies(sources: Sequence[Source], scored: Sequence[DataFile]) -> list[Source]:
    """Keeps one of any files with the same records: a held-out one, and otherwise the first."""
    training, held_out = _parted(sources, scored)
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


def refuse_leaks(sources: Sequence[Source], scored: Sequence[DataFile], columns: Columns) -> None:
    """Splits often share a few records. Most of a held-out file in another one is no accident."""
    training, held_out = map(_searched, _parted(sources, scored))
    wanted = {file: set(_contents(file, columns)) for file in held_out}
    any_of_them = set().union(*wanted.values())
    for file in training if any_of_them else ():
        found = any_of_them.intersection(_contents(file, columns))
        for other, own in wanted.items():
            require(
                len(own & found) <= len(own) / 2,
                f"{file.name} has {len(own & found) / max(len(own), 1):.0%} of {other.name}, which "
                f"is held out; leave one of them out. {TO_TRAIN_ON_IT}",
            )


def _parted(
    sources: Sequence[Source], scored: Sequence[DataFile]
) -> tuple[list[DataFile], dict[DataFile, None]]:
    """The files to train on, and those that are held out."""
    validation = [file for source in sources for file in source.validation]
    unread = [file for source in sources for file in source.unread]
    training = [file for source in sources for file in source.files]
    return training, dict.fromkeys([*scored, *validation, *unread])


def _searched(files: Iterable[DataFile]) -> list[DataFile]:
    local = sorted((file for file in files if is_local(file.name)), key=lambda file: file.size)
    totals = itertools.accumulate(file.size for file in local)
    return [file for file, total in zip(local, totals, strict=True) if total <= SEARCHED_BYTES]


def _contents(file: DataFile, columns: Columns) -> Iterator[int]:
    """A hash of each record as it would be learnt, or of each line of a text."""
    with contextlib.suppress(InputError):  # If it is to be read, that will say so.
        if not file.is_a_table:
            yield from (hash(line.strip()) for _, line in file.lines() if line.strip())
            return
        for record in filter(None, (record_in(x, columns, Report()) for x in read_rows(file))):
            yield hash(record.ids.tobytes() if isinstance(record, Ids) else str(record).strip())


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
    """A digest of its first parts, whatever the format, the compression and the line endings."""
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
