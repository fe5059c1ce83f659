"""A small language model with a window, and a port with a cache in which faults can be planted."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.pytorch import torch

nn, functional = torch.nn, torch.nn.functional
VOCAB, WIDTH, HEADS, DIM = 50, 24, 3, 8
IDS = np.random.default_rng(0).integers(VOCAB, size=(2, 24))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH, bias=False)
        nn.init.uniform_(self.norm.weight, 1, 2)

    def forward(self, x, allowed, angles):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, DIM)).permute(2, 0, 3, 1, 4)
        q, k = (y * angles.cos() + y.roll(DIM // 2, -1) * angles.sin() for y in (q, k))
        heads = functional.scaled_dot_product_attention(q, k, v, allowed[:, None])
        x = x + heads.transpose(1, 2).flatten(2)
        return x + self.down(functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, window=10, depth=2):
        torch.manual_seed(0)
        super().__init__()
        self.sliding_window, self.table = window, nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, ids, attention_mask=None):
        at = torch.arange(ids.shape[1])
        allowed = (at <= at[:, None])[None]
        if self.sliding_window:
            allowed = allowed & (at > at[:, None] - self.sliding_window)
        if attention_mask is not None:
            allowed = allowed & attention_mask[:, None].bool()
        x, angles = self.table(ids), at[:, None] * 0.5 ** torch.arange(DIM)
        for layer in self.layers:
            x = layer(x, allowed, angles.to(x.dtype))
        return x @ self.table.weight.T


def params_of(module):
    dtype = jnp.bfloat16 if module.table.weight.dtype == torch.bfloat16 else jnp.float32
    return {k: jnp.array(v.float().numpy(), dtype) for k, v in module.state_dict().items()}


class Port:
    """`faults` are found in both passes, and `in_steps` only once the cache holds something."""

    def __init__(self, *faults, in_steps=(), window=10, depth=2):
        self.faults, self.in_steps, self.window, self.depth = faults, in_steps, window, depth

    def __call__(self, p, ids, attention_mask=None):
        mask = (
            jnp.ones_like(ids)
            if attention_mask is None or "mask" in self.faults
            else attention_mask
        )
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        return self.run(p, self.new_cache(p, *ids.shape), ids, mask, positions, 0, self.faults)[0]

    @property
    def decode(self):
        return self.new_cache, jax.jit(self.step)

    def new_cache(self, p, batch, length):
        empty = jnp.zeros((batch, length, HEADS, DIM), p["table.weight"].dtype)
        return [(empty, empty)] * self.depth, jnp.zeros((batch, length), bool)

    def step(self, p, cache, ids, mask, positions, start):
        faults = self.faults + (tuple(self.in_steps) if ids.shape[1] == 1 else ())
        if "positions" in faults:
            positions = start + jnp.zeros_like(positions)
        return self.run(p, cache, ids, mask, positions, start, faults)

    def run(self, p, cache, ids, mask, positions, start, faults):
        real = jax.lax.dynamic_update_slice(cache[1], mask > 0, (0, start))
        keys, queries = jnp.arange(real.shape[1]), start + jnp.arange(ids.shape[1])[:, None]
        allowed = (keys <= queries) & ((keys > queries - self.window) | ("window" in faults))
        x, caches = p["table.weight"][ids], []
        angles = (positions[..., None, None] * 0.5 ** jnp.arange(DIM)).astype(x.dtype)
        for n, stored in enumerate(cache[0]):
            w = {key.split(".", 2)[2]: one for key, one in p.items() if f".{n}." in key}
            eps = 1e-3 if "eps" in faults else 1e-5
            y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * w["norm.weight"]
            q, k, v = jnp.moveaxis((y @ w["qkv.weight"].T).reshape(*ids.shape, 3, HEADS, DIM), 2, 0)
            q, k = (y * jnp.cos(angles) + jnp.roll(y, 4, -1) * jnp.sin(angles) for y in (q, k))
            k, v = (
                jax.lax.dynamic_update_slice(*two, (0, start, 0, 0))
                for two in zip(stored, (k, v), strict=True)
            )
            scale = (1.5 if "scale" in faults and n == 1 else 1) / DIM**0.5
            scores = jnp.einsum("bthd,bshd->bhts", q, k) * scale
            chances = jax.nn.softmax(jnp.where(allowed & real[:, None, None], scores, -1e30))
            x = x + jnp.einsum("bhts,bshd->bthd", chances, v).reshape(x.shape)
            hidden = jax.nn.gelu(x @ w["up.weight"].T + w["up.bias"], "gelu" in faults)
            x = x + hidden @ w["down.weight"].T
            caches.append((k, v))
        return x @ p["table.weight"].T, (caches, real)
