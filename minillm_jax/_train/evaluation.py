"""A stored model scored on a store, laid out on the devices as training would lay it out."""

import jax
import numpy as np

from minillm_jax._data.batches import Sequences
from minillm_jax._data.store import Store
from minillm_jax._evaluate import score
from minillm_jax._model.config import Precision
from minillm_jax._progress import progress
from minillm_jax._storage.snapshot import Snapshot
from minillm_jax._train.placement import place
from minillm_jax._train.resolve import resolve
from minillm_jax._train.step import weight_shardings

TOKENS_PER_DEVICE = 4096


def evaluate(
    snapshot: Snapshot,
    store: Store,
    seq_len: int | None,
    batch_size: int | None,
    precision: Precision,
) -> dict[str, float]:
    """On the validation split if there is one, and otherwise on everything."""
    split, config, devices = store.validation or store.train, snapshot.config, jax.devices()
    asked = {"seq_len": seq_len, "batch_size": batch_size, "precision": precision}
    given = {name: value for name, value in asked.items() if value is not None}
    longest = max(int(np.diff(split.bounds).max()) - 1, 1)
    sequences = Sequences(split, min(resolve(given, config).seq_len, longest), whole=True)
    rows = batch_size or len(devices) * max(TOKENS_PER_DEVICE // sequences.seq_len, 1)
    # Rows of padding cost time but change nothing, so any batch can be made to fit the devices.
    rows = -(-max(min(rows, len(sequences)), 1) // len(devices)) * len(devices)
    plan, _ = place(resolve(given | {"batch_size": rows}, config), devices, packed=sequences.packed)
    assert plan.run.mesh is not None
    shardings = weight_shardings(config, plan.run.mesh)
    weights = {
        name: weight.to_devices(shardings[name]) for name, weight in snapshot.weights.items()
    }
    with progress("Scoring", len(sequences)) as advance:
        result = score(config, weights, sequences, rows, plan.run, advance=advance)
    figures = {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
    if split.n_bytes and store.tokenizer:
        # Nothing comes before a text's first token, so it is not scored and its bytes do not count.
        unscored = store.tokenizer.decode(split.tokens[:1]) if split.kind == "text" else ""
        if (n_bytes := split.n_bytes - len(unscored.encode())) > 0:
            figures["bits_per_byte"] = result.bits_per_byte(n_bytes)
    return figures
