"""Cross-entropy that holds the logits of only one chunk of positions at a time.

The gradient is computed in the same sweep as the loss, while each chunk's logits exist, so the
head's matmul is not repeated in the backward pass.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._model.execution import Execution
from minillm_jax._model.tokens import IGNORED_TARGET
from minillm_jax._model.visibility import capped, slope_of_cap

LOGITS_PER_DEVICE = {"cpu": 2**23, "gpu": 2**28, "tpu": 2**25}

Hidden = Float[Array, "batch time d_model"]
Head = Float[Array, "vocab d_model"]
Targets = Int[Array, "batch time"]
PerToken = Float[Array, "batch time"]
Rows = Float[Array, "rows vocab"]
Losses = Float[Array, " rows"]


def shares_of_mean(mask: Float[Array | np.ndarray, "batch time"]) -> PerToken:
    """Each token's weight in sum(loss * mask) / max(sum(mask), 1)."""
    mask = jnp.asarray(mask, jnp.float32)
    return mask / jnp.maximum(mask.sum(), 1)


def log_probs(logits: Float[Array, "batch time vocab"], targets: Targets) -> PerToken:
    """The log-probability of each target, in float32. A target of -100 gives 0."""
    everything = jax.nn.log_softmax(logits.astype(jnp.float32))
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])[None, None]
    return jnp.where(is_target, everything, 0).sum(-1) * _counted(targets, logits.shape[-1])


def _counted(targets: Int[Array, "*shape"], vocab: int) -> Float[Array, "*shape"]:
    """1, or 0 for an ignored target, or NaN for an id that no check could see."""
    known = (targets >= 0) & (targets < vocab)
    return jnp.where(known, 1.0, jnp.where(targets == IGNORED_TARGET, 0.0, jnp.nan))


def _softmax(logits: Rows, is_target: Bool[Array, "rows vocab"]) -> tuple[Losses, Rows]:
    shifted = logits - logits.max(-1, keepdims=True)
    total = jnp.exp(shifted).sum(-1, keepdims=True)
    losses = jnp.log(total[:, 0]) - jnp.where(is_target, shifted, 0).sum(-1)
    return losses, jnp.exp(shifted) / total


def _softmax_in_one_pass(logits: Rows, is_target: Bool[Array, "rows vocab"]) -> tuple[Losses, Rows]:
    """The largest logit, the sum below it and the target's logit come from one reading."""

    def merge(one: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
        shrink = jnp.exp(-abs(one[0] - other[0]))
        total = jnp.where(one[0] > other[0], one[1] + other[1] * shrink, one[1] * shrink + other[1])
        return jnp.maximum(one[0], other[0]), total, one[2] + other[2]

    # With no constant of the logits' shape, which JAX would move out of the loop and store whole.
    each = (logits, (logits == logits).astype(jnp.float32), logits * is_target.astype(jnp.float32))
    nothing = (np.finfo(np.float32).min, np.float32(0), np.float32(0))
    peak, total, wanted = jax.lax.reduce(each, nothing, merge, (1,))
    return jnp.log(total) - (wanted - peak), jnp.exp(logits - peak[:, None]) / total[:, None]


def _in_fewer_passes(run: Execution, head: Head) -> Callable[..., tuple[Array, Any]]:
    """A chunk for a CPU. The head is the left side of the logits' matmul, which is not repacked.

    The softmax's sum and the targets are applied to the small arrays, not to the logits.
    """
    head, einsum = jnp.asarray(head), functools.partial(run.einsum, out=jnp.float32)
    head_t = run.written_out(head.T)

    def weighted_rows(odds: Float[Array, "vocab rows"]) -> Float[Array, "rows d_model"]:
        if run.precision == "float32":
            return einsum("vt,vd->td", odds, head)
        return jax.lax.optimization_barrier(einsum("dv,vt->dt", head_t, odds)).T

    def one_chunk(d_head: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        x, target, share = chunk
        counted, target = _counted(target, len(head)), jnp.clip(target, 0, len(head) - 1)
        logits = einsum("vd,dt->vt", head, run.written_out(x.T))
        peak, weight = logits.max(0), (share * counted)[:, None]
        total = (odds := jnp.exp(logits - peak[None])).sum(0)[:, None]
        losses = jnp.log(total[:, 0]) - (logits[target, jnp.arange(len(x))] - peak)
        expected = weighted_rows(odds) / total
        # For a token that is all but certain, the two terms cancel, so both are rounded alike.
        bits = jnp.finfo(run.matmul_dtype)
        scaled = jax.lax.reduce_precision(
            x.astype(jnp.float32) * (weight / total), bits.nexp, bits.nmant
        )
        d_head += einsum("vt,td->vd", odds, scaled)[None]
        d_head = d_head.at[0, target].add(-scaled * total)
        return d_head, (weight * (expected - head[target].astype(jnp.float32)), losses * counted)

    return one_chunk


@jax.named_scope("loss")
def _sweep(
    run: Execution,
    cap: float | None,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    shares: PerToken,
    learns: bool | None,
) -> tuple[Float[Array, ""], tuple[Hidden, Head, PerToken]]:
    """The loss and its gradients. XLA drops those that go unused, as when no head `learns`.

    `learns` is None where no gradient at all is wanted.
    """
    (batch, time), vocab = targets.shape, len(head)
    devices = 1 if run.mesh is None else run.mesh.size
    wanted = math.ceil(batch * time * vocab / devices / LOGITS_PER_DEVICE[run.platform])
    chunks = min(time, 2 ** math.ceil(math.log2(wanted)))
    # The head is gathered once, and each part of the batch sums its own share of the gradient.
    # Otherwise both would cross the network for every chunk.
    rounded_head = run.shard(head.astype(run.matmul_dtype), "vocab")
    parts = run.batch_shards
    softmax = _softmax_in_one_pass if run.saves_bytes else _softmax
    # Where a GPU takes the gradient, the logits are rounded, as PyTorch's autocast rounds them.
    width = run.matmul_dtype if run.saves_bytes and learns is not None else jnp.float32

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
        logits = run.shard(run.einsum("td,vd->tv", x, rounded_head, width), "batch", "vocab")
        is_target = target[:, None] == jnp.arange(vocab)[None]
        logits = capped(logits.astype(jnp.float32), cap)
        losses, probabilities = softmax(logits, is_target)
        counted = _counted(target, vocab)
        d_logits = probabilities - is_target.astype(jnp.float32)
        d_logits *= (share * counted)[:, None]
        if cap:
            d_logits *= slope_of_cap(logits, cap)
        left, right = d_logits.reshape(parts, -1, vocab), x.reshape(parts, -1, x.shape[1])
        d_head += run.shard(run.einsum("ptv,ptd->pvd", left, right, jnp.float32), "batch", "vocab")
        return d_head, (run.einsum("tv,vd->td", d_logits, rounded_head), losses * counted)

    pieces: tuple[Array, ...] = (cut(hidden.astype(run.matmul_dtype)), cut(targets), cut(shares))
    zero = run.shard(jnp.zeros((parts, *head.shape), jnp.float32), "batch", "vocab")
    is_plain = run.platform == "cpu" and devices == 1 and not cap
    each = _in_fewer_passes(run, rounded_head) if is_plain else one_chunk
    d_heads, by_chunk = jax.lax.scan(each, zero, pieces)
    d_hidden, losses = by_chunk
    if parts > 1:  # A GPU sends it rounded, as it sends every other matrix's gradient.
        d_heads = d_heads.astype(width)
    d_head = jax.lax.reduce_sum(d_heads, (0,))  # Unlike `sum`, it widens nothing.
    d_head = run.shard(d_head, "vocab", "model").astype(head.dtype)
    if parts > 1 and learns:
        # Unless the layers' backward pass waits for the sum, the compiler puts the sum off, and
        # keeps each device's whole copy until then. It drops a mere optimization barrier.
        d_hidden = jnp.where(jnp.isnan(d_head).any(), jnp.nan, d_hidden)
    d_hidden = join(d_hidden).astype(hidden.dtype)
    return (join(losses) * shares).sum(), (d_hidden, d_head, join(losses))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def chunked_cross_entropy(
    run: Execution,
    cap: float | None,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    shares: PerToken,
) -> Float[Array, ""]:
    """The sum of each token's loss times its share. `cap` caps the logits."""
    return _sweep(run, cap, hidden, head, targets, shares, learns=None)[0]


@functools.partial(chunked_cross_entropy.defjvp, symbolic_zeros=True)
def _slope(
    run: Execution,
    cap: float | None,
    inputs: tuple[Hidden, Head, Targets, PerToken],
    tangents: tuple[Array, ...],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """A forward rule serves both modes: transposed, it scales the gradients of the sweep."""
    moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    loss, (d_hidden, d_head, d_shares) = _sweep(run, cap, *inputs, learns=moving[1])
    slope = jnp.float32(0)
    for index, gradient in ((0, d_hidden), (1, d_head), (3, d_shares)):
        if moving[index]:
            slope += (gradient.astype(jnp.float32) * tangents[index].astype(jnp.float32)).sum()
    return loss, slope


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def chunked_log_probs(
    run: Execution, cap: float | None, hidden: Hidden, head: Head, targets: Targets
) -> PerToken:
    """Each token's share is not known until the backward pass, which sweeps a second time."""
    return -_sweep(run, cap, hidden, head, targets, jnp.ones(targets.shape), learns=None)[1][2]


def _keeping_inputs(run: Execution, cap: float | None, *inputs: Array) -> tuple[PerToken, Any]:
    return chunked_log_probs(run, cap, *inputs), inputs


def _second_sweep(
    run: Execution, cap: float | None, inputs: tuple[Hidden, Head, Targets], d_each: PerToken
) -> tuple[Hidden, Head, None]:
    d_hidden, d_head, _ = _sweep(run, cap, *inputs, -d_each, learns=False)[1]
    return d_hidden, d_head, None


chunked_log_probs.defvjp(_keeping_inputs, _second_sweep)
