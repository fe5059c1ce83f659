"""The one repair of earlier runs that needs to know transformers' families."""

import dataclasses
from collections.abc import Callable

from bridge._layouts.config_reader import ConfigReader
from bridge._layouts.hugging_face.family import Family
from bridge._layouts.layout import Config
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import SOURCE_CONFIG, sidecar_json
from minillm_jax._model.config import shortest_pattern


def with_restored_windows(
    snapshot: Snapshot, family_of: Callable[[Config], Family | None]
) -> Snapshot:
    """Before run format 4 a window capped the context, and only the source's config had it."""
    config, source = snapshot.config, sidecar_json(snapshot.sidecars, SOURCE_CONFIG)
    family = family_of(source)
    if config.windows or not family or source.get("sliding_window") != config.context_len:
        return snapshot
    stated, sizes = ConfigReader(SOURCE_CONFIG, source, usual=family._usual()), vars(config)
    windows = shortest_pattern(family.parts[-1].read(stated, sizes).get("windows", ()), 0)
    context = max(config.context_len, source.get("max_position_embeddings", 0))
    restored = dataclasses.replace(config, windows=windows, context_len=context)
    return snapshot.replace(config=restored) if windows else snapshot
