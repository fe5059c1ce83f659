"""From files to a token store."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._base.progress import progress
from minillm_jax._base.workers import on_every_core
from minillm_jax._data.read.duplicates import refuse_leaks, without_copies
from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.held_out import with_splits_apart
from minillm_jax._data.read.listing import Lister, Purpose, Source
from minillm_jax._data.read.records import kind_of
from minillm_jax._data.read.sample import records_in, tokenizer_sample
from minillm_jax._data.report import Report
from minillm_jax._data.store.chunks import Chunk, Reading
from minillm_jax._data.store.draft import Draft, drafted
from minillm_jax._data.store.encode import Encoder
from minillm_jax._data.store.finishing import finish
from minillm_jax._data.store.shards import Shard, require_free, write_list
from minillm_jax._data.store.store import (
    CHECKED,
    CHECKSUMS,
    HEADER,
    read_header,
    tokenizer_in,
    whole_header,
)
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES, Tokenizer, write_sidecars
from minillm_jax._data.text.tokenizer_warnings import warn_about_tokenizer
from minillm_jax._io.destination import Destination, Output
from minillm_jax._io.paths import PathLike, exists, locate, to_json
from minillm_jax._io.staging import staged

USUAL_FRACTION = 0.02


@dataclass(frozen=True, kw_only=True)
class Preparation:
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    """The size of the tokenizer to train when there is none. None forbids training one."""
    columns: Columns = field(default_factory=Columns)
    chat_template: str | None = None
    validation_fraction: float | None = None
    """None takes a folder's own validation split, and otherwise the usual share."""
    shard: Shard | None = None
    trains_on_held_out: bool = False

    def __post_init__(self) -> None:
        require(
            0 <= self.fraction < 1,
            f"validation_fraction is {self.validation_fraction}; choose 0 or more, and below 1.",
        )

    @property
    def fraction(self) -> float:
        return USUAL_FRACTION if self.validation_fraction is None else self.validation_fraction

    def list_sources(self, names: Sequence[str]) -> list[Source]:
        return self.kept_apart(Lister(self.columns).sources(names, self.purpose))

    @property
    def purpose(self) -> Purpose:
        return "training and validation" if self.validation_fraction is None else "training"

    def kept_apart(self, sources: list[Source], scored: Sequence[DataFile] = ()) -> list[Source]:
        if self.trains_on_held_out:
            return without_copies(sources, scored)
        sources = with_splits_apart(sources, validates=self.validation_fraction is None)
        refuse_leaks(sources := without_copies(sources, scored), scored, self.columns)
        return sources

    def tokenizer_for(self, sources: Sequence[Source]) -> Tokenizer:
        """One that is trained never sees a validation split."""
        if self.tokenizer:
            return self.tokenizer.with_chat_template(self.chat_template)
        if self.vocab_size is None:
            raise InputError(
                "The model has no tokenizer to read text with; name one with --tokenizer."
            )
        require(
            self.shard is None,
            "Every shard needs the same tokenizer. Name one with --tokenizer; to train one, "
            "prepare a few of the files first and name that store.",
        )
        log.info("Training a tokenizer of up to %d tokens.", self.vocab_size)
        records = records_in((file for source in sources for file in source.files), self.columns)
        sample = tokenizer_sample(record for _, record in records)
        return Tokenizer.train(sample, self.vocab_size).with_chat_template(self.chat_template)


def _is_store(folder: epath.Path) -> bool:
    try:
        return bool(read_header(folder))
    except (InputError, FileNotFoundError, NotADirectoryError):
        return False


STORE = Output(
    noun="store",
    is_one=_is_store,
    could_write=lambda _, name: name in (HEADER, CHECKSUMS, *CHECKED, *SIDECAR_NAMES),
)


def prepare(
    sources: Sequence[Source],
    out: epath.Path,
    how: Preparation,
    *,
    force: bool = False,
    also_reads: Sequence[PathLike | None] = (),
    for_its_run: bool = False,
) -> epath.Path:
    """Returns where the store, or the shard, was written."""
    reading = Reading(sources, how.fraction, how.columns, how.shard)
    names = [source.name for source in sources] + [file.name for file in reading.files]
    reads = [*names, *filter(None, (how.chat_template, *also_reads))]
    plan, versions = _plan(reading, how), [x.file.version for x in reading.stretches]
    if how.shard:
        require_free(out, plan, force)
        out = out / how.shard.name
        if not force and _is_done(out, plan, reading):
            log.info("%s is done already.", out)
            write_list(out.parent, plan, how.shard.count)
            return out
    # The draft outlasts the staging, so that nothing is lost if that fails.
    with (
        contextlib.ExitStack() as later,
        staged(Destination(out, STORE, force, reads, for_its_run)) as folder,
    ):
        draft = later.enter_context(drafted(out, _hashed([plan, str(how.shard), versions])))
        encoder = _encoder(sources, reading, how, draft)
        words = encoder.tokenizer
        is_narrow = words and max([words.vocab_size - 1, *words.bos_ids, *words.eos_ids]) < 2**16
        dtype = "uint16" if is_narrow and encoder.kind != "rows" else "uint32"
        _tokenise(reading, encoder, draft, dtype)
        report = _report(sources, reading, how, draft)
        report.announce()
        require(
            how.shard
            or (draft.progress.tokens > 1 and min(draft.progress.part_entries) < len(sources)),
            f"{some_of([x.name for x in sources])} is empty, with nothing to learn or to score.",
        )
        folder.mkdir()
        write_sidecars(folder, words.files if words else {})
        finish(
            draft,
            folder,
            [part.held_out for part in reading.parts],
            encoder.kind,
            dtype=dtype,
            sources=reading.digest(),
            made_by_a_run=for_its_run,
            plan=plan if how.shard else "",
            report=report,
        )
        if how.shard:
            write_list(out.parent, plan, how.shard.count)
    return out


def _is_done(shard: epath.Path, plan: str, reading: Reading) -> bool:
    header = whole_header(shard)
    return header is not None and (header.plan, header.sources) == (plan, reading.digest())


def _hashed(value: Any) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()[:32]


def _plan(reading: Reading, how: Preparation) -> str:
    """The digest of the files' names and sizes, and of the settings."""
    words = how.tokenizer
    template = locate(how.chat_template) if how.chat_template else None
    files = [*sorted(words.files.items())] if words else []
    files += [("", template.read_bytes())] if template and exists(template) else []
    parts = [[part.held_out, [(x.name, x.size) for x in part.files]] for part in reading.parts]
    settings = [None if words else how.vocab_size, repr(how.columns), how.shard and how.shard.count]
    hashes = [(name, hashlib.sha256(content).hexdigest()) for name, content in files]
    return _hashed([parts, settings, hashes])


def _encoder(
    sources: Sequence[Source], reading: Reading, how: Preparation, draft: Draft
) -> Encoder:
    require(
        how.columns == Columns() or any(x.is_a_table for x in reading.files),
        f"--text-column and --columns pick fields of a table, but {reading.files[0].name} is "
        "plain text; save a table as JSON, CSV, Parquet or Arrow.",
    )
    first = next(records_in(reading.files, how.columns), None)
    if first is None:
        names = ", ".join(source.name for source in sources)
        raise InputError(f"The data in {names} is empty; give files with text.")
    kind, tokenizer = kind_of(first[1]), how.tokenizer
    if kind != "rows" and draft.is_resumed:
        tokenizer = tokenizer_in(epath.Path(draft.folder))
    elif kind != "rows":
        tokenizer = how.tokenizer_for(sources)
        write_sidecars(draft.folder, tokenizer.files)
    if tokenizer and kind != "rows":
        warn_about_tokenizer(tokenizer)
    return Encoder(tokenizer, how.columns, kind, first[0])


def _tokenise(reading: Reading, encoder: Encoder, draft: Draft, dtype: str) -> None:
    if draft.is_resumed:
        log.info("Going on from the %s tokens that were written.", f"{draft.progress.tokens:,}")
    waiting = collections.deque[Chunk]()

    def jobs() -> Iterator[tuple[Any, int]]:
        for chunk in reading.chunks(encoder.tokenizer, draft.progress.position):
            waiting.append(chunk)
            yield chunk.units, chunk.piece_size

    results = on_every_core(encoder, jobs())
    with progress("Tokenising", None) as advance, contextlib.closing(results):
        for entries, report in results:
            chunk = waiting.popleft()
            draft.add(entries, chunk.part, dtype)
            draft.reach(chunk.position, report)
            advance(0, f"{draft.progress.tokens:,} tokens")
    if draft.has_committed:
        draft.commit()


def _report(sources: Sequence[Source], reading: Reading, how: Preparation, draft: Draft) -> Report:
    report = Report()
    if how.shard is None or how.shard.number == 0:  # So that the shards' reports add up.
        report.count("files", len(reading.files))
        for source in sources:
            report.add(source.report)
    report.add(draft.progress.report)
    if how.shard is None:
        how.columns.require_used(report, sources[0].name)
    return report
