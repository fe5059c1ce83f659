"""The model that an adapter belongs to, told by its weights and its config."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping

import numpy as np

from minillm_jax._base.errors import validated
from minillm_jax._checkpoint.checkpoint import checksum_of
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._io.documents import parse_json
from minillm_jax._model.config import ModelConfig, shared_fields
from minillm_jax._model.config_diff import differing_fields

KEY, CONFIG_KEY = "minillm_base", "minillm_base_config"
"""In the metadata of an adapter's safetensors file, where peft takes no notice of them."""


def metadata_for(weights: Lazy, config: ModelConfig) -> dict[str, str]:
    fields = dataclasses.asdict(shared_fields(config))
    return {KEY: digest_of(weights), CONFIG_KEY: json.dumps(fields)}


def difference_from(metadata: Mapping[str, str], base: Snapshot, where: object) -> str | None:
    if KEY not in metadata:
        return None
    if metadata[KEY] != digest_of(base.weights):
        return "other weights"
    own = validated(ModelConfig, parse_json(metadata.get(CONFIG_KEY, "").encode(), where), where)
    fields = sorted(differing_fields(own, base.config).keys() - {"tie_embeddings"})
    return f"a model with another {' and '.join(fields)}" if fields else None


def digest_of(weights: Lazy) -> str:
    """The same in any dtype that holds the values, and whether or not an equal head is tied."""
    sums = {name: int(checksum_of(x.astype(np.float32).read())) for name, x in weights.items()}
    sums.setdefault("head", sums["embed"])
    return hashlib.sha256(repr(sorted(sums.items())).encode()).hexdigest()[:32]
