"""The TPU's form of attention, which is splash. On a CPU, Pallas interprets it, for tests."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array

from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import LANES, Execution
from minillm_jax._ops.plain import Keys, Queries
from minillm_jax._ops.visibility import Visibility

BLOCKS = (512, 256, LANES)  # Larger blocks keep the matrix unit busier.


def attention(
    q: Queries,
    k: Keys,
    v: Keys,
    visible: Visibility,
    dropout: Dropout,
    execution: Execution,
) -> Queries:
    """On one device's part of the batch and the heads."""
    assert not dropout.active
    (_, time, heads, dim), segments = q.shape, visible.segments
    least = time + -time % LANES
    block = min(execution.tuning.block or next(size for size in BLOCKS if least % size == 0), least)
    padding = -time % block  # At the end, where no real position can see it.
    length = time + padding
    block_of_dq = None if execution.tuning.fused_backward else block
    blocks = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block_of_dq,
        block_kv_dq=block_of_dq,
        use_fused_bwd_kernel=execution.tuning.fused_backward,
    )
    of_a_head: splash.Mask = splash.CausalMask((length, length))
    if visible.window is not None:
        of_a_head = splash.LocalMask((length, length), (visible.window - 1, 0), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([of_a_head] * heads),
        block_sizes=blocks,
        attn_logits_soft_cap=visible.cap,
        residual_checkpoint_name="attention",
        interpret=execution.platform == "cpu",
    )

    def heads_first(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)

    ids = None
    if segments is not None:
        ids = splash.SegmentIds(*[jnp.pad(segments, ((0, 0), (0, padding)))] * 2)
    scaled = (q.astype(jnp.float32) * dim**-0.5).astype(q.dtype)  # The kernel applies no scale.
    out = jax.vmap(kernel)(heads_first(scaled), heads_first(k), heads_first(v), ids)
    return out.swapaxes(1, 2)[:, :time]
