"""Scoring a model on held-out tokens."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from minillm_jax._data.batches import Batch, Sequences, on_devices
from minillm_jax._errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder, head, hidden_states
from minillm_jax._model.execution import Execution
from minillm_jax._model.loss import cross_entropy
from minillm_jax._model.weights import Weights
from minillm_jax._progress import Advance


class Score(NamedTuple):
    nats: float
    tokens: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.loss))

    def bits_per_byte(self, n_bytes: int) -> float:
        return self.nats / math.log(2) / n_bytes


def score(
    config: ModelConfig,
    weights: Weights,
    sequences: Sequences,
    batch_size: int,
    run: Execution,
    *,
    most_sequences: int | None = None,
    advance: Advance = lambda amount: None,
) -> Score:
    """Over all the sequences, or over `most_sequences` of them that are evenly spread."""
    assert run.mesh is not None
    count = min(len(sequences), most_sequences or len(sequences))

    def in_order(step: int, rows: range) -> Batch:
        return sequences.batch(
            [(step * batch_size + row) * len(sequences) // count for row in rows]
        )

    totals = []
    for step in range(math.ceil(count / batch_size)):
        totals.append(
            _totals(weights, on_devices(in_order, step, batch_size, run.mesh), config, run)
        )
        jax.block_until_ready(totals[-2:-1])  # One batch ahead, and no more.
        advance(min(batch_size, count - step * batch_size))
    nats, tokens = np.array(jax.device_get(totals), np.float64).reshape(-1, 2).sum(0)
    require(tokens, "The data has no token to score; it needs two tokens, or an answer.")
    return Score(float(nats), int(tokens))


@jax.jit(static_argnames=("config", "run"))
def _totals(
    weights: Weights, batch: Batch, config: ModelConfig, run: Execution
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    model = Decoder(config, weights=weights)
    hidden = hidden_states(model, batch.tokens, run, segments=batch.segments)
    return cross_entropy(run, hidden, head(model), batch.targets, batch.mask), batch.mask.sum()
