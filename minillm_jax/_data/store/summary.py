"""The counts and lengths of a store, as `prepare` and `inspect --data` print them."""

from typing import Any

from minillm_jax._data.store.store import Store


def summary(store: Store) -> dict[str, Any]:
    header, held_out = store.header, store.validation
    facts: dict[str, Any] = {
        "kind": store.train.kind,
        "train_tokens": len(store.train.tokens),
        "validation_tokens": len(held_out.tokens) if held_out else 0,
        "vocab_size": store.tokenizer and store.tokenizer.vocab_size,
    }
    if header is None:
        return facts
    counts = header.report.counts
    kept = counts.get("records", 0) - sum(
        n for what, n in counts.items() if what.startswith("skip")
    )
    if header.longest and kept:
        mean = round((facts["train_tokens"] + facts["validation_tokens"]) / kept)
        facts["record_tokens"] = {"least": header.shortest, "mean": mean, "most": header.longest}
    return facts | header.report.facts()
