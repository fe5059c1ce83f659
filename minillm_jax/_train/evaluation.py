"""A stored model scored on a store, laid out on the devices as training would lay it out."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from minillm_jax._data.batches import Batch
from minillm_jax._data.sequences import Sequences
from minillm_jax._data.store import Store
from minillm_jax._data.streaming import BYTE_TOKEN, UNFINISHED
from minillm_jax._errors import require
from minillm_jax._evaluate import Scorer
from minillm_jax._limits import require_on_devices
from minillm_jax._model.config import Precision
from minillm_jax._model.traits import vocab_size
from minillm_jax._objective import Objective
from minillm_jax._progress import progress
from minillm_jax._train.fit import with_checked_kernel
from minillm_jax._train.placement import place
from minillm_jax._train.state import blank_arrays
from minillm_jax._train.trainee import Trainee
from minillm_jax._train.workload import Workload

TOKENS_PER_DEVICE = 4096


def evaluate(
    model: Trainee,
    stores: Sequence[Store],
    name: str,
    seq_len: int,
    batch_size: int | None,
    precision: Precision,
) -> dict[str, float]:
    """On the validation split if there is one, and otherwise on everything."""
    require(batch_size is None or batch_size > 0, f"batch_size is {batch_size}; give 1 or more.")
    devices, skeleton, vocabulary = jax.devices(), model.skeleton, vocab_size(model.module, seq_len)
    splits = [(store.validation or store.train).embedded_in(vocabulary, name) for store in stores]
    require(
        all(split.kind != "pairs" for split in splits),
        f"{name} has chosen and rejected answers, which have no one cross-entropy. Score one kind "
        "with --columns completion=chosen, or messages=chosen.",
    )
    longest = max(max(int(np.diff(split.bounds[:]).max()) - 1 for split in splits), 1)
    pack = any(split.kind == "examples" for split in splits) and model.can_pack
    seq_len = min(seq_len, longest) if model.decoder_config else seq_len
    sources = [Sequences(split, seq_len, whole=True, pack=pack) for split in splits]
    count = sum(map(len, sources))
    rows = batch_size or len(devices) * max(TOKENS_PER_DEVICE // seq_len, 1)
    # Rows of padding cost time but change nothing, so any batch can be made to fit the devices.
    rows = -(-max(min(rows, count), 1) // len(devices)) * len(devices)
    work = Workload(
        config=model.decoder_config,
        parameters=skeleton.parameters,
        batch_size=rows,
        seq_len=seq_len,
        **model.within_reach({"precision": precision}),
    )
    run = (placement := place(work, devices, packed=pack)).run
    parts = run.mesh.size // run.mesh.shape["data"] if run.mesh else 1
    width = model.decoder_config.d_model if model.decoder_config else 1
    require_on_devices(
        4 * skeleton.parameters // parts + 8 * rows * seq_len * width // len(devices),
        f"Scoring {rows:,} x {seq_len:,} tokens with {skeleton.parameters:,} parameters",
        "lower --batch-size or --seq-len",
        jax.local_device_count(),
    )
    arrays = model.first_arrays(blank_arrays(skeleton.slots, run.mesh), seed=0)
    ids = np.zeros((rows, seq_len), np.int32)
    batch = Batch(ids, ids, ids.astype(np.float32), ids if pack else None)
    loss = functools.partial(Objective(skeleton, run), training=False)
    run = with_checked_kernel(
        placement, lambda: jax.eval_shape(loss, arrays, batch, jax.random.key(0))
    ).run
    with progress("Scoring", count) as advance:
        result = Scorer(Objective(skeleton, run), rows)(arrays, sources, advance=advance)
    figures = {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
    if min(n_bytes := list(map(_scored_bytes, stores))) > 0:
        figures["bits_per_byte"] = result.bits_per_byte(sum(n_bytes))
    return figures


def _scored_bytes(store: Store) -> int:
    """0 or less where the text is not known."""
    split, tokenizer = store.validation or store.train, store.tokenizer
    if tokenizer is None or split.kind != "text":
        return split.n_bytes
    n_bytes = split.n_bytes
    if not split.longest:  # Before format 3, the spellings of special tokens were counted.
        blocks = (split.tokens[at : at + 2**20] for at in range(0, len(split.tokens), 2**20))
        n_bytes = min(n_bytes, sum(len(tokenizer.decode(ids).encode()) for ids in blocks))
    # Nothing comes before a text's first token, so it is not scored.
    [first] = split.tokens[:1].tolist()
    text, spelling = tokenizer.decode([first]), tokenizer.backend.id_to_token(first) or ""
    if UNFINISHED not in text:
        return n_bytes - len(text.encode())
    return n_bytes - (1 if BYTE_TOKEN.fullmatch(spelling) else len(spelling))
