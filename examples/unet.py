"""Your own loop over the blocks: U-net skips and value embeddings, as in modded-nanogpt.

The commands take this model too, with --module examples/unet.py:UNet.
"""

from pydoc_data import topics

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from minillm_jax import Decoder, ModelConfig, generate, train
from minillm_jax.layers import Attention, Context

Hidden = Float[Array, "batch time width"]


class ValueEmbedded(Attention):
    """Adds to each token's values a row of a second embedding."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, layer: int) -> None:
        super().__init__(config, rngs=rngs, layer=layer)
        self.values = nnx.Embed(config.vocab_size, config.n_kv_heads * config.head_dim, rngs=rngs)
        self.share = nnx.Param(jnp.float32(0.5))

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        by_head = (*x.shape[:2], -1, self.rope.head_dim)
        q, k = (context.rotate(part(x).reshape(by_head), self.rope) for part in (self.q, self.k))
        v = self.v(x)
        v += (self.share[...] * self.values(context.tokens)).astype(v.dtype)
        mixed = context.attend(q, k, v.reshape(by_head), window=self.window, dropout=self.dropout)
        return self.out(mixed.reshape(*x.shape[:2], -1))


class UNet(Decoder):
    """Each block of the second half also gets the output of its mirror image in the first."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.skip_weights = nnx.Param(jnp.ones(config.n_layers // 2))
        for number in {0, config.n_layers - 1}:
            self.layers[number].attention = ValueEmbedded(config, rngs=rngs, layer=number)

    def apply_blocks(self, x: Hidden, context: Context) -> Hidden:
        half, skips = len(self.layers) // 2, []
        for number, block in enumerate(self.layers):
            if number >= len(self.layers) - half:
                x += self.skip_weights[len(skips) - 1].astype(x.dtype) * skips.pop()
            x = block(x, context.at(number))
            if number < half:
                skips.append(x)
        return x


if __name__ == "__main__":
    # A class or a function is a factory. It gets the preset's config, and is built already sharded.
    trained = train(model=UNet, data=topics.__file__, out="runs/unet", steps=60, batch_size=8)
    print("skip weights:", *(f"{weight:.2f}" for weight in trained.skip_weights[...]))
    print("sampled with the KV cache:", generate(trained, [[5, 6, 7]], max_new_tokens=8)[0][0])
