"""Causal attention over a few tiles, for training in bfloat16 on a CPU.

Each tile of queries meets the keys up to its end. JAX's own backward pass of that has matmuls with
a transposed left side, which a CPU computes in float32. This one has none.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from minillm_jax._model.execution import Execution

Heads = Float[Array, "batch time heads dim"]
Mask = Bool[Array, "#batch time time"]
# A tile's rows are the positions of all the query heads that share one KV head.
Rows = Float[Array, "batch kv_heads rows dim"]
Keys = Float[Array, "batch kv_heads source dim"]
Odds = Float[Array, "batch kv_heads rows source"]
Step = tuple[Rows, Keys, Keys, Odds, Float[Array, "batch kv_heads rows 1"], Rows]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def stepped_attention(run: Execution, size: int, q: Heads, k: Heads, v: Heads, mask: Mask) -> Heads:
    """`size` is a tile's. `mask` must hide every later position."""
    return _forward(run, size, q, k, v, mask)[0]


def _rows(x: Heads, kv_heads: int) -> Rows:
    return x.swapaxes(1, 2).reshape(len(x), kv_heads, -1, x.shape[3])


def _joined(tiles: list[Rows], heads: int) -> Heads:
    by_head = [x.reshape(len(x), heads, -1, x.shape[3]) for x in tiles]
    return jnp.concatenate(by_head, axis=2).swapaxes(1, 2)


def _forward(
    run: Execution, size: int, q: Heads, k: Heads, v: Heads, mask: Mask
) -> tuple[Heads, list[Step]]:
    (_, time, heads, dim), kv_heads, steps = q.shape, k.shape[2], []
    for start in range(0, time, size):
        end = start + size
        rows, keys, values = (
            run.written_out(_rows(x, kv_heads)) for x in (q[:, start:end], k[:, :end], v[:, :end])
        )
        scores = run.einsum("bhtd,bhsd->bhts", rows, keys, jnp.float32) * dim**-0.5
        seen = jnp.tile(mask[:, None, start:end, :end], (1, 1, heads // kv_heads, 1))
        scores = jnp.where(seen, scores, -jnp.inf)
        odds = jnp.exp(scores - scores.max(-1, keepdims=True))
        total, odds = odds.sum(-1, keepdims=True), odds.astype(run.matmul_dtype)
        out = run.einsum("bhts,bhsd->bhtd", odds, values, jnp.float32) / total
        steps.append((rows, keys, values, odds, total, out))
    return _joined([step[-1] for step in steps], heads), steps


def _backward(
    run: Execution, size: int, steps: list[Step], d_out: Heads
) -> tuple[Heads, Heads, Heads, None]:
    einsum = functools.partial(run.einsum, out=jnp.float32)
    (heads, dim), d_q, d_k, d_v = d_out.shape[2:], [], [], []
    for index, (rows, keys, values, odds, total, out) in enumerate(steps):
        d_rows = _rows(d_out[:, index * size : (index + 1) * size], keys.shape[1]) / total
        baseline = (d_rows * out).sum(-1, keepdims=True)
        d_odds = einsum("bhtd,bhsd->bhts", run.written_out(d_rows), values)
        d_scores = odds.astype(jnp.float32) * (d_odds - baseline) * dim**-0.5
        d_q.append(einsum("bhts,bhsd->bhtd", d_scores, keys))
        # A transposed gradient is cheaper to make, but RoPE's backward pass would read it slowly.
        d_k.append(einsum("bhst,bhtd->bhsd", run.written_out(d_scores.mT), rows))
        d_v.append(einsum("bhdt,bhts->bhds", run.written_out(d_rows.mT), odds))
    d_keys, d_values = _summed(d_k, 2).swapaxes(1, 2), _summed(d_v, 3).transpose(0, 3, 1, 2)
    return _joined(d_q, heads), d_keys, d_values, None


def _summed(parts: list[Array], axis: int) -> Array:
    """Each covers more of `axis` than the one before."""
    total = parts[-1]
    for part in parts[:-1]:
        missing = total.shape[axis] - part.shape[axis]
        total += jnp.pad(part, [(0, missing * (each == axis)) for each in range(part.ndim)])
    # A transpose must not be folded back into a matmul, which then might have no bfloat16 kernel.
    return jax.lax.optimization_barrier(total)


stepped_attention.defvjp(_forward, _backward)
