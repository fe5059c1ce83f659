"""The list of a model's weights: their stored names, shapes, logical axes and first values.

Matrices are (out, in), as in PyTorch. Within a query or key head, RoPE pairs row i with row
i + head_dim / 2, because halves are contiguous and so cheaper to rotate than (even, odd) pairs.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from minillm_jax._errors import InputError
from minillm_jax._model.config import ModelConfig

Weights = dict[str, Array]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class WeightSpec:
    shape: Shape
    axes: tuple[str | None, ...]
    draw: Literal["constant", "normal", "uniform"]
    scale: float
    """The constant, the standard deviation, or the bound."""


def weight_specs(config: ModelConfig) -> dict[str, WeightSpec]:
    width, vocab, ffn = config.d_model, config.vocab_size, config.ffn_dim
    queries, keys = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim

    def vector(size: int, value: float = 1.0) -> WeightSpec:
        return WeightSpec((size,), (None,), "constant", value)

    def matrix(shape: Shape, *axes: str, residual: bool = False) -> WeightSpec:
        if config.init == "pico":
            return WeightSpec(shape, axes, "uniform", shape[1] ** -0.5)
        damping = math.sqrt(2 * config.n_layers) if residual else 1
        return WeightSpec(shape, axes, "normal", 0.02 / damping)

    layer = {
        "attention_norm": vector(width),
        "attention.q": matrix((queries, width), "heads", "model"),
        "attention.k": matrix((keys, width), "heads", "model"),
        "attention.v": matrix((keys, width), "heads", "model"),
        "attention.out": matrix((width, queries), "model", "heads", residual=True),
        "ffn_norm": vector(width),
        "ffn.gate": matrix((ffn, width), "ffn", "model"),
        "ffn.up": matrix((ffn, width), "ffn", "model"),
        "ffn.down": matrix((width, ffn), "model", "ffn", residual=True),
    }
    if config.qkv_bias:
        for name, size in (("q", queries), ("k", keys), ("v", keys)):
            layer[f"attention.{name}_bias"] = vector(size, 0.0)
    if config.qk_norm:
        layer["attention.q_norm"] = layer["attention.k_norm"] = vector(config.head_dim)

    embed_std = 1.0 if config.init == "pico" else 0.02
    specs = {"embed": WeightSpec((vocab, width), ("vocab", "model"), "normal", embed_std)}
    for index in range(config.n_layers):
        specs |= {f"layers.{index}.{name}": spec for name, spec in layer.items()}
    specs["norm"] = vector(width)
    if not config.tie_embeddings:
        specs["head"] = matrix((vocab, width), "vocab", "model")
    return specs


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    return {name: spec.shape for name, spec in weight_specs(config).items()}


def count_parameters(config: ModelConfig) -> int:
    return sum(map(math.prod, weight_shapes(config).values()))


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """Of training: the matmuls forward and backward, with only the visible half of attention."""
    shapes = weight_shapes(config.replace(tie_embeddings=False))
    matrices = sum(math.prod(s) for name, s in shapes.items() if len(s) == 2 and name != "embed")
    return 6 * (matrices + config.n_layers * config.n_heads * config.head_dim * seq_len)


def fresh_weights(
    config: ModelConfig,
    key: PRNGKeyArray,
    shardings: Mapping[str, jax.sharding.Sharding] | None = None,
) -> Weights:
    """The same values on any mesh, each made where it will live."""
    return {
        name: _drawer(spec, shardings[name] if shardings else None)(key, index)
        for index, (name, spec) in enumerate(weight_specs(config).items())
    }


@functools.cache
def _drawer(spec: WeightSpec, sharding: jax.sharding.Sharding | None) -> jax.stages.Wrapped:
    def draw(key: PRNGKeyArray, index: int) -> Array:
        key = jax.random.fold_in(key, index)
        if spec.draw == "normal":
            return spec.scale * jax.random.normal(key, spec.shape, jnp.float32)
        if spec.draw == "uniform":
            return jax.random.uniform(key, spec.shape, jnp.float32, -spec.scale, spec.scale)
        return jnp.full(spec.shape, spec.scale, jnp.float32)

    return jax.jit(draw, out_shardings=sharding)


def check_shapes(found: Mapping[str, Shape], expected: Mapping[str, Shape], where: object) -> None:
    """Name the tensors that are missing, extra or misshapen."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(found[name])}, not {shape}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != shape
        ],
    }
    listed = [f"{kind}: {_first_few(names)}" for kind, names in faults.items() if names]
    if listed:
        raise InputError(
            f"The tensors in {where} disagree with the config ({'; '.join(listed)}). "
            "Check that the config and the weights belong to the same model."
        )


def _first_few(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
