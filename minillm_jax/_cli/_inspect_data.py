"""`minillm inspect --data`."""

import json
import tempfile
from collections.abc import Sequence
from typing import Any

from minillm_jax._base.errors import log, some_of
from minillm_jax._base.types import TokenDtype
from minillm_jax._cli._common import show
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.batches.view import LEGEND, runs_of, shown
from minillm_jax._data.store.prepare import Preparation, prepare
from minillm_jax._data.store.prepared import all_prepared
from minillm_jax._data.store.store import Store, open_store
from minillm_jax._data.store.summary import summary
from minillm_jax._data.store.token_width import Width
from minillm_jax._io.paths import locate

LONGEST_RUN = 600


def inspect_data(
    data: Sequence[str],
    how: Preparation,
    rows: int | None,
    seq_len: int,
    count: int,
    as_json: bool,
    token_dtype: TokenDtype | None,
) -> None:
    """`rows` is the size of the model's vocabulary, if there is a model."""
    with tempfile.TemporaryDirectory() as scratch:
        width = Width(how.tokenizer.vocab_size if how.tokenizer else rows or 0, token_dtype)
        stores = all_prepared(data, how.fraction, width)
        for store in stores:
            if store.header:
                store.header.report.announce()
        if stores and how.columns != Preparation().columns:
            log.warning("The data is tokens already, so columns can have no effect.")
        if not stores:
            stores = [open_store(prepare(how.list_sources(data), locate(scratch) / "tokens", how))]
        for store in stores:
            store.require_tokenizer(how.tokenizer, {}, is_trained=rows is not None)
            store.require_fits(rows or 2**32, how.tokenizer, how.chat_template, some_of(data))
            _show(store, how, seq_len, count, as_json)


def _show(store: Store, how: Preparation, seq_len: int, count: int, as_json: bool) -> None:
    sequences, tokenizer = Sequences(store.train, seq_len), store.tokenizer or how.tokenizer
    facts: dict[str, Any] = summary(store) | {"seq_len": seq_len, "sequences": len(sequences)}
    facts |= sequences.losses | {"vocab_size": tokenizer and tokenizer.vocab_size}
    if store.train.kind == "text" and not len(sequences):  # It is too short to train on.
        sequences = Sequences(store.train, seq_len, whole=True)
    size, groups = sequences.group, len(sequences) // sequences.group
    starts = (x * groups // min(count, groups) * size for x in range(min(count, groups)))
    chosen = {at: [x for row in range(at, at + size) for x in sequences[row]] for at in starts}
    if as_json:
        facts |= {"skipped_files": store.header.report.skipped} if store.header else {}
        facts["shown"] = [
            [
                {
                    "ids": x.ids.tolist(),
                    "runs": [{"text": a, "learnt": b} for a, b in runs_of(x, tokenizer)],
                }
                for x in stretches
            ]
            for stretches in chosen.values()
        ]
        print(json.dumps(facts))
        return
    show(facts, as_json=False)
    for at, stretches in chosen.items():
        print(f"\nSequence {at:,}; {LEGEND}:\n{shown(stretches[:8], tokenizer, LONGEST_RUN)}")
        if len(stretches) > 8:
            print(f"and {len(stretches) - 8:,} more examples")
