"""The model that an adapter belongs to, told by its weights."""

import hashlib

import numpy as np

from minillm_jax._storage.checkpoint import checksum_of
from minillm_jax._storage.lazy_array import Lazy

KEY = "minillm_base"
"""In the metadata of an adapter's safetensors file, where peft takes no notice of it."""


def digest_of(weights: Lazy) -> str:
    """The same in any dtype that holds the values, and whether or not an equal head is tied."""
    sums = {name: int(checksum_of(x.astype(np.float32).read())) for name, x in weights.items()}
    sums.setdefault("head", sums["embed"])
    return hashlib.sha256(repr(sorted(sums.items())).encode()).hexdigest()[:32]
