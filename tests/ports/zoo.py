"""Small ports in several styles. Each function gives (port, params or None, module, inputs)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from tests.pytorch import hugging_face, torch

nn, functional = torch.nn, torch.nn.functional
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(97, size=(2, 64))


class TorchEncoder(nn.Module):
    """PyTorch's own layers, with a fused in_proj and a tied head."""

    def __init__(self, width=32, heads=4, depth=3):
        super().__init__()
        self.words, self.places = nn.Embedding(97, width), nn.Embedding(64, width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 3 * width, **options) for _ in range(depth)
        )
        self.head = nn.Linear(width, 97, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class LinenEncoder(linen.Module):
    """Flat, numbered names, and kernels with an axis for the heads."""

    width: int = 32
    heads: int = 4
    depth: int = 3
    approximate: bool = False

    @linen.compact
    def __call__(self, ids):
        words = linen.Embed(97, self.width)
        x = words(ids) + linen.Embed(64, self.width)(jnp.arange(ids.shape[1]))
        for _ in range(self.depth):
            x += linen.MultiHeadDotProductAttention(self.heads)(linen.LayerNorm(1e-5)(x))
            hidden = linen.Dense(3 * self.width)(linen.LayerNorm(1e-5)(x))
            x += linen.Dense(self.width)(linen.gelu(hidden, self.approximate))
        return words.attend(x)


def linen_encoder(**sizes):
    port = LinenEncoder(**sizes)
    return port, jax.eval_shape(port.init, jax.random.key(0), IDS), TorchEncoder(**sizes), IDS


class EquinoxBlock(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        self.norms = [eqx.nn.LayerNorm(32), eqx.nn.LayerNorm(32)]
        self.attention = eqx.nn.MultiheadAttention(4, 32, **biases, dropout_p=0.1, key=key)
        self.mlp = eqx.nn.MLP(32, 32, 96, 1, lambda x: jax.nn.gelu(x, False), key=key)

    def __call__(self, x):
        normed = jax.vmap(self.norms[0])(x)
        x += self.attention(normed, normed, normed)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class EquinoxEncoder(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: jax.Array
    layers: list

    def __init__(self, key):
        self.tokens, self.positions = eqx.nn.Embedding(97, 32, key=key), jnp.zeros((64, 32))
        self.layers = [EquinoxBlock(one) for one in jax.random.split(key, 3)]

    def __call__(self, ids):
        def one(row):
            x = jax.vmap(self.tokens)(row) + self.positions[: len(row)]
            for layer in self.layers:
                x = layer(x)
            return x @ self.tokens.weight.T

        return jax.vmap(one)(ids)


def equinox_encoder():
    return EquinoxEncoder(jax.random.key(0)), None, TorchEncoder(), IDS


class NnxConvolutions(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(3, 6, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.second = nnx.Conv(6, 6, (3, 3), padding="VALID", rngs=rngs)
        self.drop, self.classes = nnx.Dropout(0.5, rngs=rngs), nnx.Linear(6 * 4, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.norm(self.first(images.transpose(0, 2, 3, 1))))
        x = self.second(nnx.max_pool(x, (2, 2), (2, 2)))
        return self.classes(self.drop(x.reshape(len(x), -1)))


def convolutions():
    module = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 6, 3), nn.Flatten(), nn.Dropout(), nn.Linear(6 * 4, 10)),
    )
    return NnxConvolutions(nnx.Rngs(0)), None, module, RANDOM.standard_normal((4, 3, 8, 8))


def neox(heads=3, dim=16, depth=3):
    """q, k and v take turns head by head in PyTorch, and RoPE turns half of a head, in halves."""
    width, turned = heads * dim, dim // 2
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": depth}
    module = hugging_face("gpt_neox", **sizes, head_dim=dim, rope_parameters=rope)

    def norm(x, w):
        return jax.nn.standardize(x, epsilon=1e-5) * w["g"] + w["b"]

    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(0, turned, 2) / turned)
        pairs = (x[..., :turned:2] + 1j * x[..., 1:turned:2]) * jnp.exp(1j * angles)
        front = jnp.stack([pairs.real, pairs.imag], -1).reshape(*x.shape[:3], turned)
        return jnp.concatenate([front, x[..., turned:]], -1)

    def apply(params, ids):
        def layer(n, x):
            w = jax.tree.map(lambda stack: stack[n], params["layers"])
            mixed = norm(x, w["n1"]) @ w["qkv"] + w["qkv_b"]
            q, k, v = (one.reshape(*ids.shape, heads, dim) for one in jnp.split(mixed, 3, -1))
            seen = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            hidden = jax.nn.gelu(norm(x, w["n2"]) @ w["up"] + w["up_b"], False)
            return (
                x + (seen.reshape(x.shape) @ w["o"] + w["o_b"]) + (hidden @ w["down"] + w["down_b"])
            )

        x = jax.lax.fori_loop(0, depth, layer, params["embed"][ids])
        return norm(x, params["final"]) @ params["head"].T

    shapes = {
        "qkv": (width, 3 * width),
        "o": (width, width),
        "up": (width, 64),
        "down": (64, width),
    }
    layers = {name: jnp.zeros((depth, *shape)) for name, shape in shapes.items()}
    layers |= {f"{name}_b": jnp.zeros((depth, shape[1])) for name, shape in shapes.items()}
    layers |= {name: dict.fromkeys("gb", jnp.ones((depth, width))) for name in ("n1", "n2")}
    params = dict.fromkeys(("embed", "head"), jnp.zeros((97, width)))
    return (
        apply,
        params | {"layers": layers, "final": dict.fromkeys("gb", jnp.ones(width))},
        module,
        IDS,
    )


def stock_decoder(family="phi3", **changes):
    """Our decoder against names that no layout has. Phi-3 fuses grouped heads, and gate and up."""
    from minillm_jax import Decoder
    from tests.support import config

    shape = config(tie_embeddings=False, rope_theta=5e5, norm_eps=1e-5)
    module = hugging_face(family, pad_token_id=None, rms_norm_eps=1e-5, **changes)
    return Decoder(shape, rngs=nnx.Rngs(0)), None, module, IDS


class TorchExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(12, 5, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(12, 20, bias=False), nn.Tanh(), nn.Linear(20, 12, bias=False))
            for _ in range(5)
        )
        self.spare = nn.Linear(2, 2, bias=False)

    def forward(self, x, scale):
        scores, mixed = self.router(x).softmax(-1), torch.zeros_like(x)
        chosen = scores.argmax(-1)
        for number, expert in enumerate(self.experts):
            mixed[chosen == number] = expert(x[chosen == number])
        return {"y": mixed * scale, "routing": (scores, chosen)}


def experts():
    """Two float inputs by keyword, nested outputs, and a choice that depends on the data."""

    def apply(params, x, scale):
        scores = jax.nn.softmax(x @ params["gate"])
        hidden = jnp.tanh(jnp.einsum("td,edf->tef", x, params["into"]))
        each = jnp.einsum("tef,efd->ted", hidden, params["out"])
        mixed = each[jnp.arange(len(x)), scores.argmax(-1)]
        return {"routing": (scores, scores.argmax(-1)), "y": mixed * scale}

    params = {
        "gate": jnp.zeros((12, 5)),
        "into": jnp.zeros((5, 12, 20)),
        "out": jnp.zeros((5, 20, 12)),
    }
    inputs = {"x": RANDOM.standard_normal((80, 12)), "scale": RANDOM.standard_normal((80, 1))}
    return apply, params, TorchExperts(), inputs


class TorchDenoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(0.5 ** torch.arange(4.0), requires_grad=False)
        self.down, self.time = nn.Conv1d(3, 8, 2, stride=2), nn.Linear(4, 8)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv1d(8, 8, 3, padding=1, groups=8))
            for _ in range(3)
        )
        self.up = nn.ConvTranspose1d(8, 3, 2, stride=2)

    def forward(self, x, t):
        x = self.down(x) + self.time((t * self.frequencies).sin())[..., None]
        for block in self.blocks:
            x = x + block(x)
        return self.up(x)


class NnxDenoiser(nnx.Module):
    """Stacked layers under nnx.scan, a table that it computes, and a transposed convolution."""

    def __init__(self, rngs):
        def block(rngs):
            norm = nnx.GroupNorm(8, 2, epsilon=1e-5, rngs=rngs)
            return nnx.Sequential(
                norm, nnx.silu, nnx.Conv(8, 8, 3, feature_group_count=8, rngs=rngs)
            )

        self.stem, self.clock = nnx.Conv(3, 8, 2, 2, rngs=rngs), nnx.Linear(4, 8, rngs=rngs)
        self.stack = nnx.vmap(block)(rngs.split(3))
        self.out = nnx.ConvTranspose(8, 3, 2, 2, rngs=rngs)

    def __call__(self, x, t):
        x = self.stem(x.mT) + self.clock(jnp.sin(t * 0.5 ** jnp.arange(4)))[:, None]
        x = nnx.scan(lambda x, block: x + block(x), out_axes=nnx.Carry)(x, self.stack)
        return self.out(x).mT


def denoiser():
    inputs = RANDOM.standard_normal((5, 3, 20)), RANDOM.random((5, 1))
    return NnxDenoiser(nnx.Rngs(0)), None, TorchDenoiser(), inputs


class TorchCrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.MultiheadAttention(16, 2, kdim=12, vdim=12, batch_first=True)
        self.second = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, memory):
        read = self.first(x, memory, memory)[0]
        return self.second(x, read, read, need_weights=False)[0]


class NnxCrossAttention(nnx.Module):
    def __init__(self, rngs):
        self.a = nnx.MultiHeadAttention(2, 16, in_kv_features=12, decode=False, rngs=rngs)
        self.b = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)

    def __call__(self, x, memory):
        return self.b(x, self.a(x, memory))


def cross_attention():
    """Both take their queries from x, so the wrong projection gives values with twins too."""
    inputs = RANDOM.standard_normal((2, 9, 16)), RANDOM.standard_normal((2, 7, 12))
    return NnxCrossAttention(nnx.Rngs(0)), None, TorchCrossAttention(), inputs


def uneven_split():
    class Fused(nn.Linear):
        def forward(self, x):
            wide, narrow = super().forward(x).split([10, 3], -1)
            return wide.tanh(), narrow.exp()

    def apply(p, x):
        return jnp.tanh(x @ p["w1"] + p["b1"]), jnp.exp(x @ p["w2"] + p["b2"])

    shapes = {"w1": (12, 10), "b1": (10,), "w2": (12, 3), "b2": (3,)}
    params = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    return apply, params, Fused(12, 13), RANDOM.standard_normal((40, 12))


ZOO = [
    linen_encoder,
    equinox_encoder,
    convolutions,
    neox,
    stock_decoder,
    experts,
    denoiser,
    uneven_split,
    cross_attention,
]
