"""What assigning `model.config` does to layers that are already built."""

from typing import Any

from flax import nnx

from minillm_jax._base.errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.layers import Attention, Block, MixtureOfExperts
from minillm_jax._model.rope import Rope
from minillm_jax._model.stack import listed_blocks

MAY_CHANGE = (
    *("vocab_size", "context_len", "embedding_scale", "logit_divisor", "logit_cap", "init"),
    *("dropout", "rope_theta", "rope_scaling", "rope_layers", "window_rope_theta", "rope_dim"),
    "router_aux_loss_coef",
)
"""The fields that assigning `model.config` can change. Any other is built into the layers."""


def reconfigure_layers(model: Any, new: ModelConfig) -> None:
    """Changes the dropout, RoPE and balancing loss of the layers that followed the old config."""
    old = model.config
    as_built = {"n_layers": len(listed_blocks(model)), "tie_embeddings": model.head is None}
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
    parts = dict(nnx.iter_modules(model))
    inner_decoders = [at for at, part in parts.items() if at and hasattr(part, "apply_blocks")]
    for path, part in parts.items():
        if any(path[: len(at)] == at for at in inner_decoders):  # Such as a teacher.
            continue
        if isinstance(part, Attention | Block) and part.dropout == old.dropout:
            part.dropout = new.dropout
        if isinstance(part, MixtureOfExperts) and part.aux_loss_coef == old.router_aux_loss_coef:
            part.aux_loss_coef = new.router_aux_loss_coef
        if isinstance(part, Attention):
            is_listed = path[0] == "layers" and path[1] in range(min(old.n_layers, new.n_layers))
            layer: Any = path[1] if is_listed else None
            if part.rope == Rope.of(old, layer):
                part.rope = Rope.of(new, layer)
