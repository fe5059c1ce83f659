"""Changed and foreign modules, as users write them. Commands take them with --module."""

import jax
import jax.numpy as jnp
from flax import nnx

from minillm_jax import Decoder
from minillm_jax.layers import Attention, Block, Linear, SwiGLU
from tests.support import config, sharp_model


class Counter(nnx.Variable):
    pass


class Tempered(Decoder):
    """An added parameter, and a `__call__` that passes nothing on."""

    def __init__(self, config, **sources):
        super().__init__(config, **sources)
        self.bias = nnx.Param(jnp.cos(jnp.arange(config.vocab_size)))

    def __call__(self, tokens):
        return super().__call__(tokens) / 2 + self.bias[...]


class Capped(Decoder):
    def unembed(self, hidden):
        return jnp.sin(super().unembed(hidden))


class Counting(nnx.Module):
    """Flax's own layers in place of the feed-forward, with variables that a call changes."""

    def __init__(self, config, rngs):
        self.linear = nnx.Linear(config.d_model, config.d_model, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.tokens = Counter(jnp.int32(0))

    def __call__(self, x):
        self.tokens[...] += x.shape[0] * x.shape[1]
        return self.dropout(jnp.tanh(self.linear(x)))


class Shifted(SwiGLU):
    """Mixes in the token before, which neither packing nor the cache knows about."""

    def __init__(self, config, rngs, gate=1.0):
        super().__init__(config, rngs=rngs)
        self.mix = nnx.Param(jnp.float32(gate))

    def __call__(self, x):
        return super().__call__(x) + self.mix[...] * jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]


class Foreign(nnx.Module):
    """With a table of positions, batch statistics, dropout, a counter and a plain array."""

    def __init__(self, rngs, vocab=97, width=16, dropout=0.1):
        self.embed = nnx.Embed(vocab, width, rngs=rngs)
        self.places = nnx.Param(jax.random.normal(rngs.params(), (40, width)))
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.head = nnx.Linear(width, vocab, rngs=rngs)
        self.calls = Counter(0)
        self.future = jnp.where(jnp.tri(40, dtype=bool), 0, -jnp.inf)

    def __call__(self, ids):
        time = ids.shape[1]
        self.calls.set_value(self.calls.get_value() + 1)
        x = self.embed(ids) + self.places[:time]
        x += jax.nn.softmax(x @ x.mT + self.future[:time, :time]) @ x
        return self.head(self.dropout(self.norm(x)))


class Bigram(nnx.Module):
    def __init__(self, rngs, vocab=97):
        self.embed = nnx.Embed(vocab, 16, rngs=rngs)
        self.head = nnx.Linear(16, vocab, rngs=rngs)

    def __call__(self, ids):
        return self.head(self.embed(ids))


class LooksAhead(Bigram):
    def __call__(self, ids):
        x = self.embed(ids)
        return self.head(x + 9 * x.mean(1, keepdims=True))


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner = inner
        self.scale = nnx.Param(jnp.float32(-1))

    def __call__(self, ids):
        return self.inner(ids) * self.scale[...]


def subclass(kind, shape=None):
    model = sharp_model(shape)
    return kind(model.config, weights=model.weights())


def swapped(make, shape=None):
    model, rngs = sharp_model(shape), nnx.Rngs(1)
    for block in model.layers:
        block.ffn = make(model.config, rngs)
    return model


def windowed(shape=None):
    model = sharp_model(shape)
    for block in model.layers[::2]:
        block.attention.window = 3
    return model


def mixed_layers():
    """One more block than the config says, with other heads and another RoPE, and another head."""
    model, rngs = sharp_model(config(tie_embeddings=False)), nnx.Rngs(2)
    other = config(n_heads=4, n_kv_heads=1, rope_theta=50.0, init="pico")
    model.layers.append(Block(other, rngs=rngs))
    model.layers[0].attention = Attention(other, rngs=rngs, window=4)
    model.head = Linear(other, 48, 97, rngs=rngs, bias=True)
    return model


def foreign(rngs):
    return Foreign(rngs, vocab=300)


def counting(config, rngs):
    model = Decoder(config, rngs=rngs)
    model.layers[0].ffn = Counting(config, rngs)
    return model


CHANGED = {
    "subclass": lambda: subclass(Tempered),
    "unembed": lambda: subclass(Capped),
    "swapped": lambda: swapped(Counting),
    "windowed": windowed,
    "mixed layers": mixed_layers,
    "shifted": lambda: swapped(Shifted),
    "wrapper": lambda: Wrapper(sharp_model()),
    "foreign": lambda: Foreign(nnx.Rngs(0)),
}


def evaluating(module):
    copy = nnx.clone(module)
    copy.eval()
    return copy
