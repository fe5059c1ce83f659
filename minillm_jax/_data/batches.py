"""A split cut into sequences, and batches of them as a pure function of seed and step."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from minillm_jax._data.order import SHUFFLE_VERSION, shuffled_order
from minillm_jax._data.store import Split
from minillm_jax._errors import log, require
from minillm_jax._sharding import sharding

Span = tuple[int, int]
"""A stretch of tokens. All but its last are inputs, and all but its first are targets."""


class Batch(NamedTuple):
    tokens: Int[Array | np.ndarray, "batch time"]
    targets: Int[Array | np.ndarray, "batch time"]
    mask: Float[Array | np.ndarray, "batch time"]
    """The weight of each target in the loss: 0 on padding and on what is not to be learnt."""
    segments: Int[Array | np.ndarray, "batch time"] | None = None
    """Which packed example each position belongs to."""
    key: PRNGKeyArray | None = None
    """For a loss's own random draws. It follows from the seed, the step and the microbatch."""


BatchSource = Callable[[int, range], Batch]
"""Gives some rows of the batch for a step, counted from 0."""


class Sequences:
    """For training, text drops its last short window, and what is too long is truncated.

    With `whole`, for scoring, every target is in exactly one sequence.
    """

    def __init__(
        self, split: Split, seq_len: int, *, whole: bool = False, pack: bool = True
    ) -> None:
        self.split, self.seq_len = split, seq_len
        self.packed = pack and split.kind == "examples"
        self._rows: Sequence[Sequence[Span]] | np.ndarray = ()
        if split.kind == "text":
            self._count = (len(split.tokens) - 1 + whole * (seq_len - 1)) // seq_len
        else:
            spans = _windows(split.bounds, seq_len) if whole else _truncated(split, seq_len)
            self._rows = _pack(spans.tolist(), seq_len) if self.packed else spans[:, None]
            self._count = len(self._rows)

    def __len__(self) -> int:
        return self._count

    def batch(self, indices: Sequence[int]) -> Batch:
        """An index past the end gives a row of padding."""
        shape = (len(indices), self.seq_len)
        tokens, targets, segments = (np.zeros(shape, np.int32) for _ in range(3))
        mask = np.zeros(shape, np.float32)
        for row, index in enumerate(indices):
            at = 0
            for segment, (start, end) in enumerate(self._spans(index), 1):
                place = (row, slice(at, at := at + end - start - 1))
                self.split.check(start, end)
                ids = self.split.tokens[start:end]
                tokens[place], targets[place], segments[place] = ids[:-1], ids[1:], segment
                mask[place] = 1 if self.split.mask is None else self.split.mask[start + 1 : end]
        return Batch(tokens, targets, mask, segments if self.packed else None)

    def _spans(self, index: int) -> Iterable[Span]:
        if index >= len(self):
            return []
        if self.split.kind != "text":
            return self._rows[index]
        start = index * self.seq_len
        return [(start, min(start + self.seq_len + 1, len(self.split.tokens)))]


def shuffled(
    sequences: Sequences, batch_size: int, seed: int, version: int = SHUFFLE_VERSION
) -> BatchSource:
    """Every epoch visits each sequence once, in an order of its own."""
    require(
        len(sequences),
        f"The data has {len(sequences.split.tokens):,} tokens to train on, which make no sequence "
        f"of {sequences.seq_len} with something to learn; give more data, or another --seq-len.",
    )
    order = shuffled_order(len(sequences), seed, version)
    return lambda step, rows: sequences.batch(order([step * batch_size + row for row in rows]))


def on_devices(source: BatchSource, step: int, batch_size: int, mesh: Mesh) -> Batch:
    """This host reads only the rows that its own devices hold."""
    layout = sharding(mesh, "batch")
    wanted = layout.addressable_devices_indices_map((batch_size,))
    rows = {device: range(batch_size)[index[0]] for device, index in wanted.items() if index}
    parts = {part: source(step, part) for part in set(rows.values())}

    def assemble(*pieces: np.ndarray) -> Any:
        placed = [jax.device_put(piece, device) for piece, device in zip(pieces, rows, strict=True)]
        shape = (batch_size, pieces[0].shape[1])
        return jax.make_array_from_single_device_arrays(shape, layout, placed)

    return jax.tree.map(assemble, *(parts[part] for part in rows.values()))


def _windows(bounds: np.ndarray, seq_len: int) -> Int[np.ndarray, "spans 2"]:
    if long := int((np.diff(bounds) > seq_len + 1).sum()):
        log.warning(
            "%d of the records to score are longer than %d tokens, and are read in windows that do "
            "not see each other; see --seq-len.",
            *(long, seq_len),
        )
    spans = [
        (at, min(at + seq_len + 1, end))
        for start, end in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
        for at in range(start, end - 1, seq_len)
    ]
    return np.array(spans, np.int64).reshape(-1, 2)


def _truncated(split: Split, seq_len: int) -> Int[np.ndarray, "spans 2"]:
    starts, ends = split.bounds[:-1], split.bounds[1:]
    spans = np.stack([starts, np.minimum(ends, starts + seq_len + 1)], axis=1)
    useful = spans[:, 1] - starts > 1
    if (mask := split.mask) is not None:
        useful = np.array([mask[start + 1 : end].any() for start, end in spans.tolist()])
    truncated, useless = int((spans[:, 1] < ends).sum()), int((~useful).sum())
    (log.warning if truncated or useless else log.info)(
        "Of %d %s, %d were truncated to %d tokens, and %d had nothing to train on.",
        *(len(spans), split.kind, truncated, seq_len, useless),
    )
    return spans[useful]


def _pack(spans: list[Span], seq_len: int) -> list[list[Span]]:
    """Longest first, each goes into the fullest row that has room for it."""
    rows: list[list[Span]] = []
    rooms: list[int] = []
    with_room: dict[int, list[list[Span]]] = defaultdict(list)
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        size = end - start - 1
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            rows.append([])
            room, row = seq_len, rows[-1]
        else:
            room, row = rooms[at], with_room[rooms[at]].pop()
            if not with_room[room]:
                del rooms[at]
        row.append((start, end))
        if not with_room[room - size]:
            bisect.insort(rooms, room - size)
        with_room[room - size].append(row)
    return rows
