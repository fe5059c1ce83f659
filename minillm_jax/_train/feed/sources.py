"""The stores that a run reads: those that it is given, and those that it prepares for itself."""

import dataclasses
import itertools
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from etils import epath

from minillm_jax._base.errors import log, require, some_of
from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.held_out import TO_TRAIN_ON_IT, held_out_among
from minillm_jax._data.read.listing import AGAIN, Lister, Source
from minillm_jax._data.read.locations import find
from minillm_jax._data.read.sample import holds_ids
from minillm_jax._data.store.chunks import Reading
from minillm_jax._data.store.column import Column
from minillm_jax._data.store.prepare import Preparation, prepare
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.store.store import (
    Header,
    Split,
    Store,
    open_store,
    whole_header,
)
from minillm_jax._data.store.token_files import AT_ONCE
from minillm_jax._data.store.token_width import Width
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._io.hub import HubUnreachable
from minillm_jax._io.paths import holds, locate
from minillm_jax._train import hosts
from minillm_jax._train.setup.job import Job

COMPARED = 4096
OTHER_DATA = "{}: the data differs from what this run trained on; give the same, or another --out."
OR_ITS_OWN = " To go on with the tokens that the run has stored, give only: minillm train --out {}"


class DataSet(NamedTuple):
    names: Sequence[str]
    store: Store
    is_own: bool
    """Whether the run prepared it."""

    @property
    def name(self) -> str:
        return some_of(self.names)


class Sets(NamedTuple):
    training: list[DataSet]
    validation: list[DataSet]

    @property
    def fingerprint(self) -> str:
        return "|".join("+".join(x.store.fingerprint for x in sets) for sets in self if sets)


def training_part(fingerprint: str) -> str:
    """Of `Sets.fingerprint`: each store's own, with a + between them."""
    return fingerprint.partition("|")[0]


@dataclass
class _Slot:
    """One source, or all the raw files if there are no weights to tell them apart."""

    names: list[str]
    setting: str
    store: Store | None
    folder: epath.Path | None = None
    """Where the run keeps the tokens of raw files."""
    kept: Header | None = None
    """The header of those tokens, if the run has trained on them."""
    sources: Sequence[Source] = ()


def open_sets(
    job: Job, run_dir: epath.Path, tokenizer: Tokenizer | None, rows: int, is_fresh: bool
) -> Sets:
    """`rows` is the size of the model's vocabulary. Only a fresh one may get a new tokenizer."""
    data = job.config.data
    require(data.data, "Give --data: a file, a folder or a prepared store.")
    how = Preparation(
        tokenizer=tokenizer,
        vocab_size=rows if is_fresh else None,
        columns=Columns.parse(data.columns, data.text_column),
        chat_template=job.given.get("chat_template"),
        validation_fraction=0 if data.validation_data else data.validation_fraction,
        trains_on_held_out="held-out" in job.config.run.allow,
    )
    width = Width(tokenizer.vocab_size if tokenizer else rows, data.token_dtype)
    sets = _opened(job, how, run_dir, width)
    if job.trained_on not in (None, sets.fingerprint) and not width.stated:
        sets = _opened(job, how, run_dir, Width(stated="uint16"))  # As earlier releases read all.
    require(
        job.trained_on in (None, sets.fingerprint),
        OTHER_DATA.format(some_of(data.data + data.validation_data)),
    )
    if not job.trained_on and not how.trains_on_held_out:
        _refuse_held_out_names(sets.training)
        _refuse_copies(sets)
    return sets


def _opened(job: Job, how: Preparation, run_dir: epath.Path, width: Width) -> Sets:
    slots = _slots(job, how.fraction, run_dir, width)
    raw = [slot for slot in slots if slot.folder]
    fingerprints = (job.trained_on or "").replace("|", "+").split("+")
    with hosts.all_or_fail():  # A start that was refused can have left other tokens there.
        for slot in raw:
            header = whole_header(slot.folder) if slot.folder else None
            slot.kept = header if header and header.fingerprint in fingerprints else None
    with hosts.all_or_fail():
        if hosts.is_first() and any(not x.kept or x.setting in job.given for x in raw):
            _list(raw, how, job)
            _prepare(slots, how, job, run_dir)
    sets = Sets([], [])
    for slot in slots:
        store = open_store(slot.folder) if slot.folder else slot.store
        assert store is not None
        if len(slots) == 1 and job.trained_on not in (None, store.fingerprint):
            store = store.as_opened_earlier() if store.as_opened_earlier else store
        sets[slot.setting != "data"].append(DataSet(slot.names, store, bool(slot.folder)))
    return sets


def _refuse_held_out_names(training: Sequence[DataSet]) -> None:
    """Stores and weighted sources cannot be sorted into splits, as raw files are."""
    names = [data.names[0] for data in training if not data.names[1:]]
    for name, split in zip(names, held_out_among(names), strict=True):
        require(
            not split,
            f"{name} is in the {split} split; leave it out, give it as --validation-data, or "
            f"put the pattern in quotes. {TO_TRAIN_ON_IT}",
        )


def _refuse_copies(sets: Sets) -> None:
    """Refuses held-out tokens that are trained on, whichever files or stores they came through."""
    scored = [
        (x, x.store.validation) for x in sets.training if x.store.validation and not x.store.header
    ]
    scored += [(x, x.store.validation or x.store.train) for x in sets.validation]
    for (held_out, split), data in itertools.product(scored, sets.training):
        require(
            not _share_a_file(split, data.store.train),
            f"What is held out of {held_out.name} is the training data in {data.name}, so it "
            "cannot validate; give other data.",
        )
    for held_out, data in itertools.product(sets.training + sets.validation, sets.training):
        one, other = held_out.store, data.store
        is_a_copy = one.header and one.fingerprint[:32] == other.fingerprint[:32]
        require(
            not (is_a_copy and one.validation) or len(other.train.tokens) <= len(one.train.tokens),
            f"{data.name} trains on what {held_out.name} holds out; give only one of them.",
        )


def _share_a_file(held_out: Split, trained: Split) -> bool:
    pairs = itertools.product(
        held_out.files or [held_out.tokens], trained.files or [trained.tokens]
    )
    alike = [(held_out.tokens, trained.tokens), *((x, y) for x, y in pairs if len(x) == len(y))]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return any(pool.map(lambda pair: _begins_with(*pair), alike))


def _begins_with(tokens: Column, start: Column) -> bool:
    ends = slice(min(len(start), COMPARED)), slice(max(len(start) - COMPARED, 0), len(start))
    return len(tokens) >= len(start) and all((tokens[x] == start[x]).all() for x in ends)


def _slots(job: Job, fraction: float, run_dir: epath.Path, width: Width) -> list[_Slot]:
    slots: list[_Slot] = []
    together = None
    for name in job.config.data.data:
        store = open_prepared(name, fraction, width)
        known = [slot.store.fingerprint for slot in slots if slot.store]
        if store and store.fingerprint in known and not job.config.data.data_weights:
            log.warning("Skipped (%s): %s.", AGAIN, name)
        elif store or job.config.data.data_weights or together is None:
            slots.append(_Slot([name], "data", store))
            together = together or (None if store else slots[-1])
        else:
            together.names.append(name)
    slots += [
        _Slot([x], "validation_data", open_prepared(x, 0, width))
        for x in job.config.data.validation_data
    ]
    for number, slot in enumerate(slot for slot in slots if slot.store is None):
        is_main = number == 0 and slot.setting == "data"
        slot.folder = run_dir / "tokens" if is_main else run_dir / "sets" / str(number)
    return slots


def _list(raw: Sequence[_Slot], how: Preparation, job: Job) -> None:
    """Validation sets come first, so that their files are kept out of the training data."""
    lister, scored = Lister(how.columns, bool(job.trained_on)), list[DataFile]()
    for slot in sorted(raw, key=lambda slot: slot.setting == "data"):
        is_checked = slot.setting in job.given
        if slot.kept and not _can_be_compared(slot, job):
            continue  # Its files are no longer needed.
        is_training = slot.setting == "data"
        slot.sources = listed = lister.sources(
            slot.names, how.purpose if is_training else "scoring"
        )
        # An earlier release trained on all that is listed, and so may one that was allowed to.
        if not (slot.kept and (not is_checked or _is_made_of(slot.kept, listed, how))):
            slot.sources = how.kept_apart(listed, scored) if is_training else listed
            require(
                not slot.kept or _is_made_of(slot.kept, slot.sources, how),
                OTHER_DATA.format(some_of(slot.names))
                + OR_ITS_OWN.format(shlex.quote(str(job.config.run.out))),
            )
        scored += [
            file for x in slot.sources for file in (x.validation if is_training else x.files)
        ]


def _can_be_compared(slot: _Slot, job: Job) -> bool:
    """Whether to read the sources of tokens that the run holds, to see that they are the same."""
    is_given, stored = slot.setting in job.given, (job.before and job.before.settings) or {}
    try:
        return all(find(x).files for x in slot.names) or is_given
    except HubUnreachable:
        return not {str(locate(x)) for x in slot.names} <= {*stored.get(slot.setting, ())}


def _is_made_of(store: Header, sources: Sequence[Source], how: Preparation) -> bool:
    return store.sources == Reading(sources, how.fraction, how.columns, None).digest()


def _prepare(slots: Sequence[_Slot], how: Preparation, job: Job, run_dir: epath.Path) -> None:
    waiting = [slot for slot in slots if slot.folder and not slot.kept]
    stores = [slot.store for slot in slots if slot.store]
    tokenizer = how.tokenizer or next((x.tokenizer for x in stores if x.tokenizer), None)
    if tokenizer is None and len(slots) > 1:
        # Ids that came without a tokenizer would not agree with one that we trained.
        has_ids = stores or any(holds_ids(slot.sources, how.columns) for slot in waiting)
        texts = [x for slot in waiting if slot.setting == "data" for x in slot.sources]
        tokenizer = None if has_ids else how.tokenizer_for(texts)
        how = dataclasses.replace(how, vocab_size=None)
    tabular = [x for x in waiting if any(file.is_a_table for s in x.sources for file in s.files)]
    for slot in waiting:
        assert slot.folder is not None
        require(
            not any(holds(name, run_dir) and holds(run_dir, name) for name in slot.names),
            f"{run_dir} is the folder of the data, which would then change; choose another --out.",
        )
        there = whole_header(slot.folder)
        require(
            there is None or there.made_by_a_run,
            f"{slot.folder} is a store that train did not write; give it as --data, or choose "
            "another --out.",
        )
        columns = Columns() if tabular and slot not in tabular else how.columns
        own_way = dataclasses.replace(how, tokenizer=tokenizer, columns=columns)
        reads = [job.given.get("tokenizer")]
        prepare(
            slot.sources,
            slot.folder,
            own_way,
            force=bool(there),
            also_reads=reads,
            for_its_run=True,
        )
