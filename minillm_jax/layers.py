"""One transformer block and its parts, to subclass and swap. Their source is `_model/layers.py`."""

from minillm_jax._model.context import Context
from minillm_jax._model.layers import Attention, Block, Linear, MixtureOfExperts, RMSNorm, SwiGLU

__all__ = ["Attention", "Block", "Context", "Linear", "MixtureOfExperts", "RMSNorm", "SwiGLU"]
