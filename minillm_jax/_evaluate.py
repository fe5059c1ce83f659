"""Scoring a model on held-out tokens."""

import math
from typing import NamedTuple

import jax
import numpy as np

from minillm_jax._data.batches import Batch, Sequences, on_devices
from minillm_jax._errors import require
from minillm_jax._model.skeleton import Arrays
from minillm_jax._objective import Objective
from minillm_jax._progress import Advance
from minillm_jax.losses import Scalar


class Score(NamedTuple):
    means: dict[str, float]
    """Of the loss and of its metrics."""
    tokens: int

    @property
    def loss(self) -> float:
        return self.means["loss"]

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss))

    def bits_per_byte(self, n_bytes: int) -> float:
        return self.loss * self.tokens / math.log(2) / n_bytes


class Scorer:
    """Scores all the sequences, or `most` of them that are evenly spread."""

    def __init__(
        self, objective: Objective, sequences: Sequences, batch_size: int, most: int | None = None
    ) -> None:
        self._objective, self._sequences, self._batch_size = objective, sequences, batch_size
        self._count = min(len(sequences), most or len(sequences))
        if objective.mean.counts_rows:  # Such a loss would count a row of padding too.
            self._count = max(self._count // batch_size, 1) * batch_size
        self._compiled = jax.jit(self._one_batch)

    def __call__(self, arrays: Arrays, advance: Advance = lambda amount: None) -> Score:
        size, mesh, results = self._batch_size, self._objective.run.mesh, []
        assert mesh is not None
        for step in range(math.ceil(self._count / size)):
            results.append(self._compiled(arrays, on_devices(self._rows, step, size, mesh)))
            jax.block_until_ready(results[-2:-1])  # One batch ahead, and no more.
            advance(min(size, self._count - step * size))
        counted = [result for result in jax.device_get(results) if result[1] != 0]
        require(counted, "The data has no token to score; it needs two tokens, or an answer.")
        means, counts, tokens = zip(*counted, strict=True)
        weights = np.array(counts, np.float64)
        averages = {
            name: float(np.average([one[name] for one in means], weights=weights))
            for name in means[0]
        }
        return Score(averages, int(np.sum(tokens, dtype=np.float64)))

    def _rows(self, step: int, rows: range) -> Batch:
        first, total = step * self._batch_size, len(self._sequences)
        return self._sequences.batch([(first + row) * total // self._count for row in rows])

    def _one_batch(self, arrays: Arrays, batch: Batch) -> tuple[dict[str, Scalar], Scalar, Scalar]:
        loss, outcome = self._objective(arrays, batch, jax.random.key(0), training=False)
        return {"loss": loss} | outcome.metrics, self._objective.mean.count(batch), batch.mask.sum()
