"""The cross-entropy of `hidden @ head.T` and its gradients, with a chunk of the logits at a time.

It computes what `plain.linear` and then `plain.log_probs` compute, but never holds all the logits.
The gradients come from the same sweep as the loss, so the backward pass repeats no matmul.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import counted
from minillm_jax._ops.visibility import capped, slope_of_cap

LOGITS_PER_DEVICE = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**25}
# A chunk moves 12 bytes for each entry of the head, and so does rows / 2 FLOPs for each byte. A
# v6e needs 560 to keep its matrix unit busy, and an H100 needs 300.
FEWEST_ROWS = {"cpu": 1, "gpu": 1024, "tpu": 2048}

Hidden = Float[Array, "batch time d_model"]
Head = Float[Array, "vocab d_model"]
Targets = Int[Array, "batch time"]
PerToken = Float[Array, "batch time"]
Logits = Float[Array, "rows vocab"]
PerRow = Float[Array, " rows"]


def _cross_entropy(
    logits: Logits, targets: Int[Array, " rows"], weights: PerRow
) -> tuple[PerRow, Logits]:
    is_target = targets[:, None] == jnp.arange(logits.shape[1])[None]
    shifted = logits - logits.max(-1, keepdims=True)
    total = jnp.exp(shifted).sum(-1, keepdims=True)
    losses = jnp.log(total[:, 0]) - jnp.where(is_target, shifted, 0).sum(-1)
    return losses, (jnp.exp(shifted) / total - is_target.astype(jnp.float32)) * weights[:, None]


class Form(NamedTuple):
    """The parts of the work on one chunk that a device may replace."""

    einsum: Callable[..., Array] = Execution.einsum
    cross_entropy: Callable[..., tuple[PerRow, Logits]] = _cross_entropy
    """Each row's loss, and the gradient of their sum under the given weights."""
    rounds: bool = False
    """Whether a pass that takes the gradient rounds the logits, as PyTorch's autocast does."""


def _count_chunks(execution: Execution, rows: float, vocab: int) -> int:
    """A power of two. `rows` are those of one device."""
    logits = rows * vocab / execution.mesh_shape.tensor
    wanted = math.ceil(math.log2(logits / LOGITS_PER_DEVICE[execution.platform]))
    most = math.floor(math.log2(rows / FEWEST_ROWS[execution.platform]))
    return 2 ** max(min(wanted, most), 0)


@jax.named_scope("loss")
def _sweep(
    form: Form,
    execution: Execution,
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
    parts = execution.batch_shards
    chunks = min(time, _count_chunks(execution, batch * time / parts, vocab))
    # The head is gathered once, and each part of the batch sums its own share of the gradient.
    # Otherwise both would cross the network for every chunk.
    rounded_head = execution.shard(head.astype(execution.matmul_dtype), "vocab")
    width = execution.matmul_dtype if form.rounds and learns is not None else jnp.float32
    einsum = functools.partial(form.einsum, execution)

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
        logits = execution.shard(einsum("td,vd->tv", x, rounded_head, width), "batch", "vocab")
        logits, counts = capped(logits.astype(jnp.float32), cap), counted(target, vocab)
        losses, d_logits = form.cross_entropy(logits, target, share * counts)
        if cap:
            d_logits *= slope_of_cap(logits, cap)
        by_part = d_logits.reshape(parts, -1, vocab), x.reshape(parts, -1, x.shape[1])
        d_head += execution.shard(einsum("ptv,ptd->pvd", *by_part, jnp.float32), "batch", "vocab")
        return d_head, (einsum("tv,vd->td", d_logits, rounded_head), losses * counts)

    pieces: tuple[Array, ...] = (
        cut(hidden.astype(execution.matmul_dtype)),
        cut(targets),
        cut(shares),
    )
    zero = execution.shard(jnp.zeros((parts, *head.shape), jnp.float32), "batch", "vocab")
    d_heads, by_chunk = jax.lax.scan(one_chunk, zero, pieces)
    d_hidden, losses = by_chunk
    if parts > 1:  # A GPU sends it rounded, as it sends every other matrix's gradient.
        d_heads = d_heads.astype(width)
    d_head = jax.lax.reduce_sum(d_heads, (0,))  # Unlike `sum`, it widens nothing.
    d_head = execution.shard(d_head, "vocab", "model").astype(head.dtype)
    if parts > 1 and learns:
        # Unless the layers' backward pass waits for the sum, the compiler puts the sum off, and
        # keeps each device's whole copy until then. It drops a mere optimization barrier.
        d_hidden = jnp.where(jnp.isnan(d_head).any(), jnp.nan, d_hidden)
    d_hidden = join(d_hidden).astype(hidden.dtype)
    return (join(losses) * shares).sum(), (d_hidden, d_head, join(losses))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def chunked_cross_entropy(
    form: Form,
    execution: Execution,
    cap: float | None,
    hidden: Hidden,
    head: Head,
    targets: Targets,
    shares: PerToken,
) -> Float[Array, ""]:
    """The sum of each token's loss times its share. `cap` caps the logits."""
    return _sweep(form, execution, cap, hidden, head, targets, shares, learns=None)[0]


@functools.partial(chunked_cross_entropy.defjvp, symbolic_zeros=True)
def _slope(
    form: Form,
    execution: Execution,
    cap: float | None,
    inputs: tuple[Hidden, Head, Targets, PerToken],
    tangents: tuple[Array, ...],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """A forward rule serves both modes: transposed, it scales the gradients of the sweep."""
    moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
    loss, (d_hidden, d_head, d_shares) = _sweep(form, execution, cap, *inputs, learns=moving[1])
    slope = jnp.float32(0)
    for index, gradient in ((0, d_hidden), (1, d_head), (3, d_shares)):
        if moving[index]:
            slope += (gradient.astype(jnp.float32) * tangents[index].astype(jnp.float32)).sum()
    return loss, slope


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def chunked_log_probs(
    form: Form,
    execution: Execution,
    cap: float | None,
    hidden: Hidden,
    head: Head,
    targets: Targets,
) -> PerToken:
    """Each token's share is not known until the backward pass, which sweeps a second time."""
    return -_sweep(
        form, execution, cap, hidden, head, targets, jnp.ones(targets.shape), learns=None
    )[1][2]


def _keeping_inputs(
    form: Form, execution: Execution, cap: float | None, *inputs: Array
) -> tuple[PerToken, Any]:
    return chunked_log_probs(form, execution, cap, *inputs), inputs


def _second_sweep(
    form: Form,
    execution: Execution,
    cap: float | None,
    inputs: tuple[Hidden, Head, Targets],
    d_each: PerToken,
) -> tuple[Hidden, Head, None]:
    d_hidden, d_head, _ = _sweep(form, execution, cap, *inputs, -d_each, learns=False)[1]
    return d_hidden, d_head, None


chunked_log_probs.defvjp(_keeping_inputs, _second_sweep)
