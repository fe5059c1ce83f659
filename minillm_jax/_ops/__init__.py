"""The operations that have fast forms, and the choice among those forms.

`plain.py` defines each of them. `cpu.py`, `gpu.py` and `tpu.py` have one device's forms, and
`tiled_attention.py` and `chunked_loss.py` have those that save memory on any device. Every form
returns the plain one's dtypes. The `Execution` says which to take, so the model never asks.
"""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from minillm_jax._model.config import Activation
from minillm_jax._model.tokens import Tokens
from minillm_jax._ops import chunked_loss, cpu, gpu, plain
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.fused import ACCELERATORS, fused_attention, obstacle
from minillm_jax._ops.plain import Inputs, Keys, LayerCache, Mask, Outputs, Queries, Vectors, Weight
from minillm_jax._ops.tiled_attention import tile_size, tiled_attention
from minillm_jax._ops.visibility import Visibility
from minillm_jax._sharding import Axes


def with_fast_forms(run: Execution) -> Execution:
    """The same execution, with the fastest forms that its devices have."""
    if run.platform == "cpu" and not cpu.obstacle(run):
        return dataclasses.replace(run, forms="cpu", kernel="cpu" if run.shortcuts else "xla")
    if run.platform == "gpu" and run.shortcuts:
        return dataclasses.replace(run, forms="gpu")
    return run


def attention(
    q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout, run: Execution
) -> Queries:
    """Through the execution's kernel, or in XLA where that kernel cannot do this layer."""
    time, dim = q.shape[1], q.shape[3]
    if not obstacle(run, visible, time, dim, dropout=dropout.active):
        if run.kernel in ACCELERATORS:
            return fused_attention(q, k, v, visible, dropout, run)
        if run.kernel == "cpu" and cpu.takes_heads(q, k, v):
            return cpu.attention(q, k, v, visible, run)
    form = plain.attention if time <= 2 * tile_size(time, run) else tiled_attention
    return form(q, k, v, visible, dropout, run)


def cached_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    cache: LayerCache,
    slot: Int[Array, ""],
    mask: Mask,
    dropout: Dropout,
    run: Execution,
    cap: float | None,
) -> tuple[Queries, LayerCache]:
    is_usual = q.shape[1] == 1 and not (dropout.active or cap)
    if run.forms == "cpu" and is_usual and cpu.takes_heads(q, k, v, cache):
        return cpu.cached_attention(q, k, v, cache, slot, mask, run)
    return plain.cached_attention(q, k, v, cache, slot, mask, dropout, run, cap)


def embed(run: Execution, table: Weight, tokens: Tokens) -> Float[Array, "batch time d_model"]:
    return (cpu.embed if run.forms == "cpu" else plain.embed)(table, tokens)


def linear(
    run: Execution,
    x: Inputs,
    weight: Weight,
    axes: Axes | None = None,
    out: DTypeLike | None = None,
) -> Outputs:
    """`axes` are the weight's logical axes. Without any, the compiler decides what to gather."""
    form = cpu.linear if run.forms == "cpu" else plain.linear
    if axes is None:
        return form(run, x, weight, out)
    whole = [None if axis == "model" else axis for axis in axes]
    if run.matmul_dtype == jnp.bfloat16:
        weight = weight.astype(jnp.bfloat16)  # Half the bytes to send.
    # FSDP's parts are gathered. Backwards, the same two steps scatter the gradient's sum.
    weight = run.shard(run.shard(weight, *axes), *whole)
    return run.shard(form(run, x, weight, out), "batch", whole[0])


def loss_form(run: Execution) -> chunked_loss.Form:
    """The parts with which `chunked_loss` works on one chunk of the logits."""
    fast = {"cpu": cpu.LOSS, "gpu": gpu.LOSS} if run.shortcuts else {}
    return fast.get(run.forms, chunked_loss.Form())


def rms_norm(run: Execution, x: Vectors, weight: Float[Array, " dim"], eps: float) -> Vectors:
    is_lean = run.forms == "gpu" and run.precision != "float32"
    return (gpu.rms_norm if is_lean else plain.rms_norm)(x, weight, eps)


def gated(run: Execution, activation: Activation, gate: Vectors, up: Vectors) -> Vectors:
    return (gpu.gated if run.forms == "gpu" else plain.gated)(activation, gate, up)


def shared_input(run: Execution, x: Vectors) -> Vectors:
    """For several linear layers. Rounded first, their gradients add up inside a GPU's matmuls."""
    return x.astype(run.matmul_dtype) if run.forms == "gpu" else x
