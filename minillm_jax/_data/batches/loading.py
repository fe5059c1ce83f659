"""Batches of sequences. From a bucket, their rows are fetched together and ahead of the step."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from minillm_jax._data.batches.batch import Batch, BatchSource
from minillm_jax._data.batches.mixture import Picker
from minillm_jax._data.batches.sequences import Sequences, Stretch

STEPS_AHEAD = 8
REQUESTS_AT_ONCE = 64


def batches_of(
    sources: Sequence[Sequences], pick: Picker, batch_size: int, steps: int | None = None
) -> BatchSource:
    """Nothing is read for a step from `steps` on."""
    seq_len, packed = sources[0].seq_len, any(source.packed for source in sources)

    def reads(step: int, rows: range) -> list[Callable[[], list[Stretch]]]:
        picks = pick([step * batch_size + row for row in rows])
        return [functools.partial(sources[source].__getitem__, index) for source, index in picks]

    if not any(source.split.is_remote for source in sources):
        return lambda step, rows: _batch([read() for read in reads(step, rows)], seq_len, packed)
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    under_way: dict[tuple[int, range], list[Future[list[Stretch]]]] = {}

    def fetched(step: int, rows: range) -> Batch:
        last = step + STEPS_AHEAD if steps is None else min(step + STEPS_AHEAD, steps - 1)
        for later in range(step, max(step, last) + 1):
            if (later, rows) not in under_way:
                under_way[later, rows] = list(map(pool.submit, reads(later, rows)))
        return _batch([row.result() for row in under_way.pop((step, rows))], seq_len, packed)

    return fetched


def _batch(rows: Sequence[Sequence[Stretch]], seq_len: int, packed: bool) -> Batch:
    shape = (len(rows), seq_len)
    tokens, targets, segments = (np.zeros(shape, np.int32) for _ in range(3))
    mask = np.zeros(shape, np.float32)
    for row, stretches in enumerate(rows):
        at = 0
        for segment, (ids, learnt) in enumerate(stretches, 1):
            place = (row, slice(at, at := at + len(ids) - 1))
            tokens[place], targets[place], segments[place] = ids[:-1], ids[1:], segment
            mask[place] = 1 if learnt is None else learnt[1:]
    return Batch(tokens, targets, mask, segments if packed else None)
