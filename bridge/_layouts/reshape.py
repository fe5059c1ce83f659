"""Changes of shape that keep a model's function, for layouts that can hold only some shapes."""

import dataclasses
import functools
import re

import numpy as np

from minillm_jax._errors import InputError
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.initial import Shape
from minillm_jax._model.weights import weight_shapes
from minillm_jax._storage.snapshot import Snapshot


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


def changes_between(old: ModelConfig, new: ModelConfig) -> list[str]:
    changes = {
        "n_kv_heads": f"repeats the {old.n_kv_heads} KV heads to {new.n_kv_heads}",
        "ffn_dim": f"pads the feed-forward width from {old.ffn_dim} to {new.ffn_dim} with zeros",
        "tie_embeddings": "unties the head, copying the embedding",
    }
    return [change for name, change in changes.items() if getattr(old, name) != getattr(new, name)]


def require_fixed(config: ModelConfig, layout: str, **fixed: object) -> None:
    """Refuse a model whose function depends on something that the layout cannot say."""
    fixed |= {"rope_scaling": None, "qkv_bias": False, "qk_norm": False}
    obstacles = [
        f"{name} is {getattr(config, name)}, where {layout} has {value}"
        for name, value in fixed.items()
        if getattr(config, name) != value
    ]
    if config.head_dim * config.n_heads != config.d_model:
        obstacles.append(f"head_dim is {config.head_dim}, where {layout} has d_model / n_heads")
    if obstacles:
        raise InputError(
            f"The {layout} layout would compute another function: {'; '.join(obstacles)}. "
            "Convert to llama instead."
        )


def _repeat_heads(head_dim: int, shape: Shape, array: np.ndarray) -> np.ndarray:
    heads = array.reshape(-1, head_dim, *shape[1:])
    return heads.repeat(shape[0] // len(array), axis=0).reshape(shape)


def _pad(shape: Shape, array: np.ndarray) -> np.ndarray:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
