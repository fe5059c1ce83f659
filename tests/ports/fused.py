"""Pico as plain JAX with other names: scanned, rematerialised, fused, and RoPE in halves."""

import jax
import jax.numpy as jnp
import numpy as np

from bridge._files.tensors import on_host


def norm(x, gain, eps):
    wide = x.astype(jnp.float32)
    return gain * (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps)).astype(x.dtype)


def rotate(x, theta):
    time, dim = x.shape[1], x.shape[3]
    angles = jnp.arange(time)[:, None, None] / theta ** (jnp.arange(0, dim, 2) / dim)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def port(shape, activation=jax.nn.silu):
    @jax.checkpoint
    def layer(x, w):
        mixed = jnp.einsum("btd,dhk->bthk", norm(x, w["pre"], shape.norm_eps), w["qkv"])
        q, k, v = jnp.split(mixed, [shape.n_heads, shape.n_heads + shape.n_kv_heads], 2)
        q, k = rotate(q, shape.rope_theta), rotate(k, shape.rope_theta)
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + jnp.einsum("bthk,hkd->btd", heads, w["merge"])
        up, gate = jnp.split(norm(x, w["post"], shape.norm_eps) @ w["widen"], 2, -1)
        hidden = activation(gate)
        return x + (hidden * up) @ w["narrow"], None

    @jax.jit
    def apply(params, ids):
        x, _ = jax.lax.scan(layer, params["table"][ids], params["stack"])
        return (norm(x, params["last"], shape.norm_eps) @ params["readout"]).astype(jnp.float32)

    return apply


def params_of(module, shape):
    """The conversion, written without the code under test."""
    state, dim = {k: on_host(v) for k, v in module.state_dict().items()}, shape.head_dim
    evens_then_odds = [*range(0, dim, 2), *range(1, dim, 2)]

    def layer(n):
        def weight(name):
            return state[f"layers.{n}.{name}.weight"]

        q, k, v = (weight(f"attention.{x}_proj").T.reshape(shape.d_model, -1, dim) for x in "qkv")
        return {
            "pre": weight("attention_norm"),
            "qkv": np.concatenate([q[..., evens_then_odds], k[..., evens_then_odds], v], 1),
            "merge": weight("attention.o_proj").T.reshape(-1, dim, shape.d_model),
            "post": weight("swiglu_norm"),
            "widen": np.concatenate([weight("swiglu.w_1"), weight("swiglu.w_0")]).T,
            "narrow": weight("swiglu.w_2").T,
        }

    stack = jax.tree.map(lambda *layers: np.stack(layers), *map(layer, range(shape.n_layers)))
    params = {
        "table": state["embedding_proj.weight"],
        "stack": stack,
        "last": state["output_norm.weight"],
        "readout": state["de_embedding_proj.weight"].T,
    }
    return jax.tree.map(jnp.array, params)
