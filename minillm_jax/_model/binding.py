"""What a forward pass needs besides the ids. It is attached to a copy of the module.

So a layer is called with its input alone, and a subclass's `__call__` need pass nothing on.
"""

from dataclasses import dataclass
from typing import TypeVar

from flax import nnx
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from minillm_jax._errors import require
from minillm_jax._model.cache import OpenCache
from minillm_jax._ops.execution import Execution

M = TypeVar("M", bound=nnx.Module)


@dataclass(frozen=True, eq=False)
class Binding:
    """Opaque to JAX and NNX, so its arrays never pass for the module's own."""

    run: Execution
    dropout_key: PRNGKeyArray | None = None
    positions: Int[Array, "#batch time"] | None = None
    attention_mask: Bool[Array, "batch time"] | None = None
    segments: Int[Array, "batch time"] | None = None
    cache: OpenCache | None = None
    frozen: frozenset[int] = frozenset()
    """The `id` of each array that gets no gradient."""
    recorded: dict[str, list[Array]] | None = None
    """Where the pass leaves its hidden states and attention weights, if they are wanted."""

    def require_fits(self, tokens: tuple[int, ...]) -> None:
        for name in ("positions", "attention_mask", "segments"):
            if (array := getattr(self, name)) is not None:
                require(
                    array.shape == tokens
                    or (name == "positions" and array.shape == (1, tokens[1])),
                    f"The tokens have the shape {tokens}, but {name} has {array.shape}; "
                    f"pass {name}= for these tokens.",
                )


class Bindable(nnx.Module):
    _binding: Binding | None = None


def bind(module: M, binding: Binding) -> M:
    """Changes the module and every part of it, so give it a copy."""
    for _, part in nnx.iter_modules(module):
        if isinstance(part, Bindable) or hasattr(type(part), "hidden_and_head"):
            part._binding = binding  # type: ignore[attr-defined]
    return module
