"""A stored model scored on a store, laid out on the devices as training would lay it out."""

import jax
import numpy as np

from minillm_jax._data.batches import Sequences
from minillm_jax._data.store import Store
from minillm_jax._errors import require
from minillm_jax._evaluate import Scorer
from minillm_jax._limits import require_on_devices
from minillm_jax._model.config import Precision
from minillm_jax._objective import Objective
from minillm_jax._progress import progress
from minillm_jax._train.placement import Workload, place
from minillm_jax._train.state import blank_arrays
from minillm_jax._train.trainee import Trainee

TOKENS_PER_DEVICE = 4096


def evaluate(
    model: Trainee, store: Store, seq_len: int, batch_size: int | None, precision: Precision
) -> dict[str, float]:
    """On the validation split if there is one, and otherwise on everything."""
    require(batch_size is None or batch_size > 0, f"batch_size is {batch_size}; give 1 or more.")
    split, devices, skeleton = store.validation or store.train, jax.devices(), model.skeleton
    longest = max(int(np.diff(split.bounds).max()) - 1, 1)
    pack = split.kind == "examples" and model.can_pack
    seq_len = min(seq_len, longest) if model.decoder_config else seq_len
    sequences = Sequences(split, seq_len, whole=True, pack=pack)
    rows = batch_size or len(devices) * max(TOKENS_PER_DEVICE // seq_len, 1)
    # Rows of padding cost time but change nothing, so any batch can be made to fit the devices.
    rows = -(-max(min(rows, len(sequences)), 1) // len(devices)) * len(devices)
    work = Workload(
        config=model.decoder_config,
        parameters=skeleton.parameters,
        batch_size=rows,
        seq_len=seq_len,
        **model.within_reach({"precision": precision}),
    )
    run = place(work, devices, packed=pack).run
    parts = run.mesh.size // run.mesh.shape["data"] if run.mesh else 1
    width = model.decoder_config.d_model if model.decoder_config else 1
    require_on_devices(
        4 * skeleton.parameters // parts + 8 * rows * seq_len * width // len(devices),
        f"Scoring {rows:,} x {seq_len:,} tokens with {skeleton.parameters:,} parameters",
        "lower --batch-size or --seq-len",
        jax.local_device_count(),
    )
    arrays = model.first_arrays(blank_arrays(skeleton.slots, run.mesh), seed=0)
    with progress("Scoring", len(sequences)) as advance:
        result = Scorer(Objective(skeleton, run), sequences, rows)(arrays, advance)
    figures = {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
    if split.n_bytes and store.tokenizer:
        # Nothing comes before a text's first token, so it is not scored and its bytes do not count.
        unscored = store.tokenizer.decode(split.tokens[:1]) if split.kind == "text" else ""
        if (n_bytes := split.n_bytes - len(unscored.encode())) > 0:
            figures["bits_per_byte"] = result.bits_per_byte(n_bytes)
    return figures
