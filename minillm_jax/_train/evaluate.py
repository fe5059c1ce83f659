"""A stored model scored on a store, laid out on the devices as training would lay it out."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from minillm_jax._base.errors import require
from minillm_jax._base.limits import require_on_devices
from minillm_jax._base.progress import progress
from minillm_jax._base.types import Precision
from minillm_jax._data.batches.batch import Batch
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store.migrations import text_bytes
from minillm_jax._data.store.store import Store
from minillm_jax._data.text.detokenize import BYTE_TOKEN, UNFINISHED
from minillm_jax._model.traits import vocab_size
from minillm_jax._train.devices.autotune import with_checked_kernel
from minillm_jax._train.devices.placement import place
from minillm_jax._train.objective import Objective
from minillm_jax._train.scoring import Scorer
from minillm_jax._train.setup.job import Job
from minillm_jax._train.state import blank_arrays
from minillm_jax._train.trainee import Trainee

TOKENS_PER_DEVICE = 4096


def evaluate(
    model: Trainee,
    stores: Sequence[Store],
    name: str,
    seq_len: int,
    batch_size: int | None,
    precision: Precision,
    eos: int | None = None,
) -> dict[str, float]:
    """Scores the validation split if there is one, and otherwise everything.

    With an `eos`, documents do not attend to each other.
    """
    require(batch_size is None or batch_size > 0, f"batch_size is {batch_size}; give 1 or more.")
    devices, skeleton, vocabulary = jax.devices(), model.skeleton, vocab_size(model.module, seq_len)
    splits = [(store.validation or store.train).embedded_in(vocabulary, name) for store in stores]
    require(
        all(split.kind != "pairs" for split in splits),
        f"{name} has chosen and rejected answers, which have no one cross-entropy. Score one kind "
        "with --columns completion=chosen, or messages=chosen.",
    )
    longest = max(max(int(np.diff(split.bounds[:]).max()) - 1 for split in splits), 1)
    pack = eos is not None or (any(x.kind == "examples" for x in splits) and model.can_pack)
    seq_len = min(seq_len, longest) if model.decoder_config else seq_len
    sources = [Sequences(split, seq_len, whole=True, pack=pack, eos=eos) for split in splits]
    count = sum(map(len, sources))
    rows = batch_size or len(devices) * max(TOKENS_PER_DEVICE // seq_len, 1)
    # Rows of padding cost time but change nothing, so any batch can be made to fit the devices.
    rows = -(-max(min(rows, count), 1) // len(devices)) * len(devices)
    settings = {"precision": precision, "batch_size": rows, "seq_len": seq_len}
    execution = place(Job(settings=model.within_reach(settings), base=model), devices, packed=pack)
    parts = execution.mesh_shape.fsdp * execution.mesh_shape.tensor
    width = model.decoder_config.d_model if model.decoder_config else 1
    require_on_devices(
        4 * skeleton.parameters // parts + 8 * rows * seq_len * width // len(devices),
        f"Scoring {rows:,} x {seq_len:,} tokens with {skeleton.parameters:,} parameters",
        "lower --batch-size or --seq-len",
        jax.local_device_count(),
    )
    arrays = model.first_arrays(blank_arrays(skeleton.slots, execution.mesh))
    ids = np.zeros((rows, seq_len), np.int32)
    batch = Batch(ids, ids, ids.astype(np.float32), ids if pack else None)
    loss = functools.partial(Objective(skeleton, execution), training=False)
    execution = with_checked_kernel(
        execution, lambda: jax.eval_shape(loss, arrays, batch, jax.random.key(0))
    )
    with progress("Scoring", count) as advance:
        result = Scorer(Objective(skeleton, execution), rows)(arrays, sources, advance=advance)
    figures = {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
    if min(n_bytes := list(map(_scored_bytes, stores))) > 0:
        figures["bits_per_byte"] = result.bits_per_byte(sum(n_bytes))
    return figures


def _scored_bytes(store: Store) -> int:
    """The bytes of text that are scored. 0 or less where the text is not known."""
    split, tokenizer = store.validation or store.train, store.tokenizer
    if tokenizer is None or split.kind != "text":
        return split.n_bytes
    n_bytes = text_bytes(split.n_bytes, split.longest, split.tokens, tokenizer)
    # Nothing comes before a text's first token, so it is not scored.
    [first] = split.tokens[:1].tolist()
    text, spelling = tokenizer.decode([first]), tokenizer.backend.id_to_token(first) or ""
    if UNFINISHED not in text:
        return n_bytes - len(text.encode())
    return n_bytes - (1 if BYTE_TOKEN.fullmatch(spelling) else len(spelling))
