"""A Llama-style decoder in JAX that computes what its PyTorch originals compute.

Only the names in `__all__`, here and in `layers` and `losses`, are public.
"""

from typing import TYPE_CHECKING

from minillm_jax._lazy import lazy_exports

if TYPE_CHECKING:
    from minillm_jax import layers, losses
    from minillm_jax._errors import CheckFailed, InputError
    from minillm_jax._generate import generate
    from minillm_jax._inspection import activations, score
    from minillm_jax._model.config import ModelConfig
    from minillm_jax._model.decoder import Decoder
    from minillm_jax._model.rope_scaling import RopeScaling
    from minillm_jax._train.cluster import join_hosts
    from minillm_jax._train.events import Callback, Event
    from minillm_jax._train.launch import train

__version__ = "0.2.0"
__all__ = [
    "Callback",
    "CheckFailed",
    "Decoder",
    "Event",
    "InputError",
    "ModelConfig",
    "RopeScaling",
    "activations",
    "generate",
    "join_hosts",
    "layers",
    "losses",
    "score",
    "train",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "_errors": ["CheckFailed", "InputError"],
        "_generate": ["generate"],
        "_inspection": ["activations", "score"],
        "_model.config": ["ModelConfig"],
        "_model.rope_scaling": ["RopeScaling"],
        "_model.decoder": ["Decoder"],
        "_train.cluster": ["join_hosts"],
        "_train.events": ["Callback", "Event"],
        "_train.launch": ["train"],
    },
    ("layers", "losses"),
)
