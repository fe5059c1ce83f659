"""From whatever `--data` names to a token store."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from etils import epath

from minillm_jax._copies import local_copy, require_complete
from minillm_jax._data.encode import OVERLAP, encode_rows, encode_texts
from minillm_jax._data.files import digest, find_files
from minillm_jax._data.records import kind_of, read_records, texts_of
from minillm_jax._data.store import (
    CHECKED,
    CHECKSUMS,
    HEADER,
    Entries,
    Store,
    open_nanogpt,
    open_store,
    read_header,
    write_store,
)
from minillm_jax._data.tokenizer import COMPANION_NAMES, Tokenizer
from minillm_jax._destination import Destination, Output
from minillm_jax._errors import InputError, log, require
from minillm_jax._files import PathLike, exists, locate
from minillm_jax._progress import progress
from minillm_jax._staging import staged

TOKENIZER_SAMPLE_BYTES = 2**24
LARGEST_PIECE = 2**15


@dataclass(frozen=True, kw_only=True)
class Preparation:
    tokenizer: Tokenizer | None = None
    vocab_size: int | None = None
    """Of the tokenizer to train when there is none. None forbids training one."""
    text_column: str | None = None
    chat_template: str | None = None
    validation_fraction: float = 0.0

    def __post_init__(self) -> None:
        require(
            0 <= self.validation_fraction < 1,
            f"validation_fraction is {self.validation_fraction}; choose 0 or more, and below 1.",
        )


def open_prepared(sources: Sequence[str]) -> Store | None:
    """The store or the nanoGPT files that `sources` names, if they are tokens already."""
    for source in sources:
        path = locate(source)
        require_complete(path)
        if exists(path / HEADER):
            store = open_store(local_copy(path))
        elif path.suffix == ".bin" and exists(path):
            store = open_nanogpt(local_copy(path), None)
        elif exists(path / "train.bin"):
            validation = local_copy(path / "val.bin") if exists(path / "val.bin") else None
            store = open_nanogpt(local_copy(path / "train.bin"), validation)
        else:
            continue
        require(len(sources) == 1, f"{source} holds prepared tokens, so it must be given alone.")
        return store
    return None


def _is_store(folder: epath.Path) -> bool:
    try:
        return bool(read_header(folder))
    except (InputError, FileNotFoundError, NotADirectoryError):
        return False


STORE = Output(
    noun="store",
    is_one=_is_store,
    could_write=lambda _, name: name in (HEADER, CHECKSUMS, *CHECKED, *COMPANION_NAMES),
)


def prepare(
    sources: Sequence[str],
    out: epath.Path,
    how: Preparation,
    *,
    force: bool = False,
    also_reads: Sequence[PathLike | None] = (),
    for_its_run: bool = False,
) -> None:
    files = find_files(sources)
    reads = [*sources, *files, *filter(None, (how.chat_template, *also_reads))]
    size = sum(file.stat().st_size for file in files)
    with staged(Destination(out, STORE, force, reads, for_its_run)) as folder:
        records = read_records(files, how.text_column)
        first = next(records, None)
        if first is None or not size:
            raise InputError(f"The data in {', '.join(sources)} is empty; give files with text.")
        kind, tokenizer = kind_of(first[1]), how.tokenizer
        records = itertools.chain([first], records)
        if kind == "rows":
            batches = encode_rows(records)
        else:
            tokenizer = tokenizer or _train_tokenizer(files, size, how)
            tokenizer = tokenizer.with_chat_template(how.chat_template)
            # Small enough that even a short file can spare about the right part for validation.
            piece = size * (how.validation_fraction or 1) / 4
            batches = encode_texts(
                records, tokenizer, int(min(max(piece, 4 * OVERLAP), LARGEST_PIECE))
            )
        write_store(
            folder,
            kind,
            _shown(batches),
            tokenizer,
            how.validation_fraction,
            digest(files),
            for_its_run,
        )


def _train_tokenizer(files: Sequence[Path], size: int, how: Preparation) -> Tokenizer:
    if how.vocab_size is None:
        raise InputError("The model has no tokenizer to read text with; name one with --tokenizer.")
    log.info("Training a tokenizer of up to %d tokens.", how.vocab_size)

    def sample() -> Iterator[str]:
        """Evenly spread over the files, and bounded even when they are compressed."""
        stride, left = math.ceil(size / TOKENIZER_SAMPLE_BYTES), 2 * TOKENIZER_SAMPLE_BYTES
        texts = (
            text for _, record in read_records(files, how.text_column) for text in texts_of(record)
        )
        for text in itertools.islice(texts, 0, None, stride):
            yield from (text[at : at + LARGEST_PIECE] for at in range(0, len(text), LARGEST_PIECE))
            if (left := left - len(text)) < 0:
                return

    return Tokenizer.train(sample(), how.vocab_size)


def _shown(batches: Iterator[Entries]) -> Iterator[Entries]:
    tokens = 0
    with progress("Tokenising", None) as advance:
        for batch in batches:
            tokens += len(batch.tokens)
            advance(0, f"{tokens:,} tokens")
            yield batch
