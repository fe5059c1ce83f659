"""What is learnt of the data before it is tokenised. None of it depends on the container."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence

from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.files import DataFile
from minillm_jax._data.read.listing import Source
from minillm_jax._data.read.records import Ids, Record, record_in, texts_of
from minillm_jax._data.read.tables import read_rows
from minillm_jax._data.report import Report
from minillm_jax._data.text.pieces import LARGEST_PIECE, SMALLEST_PIECE

TOKENIZER_SAMPLE_CHARACTERS = 2**24
MOST_MEASURED = 2**26


def records_in(files: Iterable[DataFile], columns: Columns) -> Iterator[tuple[str, Record]]:
    """With their places. A text file comes a block at a time."""
    for file in files:
        if not file.is_a_table:
            yield from ((file.name, block) for block in file.blocks())
            continue
        for row in read_rows(file):
            if (record := record_in(row, columns, Report())) is not None:
                yield row.where, record


def holds_ids(sources: Sequence[Source], columns: Columns) -> bool:
    records = records_in((file for source in sources for file in source.files), columns)
    return isinstance(next(records, ("", None))[1], Ids)


def tokenizer_sample(records: Iterable[Record]) -> list[str]:
    """All of a little data. Of more, a draw in which every part of every record has one chance."""
    draws, size = random.Random(0), 0
    kept: list[tuple[float, str]] = []
    for text in (text for record in records for text in texts_of(record)):
        for at in range(0, len(text), LARGEST_PIECE):
            heapq.heappush(kept, (draws.random(), piece := text[at : at + LARGEST_PIECE]))
            size += len(piece)
            while size > TOKENIZER_SAMPLE_CHARACTERS:
                size -= len(heapq.heappop(kept)[1])
    return [text for _, text in kept]


def piece_size(files: Sequence[DataFile], columns: Columns, fraction: float) -> int:
    """Small enough that even a short text can spare about the right part for validation."""
    share, size = (fraction or 1) / 4, 0
    for _, record in records_in(files, columns):
        size += len(record.encode()) if isinstance(record, str) else MOST_MEASURED
        if size * share >= LARGEST_PIECE or size >= MOST_MEASURED:
            return LARGEST_PIECE
    return int(max(size * share, SMALLEST_PIECE))
