"""A model that shares no code with ours: a recurrent network over bytes, trained with Lion."""

from pydoc_data.topics import topics

import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm_jax import generate, train

TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)


class Recurrent(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, width: int = 128) -> None:
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.memory = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, ids: Int[Array, "batch time"]) -> Float[Array, "batch time 256"]:
        return self.head(self.dropout(self.memory(self.embed(ids))))


def batch(step: int) -> Int[np.ndarray, "16 65"]:
    starts = np.random.default_rng(step).integers(len(TEXT) - 65, size=(16, 1))
    return TEXT[starts + np.arange(65)]


if __name__ == "__main__":
    trained = train(
        model=Recurrent(nnx.Rngs(0)),
        optimizer=lambda schedule: optax.lion(schedule),
        lr=3e-3,
        batches=batch,
        out="runs/recurrent",
        steps=300,
    )
    new, _ = generate(trained, [list(b"The value ")], max_new_tokens=50, temperature=0.5)
    print("The value " + bytes(new[0].tolist()).decode(errors="replace"))
