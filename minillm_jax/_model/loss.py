"""Cross-entropy that holds the logits of only one chunk of positions at a time.

The gradient is computed in the same sweep as the loss, while each chunk's logits exist, so the
head's matmul is not repeated in the backward pass.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from minillm_jax._model.execution import Execution
from minillm_jax._model.layers import Hidden
from minillm_jax._model.tokens import IGNORED_TARGET

LOGITS_PER_DEVICE = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**25}

Head = Float[Array, "vocab d_model"]
Targets = Int[Array, "batch time"]
PerToken = Float[Array, "batch time"]


def shares_of_mean(mask: Float[Array, "*rest time"]) -> Float[Array, "*rest time"]:
    """Each token's weight in sum(loss * mask) / max(sum(mask), 1)."""
    mask = mask.astype(jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)


def _sweep(
    run: Execution, hidden: Hidden, head: Head, targets: Targets, shares: PerToken
) -> tuple[Float[Array, ""], tuple[Hidden, Head, PerToken]]:
    (batch, time), vocab = targets.shape, len(head)
    devices = 1 if run.mesh is None else run.mesh.size
    wanted = math.ceil(batch * time * vocab / devices / LOGITS_PER_DEVICE[run.platform])
    chunks = min(time, 2 ** math.ceil(math.log2(wanted)))
    rounded_head = head.astype(run.matmul_dtype)

    def cut(x: Array) -> Array:
        # Along time, which leaves the batch spread over the devices as it is.
        x = jnp.pad(x, [(0, 0), (0, -time % chunks)] + [(0, 0)] * (x.ndim - 2))
        pieces = x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)
        return pieces.reshape(chunks, -1, *x.shape[2:])

    def join(x: Array) -> Array:
        pieces = x.reshape(chunks, batch, -1, *x.shape[2:]).swapaxes(0, 1)
        return pieces.reshape(batch, -1, *x.shape[2:])[:, :time]

    def one_chunk(d_head: Head, chunk: tuple[Array, ...]) -> tuple[Head, tuple[Array, Array]]:
        x, target, share = chunk
        logits = run.einsum("td,vd->tv", x, rounded_head, jnp.float32)
        shifted = logits - logits.max(-1, keepdims=True)
        total = jnp.exp(shifted).sum(-1, keepdims=True)
        is_target = target[:, None] == jnp.arange(vocab)[None]
        losses = jnp.log(total[:, 0]) - jnp.where(is_target, shifted, 0).sum(-1)
        known = (target >= 0) & (target < vocab)
        counted = jnp.where(known, 1.0, jnp.where(target == IGNORED_TARGET, 0.0, jnp.nan))
        d_logits = jnp.exp(shifted) / total - is_target.astype(jnp.float32)
        d_logits *= (share * counted)[:, None]
        d_head += run.einsum("tv,td->vd", d_logits, x, jnp.float32)
        return d_head, (run.einsum("tv,vd->td", d_logits, rounded_head), losses * counted)

    pieces = (cut(hidden.astype(run.matmul_dtype)), cut(targets), cut(shares))
    d_head, (d_hidden, losses) = jax.lax.scan(one_chunk, jnp.zeros(head.shape, jnp.float32), pieces)
    gradients = (join(d_hidden).astype(hidden.dtype), d_head.astype(head.dtype), join(losses))
    return (join(losses) * shares).sum(), gradients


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
