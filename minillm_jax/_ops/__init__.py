"""The operations that have fast forms, and the choice among those forms.

`plain.py` defines each of them. `cpu.py`, `gpu.py` and `tpu.py` have one device's forms, and
`tiled_attention.py`, `tiled_groups.py` and `chunked_loss.py` have those for any device. Every form
returns the plain one's dtypes. The `Execution` says which to take, so the model never asks.
"""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from minillm_jax._base.types import Activation
from minillm_jax._ops import chunked_loss, cpu, gpu, plain, tiled_groups
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.fused import ACCELERATORS, fused_attention, obstacle
from minillm_jax._ops.plain import Inputs, Keys, LayerCache, Mask, Outputs, Queries, Vectors, Weight
from minillm_jax._ops.sharding import Axes
from minillm_jax._ops.tiled_attention import tile_size, tiled_attention
from minillm_jax._ops.token_ids import Tokens
from minillm_jax._ops.visibility import Visibility


def with_fast_forms(execution: Execution) -> Execution:
    """The same execution, with the fastest forms that its devices have."""
    if execution.platform == "cpu" and not cpu.obstacle(execution):
        return dataclasses.replace(
            execution, forms="cpu", kernel="cpu" if execution.custom_vjp else "xla"
        )
    if execution.platform == "gpu" and execution.custom_vjp:
        return dataclasses.replace(execution, forms="gpu")
    return execution


def attention(
    q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout, execution: Execution
) -> Queries:
    """Through the execution's kernel, or in XLA where that kernel cannot do this layer."""
    time, dim = q.shape[1], q.shape[3]
    if not obstacle(execution, visible, time, dim, dropout=dropout.active):
        if execution.kernel in ACCELERATORS:
            return fused_attention(q, k, v, visible, dropout, execution)
        if execution.kernel == "cpu" and cpu.takes_heads(q, k, v):
            return cpu.attention(q, k, v, visible, execution)
    form = plain.attention if time <= 2 * tile_size(time, execution) else tiled_attention
    return form(q, k, v, visible, dropout, execution)


def cached_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    cache: LayerCache,
    slot: Int[Array, ""],
    mask: Mask,
    dropout: Dropout,
    execution: Execution,
    cap: float | None,
) -> tuple[Queries, LayerCache]:
    is_usual = q.shape[1] == 1 and not (dropout.active or cap)
    if execution.forms == "cpu" and is_usual and cpu.takes_heads(q, k, v, cache):
        return cpu.cached_attention(q, k, v, cache, slot, mask, execution)
    return plain.cached_attention(q, k, v, cache, slot, mask, dropout, execution, cap)


def embed(
    execution: Execution, table: Weight, tokens: Tokens
) -> Float[Array, "batch time d_model"]:
    return (cpu.embed if execution.forms == "cpu" else plain.embed)(table, tokens)


def linear(
    execution: Execution,
    x: Inputs,
    weight: Weight,
    axes: Axes | None = None,
    out: DTypeLike | None = None,
    order: plain.Order = "oi",
) -> Outputs:
    """`axes` are the weight's logical axes. Without any, the compiler decides what to gather."""
    form = cpu.linear if execution.forms == "cpu" else plain.linear
    if axes is None:
        return form(execution, x, weight, out, order)
    whole = [None if axis == "model" else axis for axis in axes]
    if execution.matmul_dtype == jnp.bfloat16:
        weight = weight.astype(jnp.bfloat16)  # Half the bytes to send.
    # FSDP's parts are gathered. Backwards, the same two steps scatter the gradient's sum.
    weight = execution.shard(execution.shard(weight, *axes), *whole)
    return execution.shard(form(execution, x, weight, out, order), "batch", whole[0])


def grouped_linear(
    execution: Execution, x: Inputs, weights: plain.Stack, sizes: plain.Sizes
) -> Outputs:
    elsewhere = plain if execution.platform == "tpu" else tiled_groups
    return (cpu if execution.forms == "cpu" else elsewhere).grouped_linear(
        execution, x, weights, sizes
    )


def loss_form(execution: Execution) -> chunked_loss.Form:
    """The parts with which `chunked_loss` works on one chunk of the logits."""
    fast = {"cpu": cpu.LOSS, "gpu": gpu.LOSS} if execution.custom_vjp else {}
    return fast.get(execution.forms, chunked_loss.Form())


def rms_norm(execution: Execution, x: Vectors, weight: Float[Array, " dim"], eps: float) -> Vectors:
    is_lean = execution.forms == "gpu" and execution.precision != "float32"
    return (gpu.rms_norm if is_lean else plain.rms_norm)(x, weight, eps)


def gated(execution: Execution, activation: Activation, gate: Vectors, up: Vectors) -> Vectors:
    return (gpu.gated if execution.forms == "gpu" else plain.gated)(activation, gate, up)


def shared_input(execution: Execution, x: Vectors) -> Vectors:
    """For several linear layers. Rounded first, their gradients add up inside a GPU's matmuls."""
    return x.astype(execution.matmul_dtype) if execution.forms == "gpu" else x
