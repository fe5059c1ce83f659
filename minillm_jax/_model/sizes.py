"""The size and the cost of the stock decoder, known from its config alone."""

import dataclasses
import functools
import math

from minillm_jax._base.types import Shape
from minillm_jax._model.config import ModelConfig, layer_windows
from minillm_jax._model.decoder import abstract_decoder
from minillm_jax._model.skeleton import shapes_of
from minillm_jax._model.weights import stock_weights


def weight_shapes(config: ModelConfig) -> dict[str, Shape]:
    return dict(_shapes(config))


@functools.lru_cache(32)
def _shapes(config: ModelConfig) -> dict[str, Shape]:
    return shapes_of(stock_weights(abstract_decoder(config)))


def count_parameters(config: ModelConfig) -> int:
    return sum(map(math.prod, weight_shapes(config).values()))


def active_parameters(config: ModelConfig) -> int:
    """Without the experts that a token does not go through."""
    idle = config.n_experts - config.experts_per_token
    stacks = (shape for shape in weight_shapes(config).values() if shape[2:])
    return count_parameters(config) - idle * sum(math.prod(shape[1:]) for shape in stacks)


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """Counts the matmuls of training, with only the chosen experts and the visible attention."""
    shapes = weight_shapes(dataclasses.replace(config, tie_embeddings=False))
    matrices = sum(math.prod(s) for name, s in shapes.items() if len(s) == 2 and name != "embed")
    matrices += sum(config.experts_per_token * math.prod(s[1:]) for s in shapes.values() if s[2:])
    reaches = (min(window or seq_len, seq_len) for window in layer_windows(config))
    twice_seen = sum(2 * reach - reach**2 // seq_len for reach in reaches)
    return 6 * (matrices + config.n_heads * config.head_dim * twice_seen)
