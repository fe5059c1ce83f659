"""The files of a store, or of one shard, as chunks for the cores to tokenise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from minillm_jax._data.read.fields import Columns
from minillm_jax._data.read.files import DataFile, digest
from minillm_jax._data.read.listing import Source
from minillm_jax._data.read.sample import piece_size
from minillm_jax._data.read.tables import Row, read_rows
from minillm_jax._data.store.finishing import FEW
from minillm_jax._data.store.shards import Shard
from minillm_jax._data.text.pieces import OVERLAP, Piece, cut
from minillm_jax._data.text.tokenizer import Tokenizer

CHUNK_CHARACTERS = 2**18


class Part(NamedTuple):
    files: list[DataFile]
    held_out: float
    """The share at its end."""


class Stretch(NamedTuple):
    file: DataFile
    part: int
    share: tuple[Fraction, Fraction]
    """Where it starts and ends, as shares of the file's rows or pieces."""


class Chunk(NamedTuple):
    units: list[Row | Piece]
    piece_size: int
    part: int
    position: tuple[int, int]
    """After it: how many stretches are done, and how many units of the next."""


class Reading:
    def __init__(
        self, sources: Sequence[Source], fraction: float, columns: Columns, shard: Shard | None
    ) -> None:
        self.parts = [Part(x.files, 0 if x.validation else fraction) for x in sources]
        self.parts += [Part(x.validation, 1) for x in sources if x.validation]
        self.files = [file for part in self.parts for file in part.files]
        self._columns, self._fraction, self._piece_sizes = columns, fraction, dict[int, int]()
        self.stretches, before, total = [], 0, sum(file.size + 1 for file in self.files)
        for number, part in enumerate(self.parts):
            for file in part.files:
                share = (shard or Shard(0, 1)).share_of(before, file.size + 1, total)
                self.stretches += [Stretch(file, number, share)] if share[0] < share[1] else []
                before += file.size + 1

    def digest(self) -> str:
        return digest(stretch.file.path for stretch in self.stretches)

    def chunks(self, tokenizer: Tokenizer | None, start: tuple[int, int]) -> Iterator[Chunk]:
        units: list[Row | Piece] = []
        size = 0
        for number, stretch in itertools.islice(enumerate(self.stretches), start[0], None):
            done, piece = start[1] * (number == start[0]), self._piece_size(stretch.part)
            for unit in itertools.islice(_units(stretch, tokenizer, piece), done, None):
                units.append(unit)
                done, size = done + 1, size + unit.size + OVERLAP  # An empty one takes memory too.
                if size >= CHUNK_CHARACTERS:
                    yield Chunk(units, piece, stretch.part, (number, done))
                    units, size = [], 0
            if [x.part for x in self.stretches[number + 1 : number + 2]] != [stretch.part]:
                yield Chunk(units, piece, stretch.part, (number + 1, 0))
                units, size = [], 0

    def _piece_size(self, part: int) -> int:
        """Many parts, as from a shell's pattern, are measured together."""
        key = part if len(self.parts) <= FEW else -1
        if key not in self._piece_sizes:
            files = self.files if key < 0 else self.parts[part].files
            self._piece_sizes[key] = piece_size(files, self._columns, self._fraction)
        return self._piece_sizes[key]


def _units(stretch: Stretch, tokenizer: Tokenizer | None, size: int) -> Iterator[Row | Piece]:
    def all_of(file: DataFile) -> Iterator[Row | Piece]:
        if file.is_a_table:
            return read_rows(file)
        if tokenizer is None:  # The data began with ids, so this is refused for its kind.
            return (Piece(file.name, block) for block in file.blocks())
        return cut(file.name, file.blocks(), tokenizer, size)

    if stretch.share == (0, 1):
        return all_of(stretch.file)
    count = sum(1 for _ in all_of(stretch.file))
    return itertools.islice(all_of(stretch.file), *(math.floor(x * count) for x in stretch.share))
