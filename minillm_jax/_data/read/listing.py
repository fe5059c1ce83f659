"""Which of the files that `--data` names are read, and for what. None is read twice."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.files import HEAD_BYTES, DataFile
from minillm_jax._data.read.locations import Found, find
from minillm_jax._data.read.records import record_in
from minillm_jax._data.read.splits import Files, SplitName, splits_by_card, splits_by_name
from minillm_jax._data.read.tables import read_rows
from minillm_jax._data.report import HIDDEN, METADATA, OURS, Report
from minillm_jax._io.documents import parse_json
from minillm_jax._io.paths import is_local, kind_of, locate

Purpose = Literal["training", "training and validation", "scoring"]

OUR_HEADERS = ("store.json", "run.json", "shards.json")
METADATA_NAMES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "_SUCCESS")
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|citation)(\.(md|txt|rst|cff|bib))?", re.IGNORECASE)
RECORD_START = re.compile(rb'[^\n]*"(text|messages|conversations|prompt|instruction|input_ids)" *:')
AGAIN = "read already, under this or another name"


class Source(NamedTuple):
    name: str
    files: list[DataFile]
    validation: list[DataFile]
    """Its own validation split, if that is to be used."""
    report: Report
    unread: list[DataFile]
    """Its other held-out files."""


class Lister:
    def __init__(self, columns: Columns, is_resumed: bool = False) -> None:
        self._columns, self._is_resumed = columns, is_resumed
        self._seen: set[object] = set()
        self._scored: set[object] = set()

    def sources(self, names: Sequence[str], purpose: Purpose) -> list[Source]:
        """Sets to score must be listed first. They may overlap each other."""
        sources = [self._source(name, purpose) for name in names]
        if purpose == "scoring":
            self._scored, self._seen = self._scored | self._seen, set()
        if not any(source.files for source in sources):
            reasons = [reason for source in sources for reason in source.report.skipped]
            raise InputError(
                f"{', '.join(names)} has only files that are skipped ({'; '.join(reasons)}); to "
                "read one anyway, name that file alone."
                if set(reasons) - {HIDDEN}
                else f"{', '.join(names)} is empty: it has no data files."
            )
        return sources

    def _source(self, name: str, purpose: Purpose) -> Source:
        found, report = find(name), Report()
        require(
            found.files or found.passed or _is_folder(name),
            f"There is no data at {name}; check the path.",
        )
        for hidden in found.passed:
            report.skip(hidden, HIDDEN)
        for link in found.linked:
            report.skip(link, AGAIN)
        splits = self._splits(found, report)
        used = _used_splits(set(splits.values()), purpose, chosen=found.is_pattern)
        unread: list[DataFile] = []
        files: list[list[DataFile]] = [[], []]
        # Held-out files come first, so that one with two names is not trained on.
        for path, split in sorted(splits.items(), key=lambda x: x[1] in (None, "train")):
            file = found.files[path]
            if split not in used:
                report.skip(file.name, f"the {split or 'train'} split")
                unread.append(file)
            elif file.identity in self._scored and purpose != "scoring":
                report.skip(file.name, "given as validation data")
            elif file.identity in self._seen:
                report.skip(file.name, AGAIN)
            else:
                files[used[split]].append(file)
                self._seen.add(file.identity)
        if not self._is_resumed:  # A run under way keeps the data that it has.
            _check_oddities(files[0] + files[1], report)
        if sum(x.size for x in files[1]) > 2 * sum(x.size for x in files[0]):
            held_out = some_of([x.name for x in files[1]])
            report.note("Most of the data is held out, since it is named for validation.", held_out)
        return Source(name, files[0], files[1], report, unread)

    def _splits(self, found: Found, report: Report) -> dict[PurePosixPath, SplitName | None]:
        """The split of each file that is data."""
        if found.is_one_file:
            return dict.fromkeys(found.files)
        listed = splits_by_card(found.files)
        files = _without(found.files, _not_data(found.files), report)
        if listed is not None:
            others = dict.fromkeys(
                files.keys() - listed.keys(), "not listed in the README's header"
            )
            files = _without(files, others, report)
        splits = listed or splits_by_name({x: file.is_named_a_table for x, file in files.items()})
        if any(file.is_named_a_table and splits[path] == "train" for path, file in files.items()):
            loose = [x for x in files if not (files[x].is_named_a_table or splits[x])]
            files = _without(files, dict.fromkeys(loose, "in none of the splits"), report)
        binary = [x for x, file in files.items() if file.form == "binary"]
        files = _without(files, dict.fromkeys(binary, "not UTF-8 text"), report)
        if any(file.form == "text" for file in files.values()):
            strays = [x for x, file in files.items() if not self._has_records(file)]
            files = _without(files, dict.fromkeys(strays, "a table with no field to read"), report)
        return {path: splits[path] for path in files}

    def _has_records(self, file: DataFile) -> bool:
        """A folder of texts or code often has a table of figures, too."""
        if file.form in ("csv", "tsv") or (file.form == "json" and not file.stated_form):
            try:
                for row in read_rows(file):
                    record_in(row, self._columns, Report())
                    break
            except InputError:
                return False
        return True


def _is_folder(name: str) -> bool:
    return is_local(name) and kind_of(locate(name)) == "folder"


def _used_splits(
    there: set[SplitName | None], purpose: Purpose, chosen: bool
) -> dict[SplitName | None, int]:
    """0 for the splits that are read for the purpose, and 1 for one that is held out."""
    if (chosen and len(there) == 1) or (purpose == "scoring" and "train" not in there):
        return dict.fromkeys(there, 0)
    if purpose == "scoring":
        held_out: list[SplitName] = ["validation", "test"]
        return next(({x: 0} for x in held_out if x in there), dict.fromkeys(there, 0))
    return {None: 0, "train": 0} | ({} if purpose == "training" else {"validation": 1})


def _without(files: Files, reasons: dict[PurePosixPath, str], report: Report) -> Files:
    for path in files:
        if path in reasons:
            report.skip(files[path].name, reasons[path])
    return {path: file for path, file in files.items() if path not in reasons}


def _not_data(files: Files) -> dict[PurePosixPath, str]:
    has_tables = any(file.is_named_a_table for file in files.values())
    reasons, ours, saved = {}, set(), {}
    for path, file in files.items():
        if path.name in OUR_HEADERS and "format_version" in _small_json(file):
            ours.add(path.parent)
        elif path.name == "state.json" and "_data_files" in (state := _small_json(file)):
            saved[path.parent] = [entry["filename"] for entry in state["_data_files"]]
            reasons[path] = METADATA
            for name in saved[path.parent]:
                require(path.parent / name in files, f"{file.name} lists {name}, which is missing.")
        elif path.name in METADATA_NAMES:
            reasons[path] = METADATA
        elif ABOUT_THE_DATA.fullmatch(path.name) and (
            has_tables or (len(path.parts) == 1 and path.name.lower().startswith("readme"))
        ):
            reasons[path] = "about the data"
    for path in files:
        if ours.intersection(path.parents):
            reasons[path] = OURS
        elif path.name not in saved.get(path.parent, [path.name]):
            reasons.setdefault(path, "not listed in state.json")
    return reasons


def _small_json(file: DataFile) -> dict:
    with contextlib.suppress(InputError):
        return parse_json(file.path.read_bytes(), file.name) if file.size < 2**24 else {}
    return {}


def _check_oddities(files: Sequence[DataFile], report: Report) -> None:
    series = defaultdict(set)
    for file in files:
        if numbered := re.fullmatch(r"(.*-)(\d{5})-of-(\d{5})[^/]*", file.name):
            series[numbered[1], int(numbered[3])].add(numbered[2])
        if file.stated_form == "text" and is_local(file.name):
            with file.open() as text:
                head = text.read(HEAD_BYTES)
            require(
                not (file.starts_as_json(head) and RECORD_START.match(head)),
                f"{file.name} holds JSON records, which would be learnt as prose; end its name in "
                ".jsonl.",
            )
    texts = [file.name for file in files if file.form == "text"]
    if texts and any(file.is_named_a_table for file in files):
        report.note("Text files beside the tables are learnt too.", some_of(texts))
    for (start, count), numbers in series.items():
        if 1 < len(numbers) < count:
            report.note(f"Only {len(numbers)} of {count} numbered shards are read.", f"{start}*")
