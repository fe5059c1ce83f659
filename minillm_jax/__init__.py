"""A Llama-style decoder in JAX that computes what its PyTorch originals compute.

Only the names in `__all__`, here and in `layers` and `losses`, are public.
"""

from typing import TYPE_CHECKING

from minillm_jax._base.lazy import lazy_exports
from minillm_jax._base.versions import __version__ as __version__

if TYPE_CHECKING:
    from minillm_jax import layers, losses
    from minillm_jax._base.errors import CheckFailed, InputError
    from minillm_jax._inference.generate import generate
    from minillm_jax._inference.inspection import activations, score
    from minillm_jax._inference.tasks import evaluate_tasks, harness_model
    from minillm_jax._inference.tokenizer import Tokenizer
    from minillm_jax._model.config import ModelConfig
    from minillm_jax._model.decoder import Decoder
    from minillm_jax._model.rope_scaling import RopeScaling
    from minillm_jax._train.cluster import join_hosts
    from minillm_jax._train.events import Callback, Event
    from minillm_jax._train.train import train

__all__ = [
    "Callback",
    "CheckFailed",
    "Decoder",
    "Event",
    "InputError",
    "ModelConfig",
    "RopeScaling",
    "Tokenizer",
    "activations",
    "evaluate_tasks",
    "generate",
    "harness_model",
    "join_hosts",
    "layers",
    "losses",
    "score",
    "train",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "_base.errors": ["CheckFailed", "InputError"],
        "_inference.generate": ["generate"],
        "_inference.inspection": ["activations", "score"],
        "_inference.tasks": ["evaluate_tasks", "harness_model"],
        "_inference.tokenizer": ["Tokenizer"],
        "_model.config": ["ModelConfig"],
        "_model.rope_scaling": ["RopeScaling"],
        "_model.decoder": ["Decoder"],
        "_train.cluster": ["join_hosts"],
        "_train.events": ["Callback", "Event"],
        "_train.train": ["train"],
    },
    ("layers", "losses"),
)
