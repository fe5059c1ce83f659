"""Cross-entropy that holds the logits of only one chunk of positions at a time.

The gradient is computed in the same sweep as the loss, while each chunk's logits exist, so the
head's matmul is not repeated in the backward pass.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from minillm_jax._model.execution import Execution
from minillm_jax._model.layers import Hidden
from minillm_jax._model.tokens import IGNORED_TARGET

LOGITS_PER_DEVICE = {"cpu": 2**23, "gpu": 2**28, "tpu": 2**25}

Head = Float[Array, "vocab d_model"]
Targets = Int[Array, "batch time"]
PerToken = Float[Array, "batch time"]


def shares_of_mean(mask: Float[Array | np.ndarray, "batch time"]) -> PerToken:
    """Each token's weight in sum(loss * mask) / max(sum(mask), 1)."""
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)


def _sweep(
    run: Execution, hidden: Hidden, head: Head, targets: Targets, shares: PerToken
) -> tuple[Float[Array, ""], tuple[Hidden, Head, PerToken]]:
    (batch, time), vocab = targets.shape, len(head)
    devices = 1 if run.mesh is None else run.mesh.size
    wanted = math.ceil(batch * time * vocab / devices / LOGITS_PER_DEVICE[run.platform])
    chunks = min(time, 2 ** math.ceil(math.log2(wanted)))
    # The head is gathered once, and each part of the batch sums its own share of the gradient.
    # Otherwise both would cross the network for every chunk.
    rounded_head = run.shard(head.astype(run.matmul_dtype), "vocab")
    parts = run.batch_shards

    def cut(x: Array) -> Array:
        # Along time, which leaves the batch spread over the devices as it is.
        x = jnp.pad(x, [(0, 0), (0, -time % chunks)] + [(0, 0)] * (x.ndim - 2))
        pieces = x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)
        return pieces.reshape(chunks, -1, *x.shape[2:])

    def join(x: Array) -> Array:
        pieces = x.reshape(chunks, batch, -1, *x.shape[2:]).swapaxes(0, 1)
        return pieces.reshape(batch, -1, *x.shape[2:])[:, :time]

    def one_chunk(d_head: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        x, target, share = chunk
        logits = run.shard(run.einsum("td,vd->tv", x, rounded_head, jnp.float32), "batch", "vocab")
        shifted = logits - logits.max(-1, keepdims=True)
        total = jnp.exp(shifted).sum(-1, keepdims=True)
        is_target = target[:, None] == jnp.arange(vocab)[None]
        losses = jnp.log(total[:, 0]) - jnp.where(is_target, shifted, 0).sum(-1)
        known = (target >= 0) & (target < vocab)
        counted = jnp.where(known, 1.0, jnp.where(target == IGNORED_TARGET, 0.0, jnp.nan))
        d_logits = jnp.exp(shifted) / total - is_target.astype(jnp.float32)
        d_logits *= (share * counted)[:, None]
        left, right = d_logits.reshape(parts, -1, vocab), x.reshape(parts, -1, x.shape[1])
        d_head += run.shard(run.einsum("ptv,ptd->pvd", left, right, jnp.float32), "batch", "vocab")
        return d_head, (run.einsum("tv,vd->td", d_logits, rounded_head), losses * counted)

    pieces: tuple[Array, ...] = (cut(hidden.astype(run.matmul_dtype)), cut(targets), cut(shares))
    zero = run.shard(jnp.zeros((parts, *head.shape), jnp.float32), "batch", "vocab")
    d_heads, by_chunk = jax.lax.scan(one_chunk, zero, pieces)
    d_hidden, losses = by_chunk
    d_head = run.shard(d_heads.sum(0), "vocab", "model").astype(head.dtype)
    if parts > 1:
        # Unless the layers' backward pass waits for the sum, the TPU compiler puts the sum off, and
        # keeps each device's whole copy until then. It drops a mere optimization barrier.
        d_hidden = jnp.where(jnp.isnan(d_head).any(), jnp.nan, d_hidden)
    d_hidden = join(d_hidden).astype(hidden.dtype)
    return (join(losses) * shares).sum(), (d_hidden, d_head, join(losses))


def _backward(
    _: Execution, gradients: tuple[Hidden, Head, PerToken], scale: Float[Array, ""]
) -> tuple[Hidden, Head, None, PerToken]:
    d_hidden, d_head, d_shares = (x * scale.astype(x.dtype) for x in gradients)
    return d_hidden, d_head, None, d_shares


def _loss_only(
    run: Execution, hidden: Hidden, head: Head, targets: Targets, shares: PerToken
) -> Float[Array, ""]:
    """The sum of each token's loss times its share. XLA drops the unused gradient's work."""
    return _sweep(run, hidden, head, targets, shares)[0]


cross_entropy = jax.custom_vjp(_loss_only, nondiff_argnums=(0,))
cross_entropy.defvjp(_sweep, _backward)
