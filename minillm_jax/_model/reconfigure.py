"""What assigning `model.config` does to layers that are already built."""

from typing import Any

from flax import nnx

from minillm_jax._base.errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.layers import Attention, Block
from minillm_jax._model.rope import Rope

MAY_CHANGE = (
    *("vocab_size", "context_len", "embedding_scale", "logit_divisor", "logit_cap", "init"),
    *("dropout", "rope_theta", "rope_scaling", "rope_layers", "window_rope_theta", "rope_dim"),
)
"""These follow a new config. Any other field is built into the layers, and cannot."""


def reconfigure_layers(model: Any, new: ModelConfig) -> None:
    """Changes the dropout and RoPE of the layers that followed the old config."""
    old = model.config
    as_built = {"n_layers": len(model.layers), "tie_embeddings": model.head is None}
    fixed = [
        name
        for name in ModelConfig.__dataclass_fields__
        if name not in MAY_CHANGE
        and getattr(new, name) not in (getattr(old, name), as_built.get(name, getattr(old, name)))
    ]
    require(
        not fixed,
        f"The layers are built, and a new config cannot change their {' and '.join(fixed)}; use "
        "Decoder(config, weights=model.weights()).",
    )
    ropes = {Rope.of(old, n): Rope.of(new, n) for n in range(min(old.n_layers, new.n_layers))}
    for _, part in nnx.iter_modules(model.layers):
        if isinstance(part, Attention | Block) and part.dropout == old.dropout:
            part.dropout = new.dropout
        if isinstance(part, Attention):
            part.rope = ropes.get(part.rope, part.rope)
