"""The stores that a run reads: those that it is given, and those that it prepares for itself."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from etils import epath

from minillm_jax._data.earlier import earlier_digest
from minillm_jax._data.fields import Columns
from minillm_jax._data.listing import AGAIN, Lister, Source
from minillm_jax._data.places import find
from minillm_jax._data.prepare import Preparation, prepare
from minillm_jax._data.prepared import open_prepared
from minillm_jax._data.reading import Reading
from minillm_jax._data.sample import holds_ids
from minillm_jax._data.splits import split_in
from minillm_jax._data.store import Header, Store, open_store, read_header, whole_header
from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import log, require, some_of
from minillm_jax._files import holds
from minillm_jax._train import hosts

OTHER_DATA = "The data differs from what this run trained on; give the same, or another --out."


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: tuple[str, ...]
    data_weights: tuple[float, ...]
    validation_data: tuple[str, ...]
    named_now: tuple[str, ...]
    """The settings that were given at this start, and are not just remembered."""
    trained_on: str | None
    """The fingerprint of the data of a run under way."""
    tokenizer: str | None
    chat_template: str | None
    text_column: str | None
    columns: tuple[str, ...]
    validation_fraction: float | None
    validating: bool
    batch_size: int
    seq_len: int
    seed: int
    shuffle: bool
    shuffle_version: int
    counts_rows: bool
    """Whether the loss is a mean over rows, and so would count a row of padding."""
    has_own_loss: bool
    dpo_beta: float | None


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


@dataclass
class _Slot:
    """One source, or all the raw files if there are no weights to tell them apart."""

    names: list[str]
    setting: str
    store: Store | None
    folder: epath.Path | None = None
    """Where the run keeps the tokens of raw files."""
    kept: Header | None = None
    """Of those tokens, if the run has trained on them."""
    sources: Sequence[Source] = ()


def open_sets(
    settings: DataSettings, run: epath.Path, tokenizer: Tokenizer | None, vocab_size: int | None
) -> Sets:
    """A tokenizer of `vocab_size` is trained if one is needed, and None forbids that."""
    require(settings.data, "Give --data: a file, a folder or a prepared store.")
    if store := _of_an_earlier_release(settings, run / "tokens"):
        return Sets([DataSet(settings.data, store, True)], [])
    columns = Columns.parse(settings.columns, settings.text_column)
    how = Preparation(
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        columns=dataclasses.replace(columns, prefers_pairs=bool(settings.dpo_beta)),
        chat_template=settings.chat_template,
        validation_fraction=0 if settings.validation_data else settings.validation_fraction,
    )
    slots = _slots(settings, how.fraction, run)
    raw = [slot for slot in slots if slot.folder]
    fingerprints = (settings.trained_on or "").replace("|", "+").split("+")
    with hosts.together():  # A start that was refused can have left other tokens there.
        for slot in raw:
            header = whole_header(slot.folder) if slot.folder else None
            slot.kept = header if header and header.fingerprint in fingerprints else None
    with hosts.together():
        if hosts.is_first() and any(not x.kept or x.setting in settings.named_now for x in raw):
            _list(raw, how, settings)
            _prepare(slots, how, settings, run)
    sets = Sets([], [])
    for slot in slots:
        store = open_store(slot.folder) if slot.folder else slot.store
        assert store is not None
        if len(slots) == 1 and settings.trained_on not in (None, store.fingerprint):
            store = store.as_opened_earlier() if store.as_opened_earlier else store
        sets[slot.setting != "data"].append(DataSet(slot.names, store, bool(slot.folder)))
    require(settings.trained_on in (None, sets.fingerprint), OTHER_DATA)
    return sets


def _of_an_earlier_release(settings: DataSettings, own: epath.Path) -> Store | None:
    """The run's own store, if it is given the files that it began with."""
    with hosts.together():
        header = whole_header(own)
    if header is None or header.fingerprint != settings.trained_on or settings.validation_data:
        return None
    is_the_same = "data" not in settings.named_now or (
        read_header(own)[1] < 3 and header.sources == earlier_digest(settings.data)
    )
    return open_store(own) if is_the_same else None


def _slots(settings: DataSettings, fraction: float, run: epath.Path) -> list[_Slot]:
    slots: list[_Slot] = []
    together = None
    for name in settings.data:
        store = open_prepared(name, fraction)
        known = [slot.store.fingerprint for slot in slots if slot.store]
        if store and store.fingerprint in known and not settings.data_weights:
            log.warning("Skipped (%s): %s.", AGAIN, name)
        elif store or settings.data_weights or together is None:
            slots.append(_Slot([name], "data", store))
            together = together or (None if store else slots[-1])
        else:
            together.names.append(name)
        is_held_out = split_in(name.rpartition("/")[2]) in ("validation", "test")
        if store and is_held_out and len(settings.data) > 1:
            log.warning("%s is named like a held-out split, but is trained on.", name)
    slots += [_Slot([x], "validation_data", open_prepared(x)) for x in settings.validation_data]
    for number, slot in enumerate(slot for slot in slots if slot.store is None):
        is_main = number == 0 and slot.setting == "data"
        slot.folder = run / "tokens" if is_main else run / "sets" / str(number)
    return slots


def _list(raw: Sequence[_Slot], how: Preparation, settings: DataSettings) -> None:
    """Validation sets come first, so that their files are kept out of the training data."""
    lister = Lister(how.columns)
    for slot in sorted(raw, key=lambda slot: slot.setting == "data"):
        is_checked = slot.setting in settings.named_now
        if slot.kept and not is_checked and not all(find(x).files for x in slot.names):
            continue  # Its files are no longer needed.
        is_training = slot.setting == "data"
        slot.sources = (
            how.list_sources(slot.names, lister)
            if is_training
            else lister.sources(slot.names, "scoring")
        )
        if slot.kept and is_checked:
            found = Reading(slot.sources, how.fraction, how.columns, None).digest()
            require(slot.kept.sources == found, OTHER_DATA)


def _prepare(
    slots: Sequence[_Slot], how: Preparation, settings: DataSettings, run: epath.Path
) -> None:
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
            not any(holds(name, run) and holds(run, name) for name in slot.names),
            f"{run} is the folder of the data, which would then change; choose another --out.",
        )
        there = whole_header(slot.folder)
        # The first release did not mark its stores, but one of these very files can be made again.
        require(
            there is None
            or there.made_by_a_run
            or (read_header(slot.folder)[1] == 1 and there.sources == earlier_digest(slot.names)),
            f"{slot.folder} is a store that train did not write; give it as --data, or choose "
            "another --out.",
        )
        columns = Columns() if tabular and slot not in tabular else how.columns
        own_way = dataclasses.replace(how, tokenizer=tokenizer, columns=columns)
        reads = [settings.tokenizer]
        prepare(
            slot.sources,
            slot.folder,
            own_way,
            force=bool(there),
            also_reads=reads,
            for_its_run=True,
        )
