"""A changed block: a GELU feed-forward whose output passes a learned gate.

The commands take this model too, with --module examples/changed_block.py:build.
"""

from pydoc_data import topics

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import bridge
from minillm_jax import Decoder, ModelConfig, score, train
from minillm_jax.layers import Linear


class GatedGelu(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        width, inner = config.d_model, config.ffn_dim
        self.up = Linear(config, width, inner, rngs=rngs, axes=("ffn", "model"))
        self.down = Linear(config, inner, width, rngs=rngs, axes=("model", "ffn"), residual=True)
        self.gate = nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "batch time width"]) -> Float[Array, "batch time width"]:
        return jax.nn.sigmoid(self.gate[...]) * self.down(jax.nn.gelu(self.up(x)))


def build(config: ModelConfig, rngs: nnx.Rngs) -> Decoder:
    model = Decoder(config, rngs=rngs)
    for block in model.layers:
        block.ffn = GatedGelu(config, rngs=rngs)
    return model


if __name__ == "__main__":
    model = build(ModelConfig.preset("demo"), nnx.Rngs(0))
    train(model=model, data=topics.__file__, out="runs/gelu", steps=60, batch_size=8, lr=3e-3)

    trained = bridge.load("runs/gelu", into=model)
    for number, block in enumerate(trained.layers):
        print(f"block {number}: mean gate {jax.nn.sigmoid(block.ffn.gate[...]).mean():.3f}")
    print(f"loss on a phrase: {-score(trained, ' the value of the object').log_probs.mean():.2f}")
