"""Scoring a model on held-out tokens."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from minillm_jax._base.errors import require
from minillm_jax._base.progress import Advance
from minillm_jax._data.batches.batch import Batch, on_devices
from minillm_jax._data.batches.loading import batches_of
from minillm_jax._data.batches.mixture import Pick, Picker, in_groups, picker
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._model.skeleton import Arrays
from minillm_jax._train.objective import Objective
from minillm_jax.losses import Scalar


class Score(NamedTuple):
    means: dict[str, float]
    """The mean of the loss, and of each of its metrics."""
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


class HeldOut(NamedTuple):
    name: str
    sequences: list[Sequences]
    weight: float = 1
    """Its weight in the run's one validation loss."""


def evenly_spread(
    sources: Sequence[Sequences], most: int, may_repeat: bool = False
) -> tuple[Picker, int]:
    """Picks some of the sequences and then padding, and says how many. Pairs stay whole."""
    group = sources[0].group if sources else 1
    counts = [len(source) // group for source in sources]
    total, in_order, count = sum(counts), picker(counts), math.ceil(most / group)
    count = count if may_repeat else min(count, total)

    def spread(places: Sequence[int]) -> list[Pick]:
        picks = in_order([place * total // count for place in places if place < count])
        return picks + [(0, counts[0])] * (len(places) - len(picks))

    return in_groups(spread, group), count * group


class Scorer:
    def __init__(self, objective: Objective, batch_size: int) -> None:
        self._objective, self._batch_size = objective, batch_size
        self._compiled = jax.jit(self._one_batch)

    def __call__(
        self,
        arrays: Arrays,
        sources: Sequence[Sequences],
        most: int | None = None,
        advance: Advance = lambda amount: None,
    ) -> Score:
        """Scores all the sequences, or `most` of them that are evenly spread."""
        size, mesh, results = self._batch_size, self._objective.execution.mesh, []
        assert mesh is not None
        total = sum(map(len, sources))
        count = min(total, most or total)
        if self._objective.mean.counts_rows:  # Such a loss would count a row of padding too.
            count = max(count // size, 1) * size
        spread, count = evenly_spread(sources, count, may_repeat=True)
        steps = math.ceil(count / size) if total else 0
        batches = batches_of(sources, spread, size, steps)
        for step in range(steps):
            results.append(self._compiled(arrays, on_devices(batches, step, size, mesh)))
            jax.block_until_ready(results[-2:-1])  # One batch ahead, and no more.
            advance(min(size, count - step * size))
        counted = [result for result in jax.device_get(results) if result[1] != 0]
        require(counted, "The data has no token to score; it needs two tokens, or an answer.")
        means, counts, tokens = zip(*counted, strict=True)
        weights = np.array(counts, np.float64)
        averages = {
            name: float(np.average([one[name] for one in means], weights=weights))
            for name in means[0]
        }
        return Score(averages, int(np.sum(tokens, dtype=np.float64)))

    def loss_of(self, arrays: Arrays, batch: Batch) -> float:
        return float(self._compiled(arrays, batch)[0]["loss"])

    def _one_batch(self, arrays: Arrays, batch: Batch) -> tuple[dict[str, Scalar], Scalar, Scalar]:
        loss, outcome = self._objective(arrays, batch, jax.random.key(0), training=False)
        return {"loss": loss} | outcome.metrics, self._objective.mean.count(batch), batch.mask.sum()


def validation_metrics(
    scorer: Scorer, sets: Sequence[HeldOut], arrays: Arrays, most: int
) -> dict[str, float]:
    """A run's validation loss, and that of each of its sets."""
    means = [scorer(arrays, held_out.sequences, most).means for held_out in sets]
    weights = [x.weight for x in sets] if any(x.weight for x in sets) else None
    metrics = {
        f"val_{name}": float(np.average([one[name] for one in means], weights=weights))
        for name in means[0]
    }
    each = {f"val_loss/{x.name}": one["loss"] for x, one in zip(sets, means, strict=True) if x.name}
    return metrics | each
