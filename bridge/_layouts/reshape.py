"""Changes of shape that keep a model's function, for layouts that can hold only some shapes."""

import dataclasses
import functools
import re

import numpy as np

from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._model.config import ModelConfig, layer_windows
from minillm_jax._model.sizes import weight_shapes


def widened(
    snapshot: Snapshot, *, n_kv_heads: int = 0, ffn_dim: int = 0, untie: bool = False
) -> Snapshot:
    """With its KV heads repeated, its feed-forward width padded with zeros, or its head copied."""
    old = snapshot.config
    config = dataclasses.replace(
        old,
        n_kv_heads=n_kv_heads or old.n_kv_heads,
        ffn_dim=ffn_dim or old.ffn_dim,
        tie_embeddings=old.tie_embeddings and not untie,
    )
    weights = {}
    for name, shape in weight_shapes(config).items():
        weight = snapshot.weights.get(name, snapshot.weights["embed"])
        if weight.shape != shape:
            is_kv = re.search(r"\.attention\.[kv]", name)
            change = functools.partial(_repeat_heads, old.head_dim) if is_kv else _pad
            weight = weight.map(functools.partial(change, shape), shape)
        weights[name] = weight
    return snapshot.replace(config=config, weights=weights)


def within_its_windows(snapshot: Snapshot) -> Snapshot:
    """With a context so short that no window hides anything, and so with none."""
    config = snapshot.config
    if config.window_rope_theta:
        return snapshot
    context = min(config.context_len, *filter(None, layer_windows(config)))
    return snapshot.replace(config=dataclasses.replace(config, windows=(), context_len=context))


def changes_between(old: ModelConfig, new: ModelConfig) -> list[str]:
    changes = {
        "n_kv_heads": f"repeats the {old.n_kv_heads} KV heads to {new.n_kv_heads}",
        "ffn_dim": f"pads the feed-forward width from {old.ffn_dim} to {new.ffn_dim} with zeros",
        "tie_embeddings": "unties the head, copying the embedding",
        "context_len": f"has no sliding window, so caps the context at {new.context_len}",
    }
    return [change for name, change in changes.items() if getattr(old, name) != getattr(new, name)]


def _repeat_heads(head_dim: int, shape: Shape, array: np.ndarray) -> np.ndarray:
    heads = array.reshape(-1, head_dim, *shape[1:])
    return heads.repeat(shape[0] // len(array), axis=0).reshape(shape)


def _pad(shape: Shape, array: np.ndarray) -> np.ndarray:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
