"""Splash attention, the fused kernel for TPUs. On a CPU, Pallas interprets it, for tests."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float

from minillm_jax._model.execution import Execution
from minillm_jax._model.visibility import Visibility
from minillm_jax._sharding import partition

LANES = 128  # Every block is a multiple of this.
BLOCKS = (512, 256, LANES)  # Larger blocks keep the matrix unit busier.


def splash_attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch time kv_heads dim"],
    v: Float[Array, "batch time kv_heads dim"],
    visible: Visibility,
    run: Execution,
) -> Float[Array, "batch time heads dim"]:
    time, dim, segments = q.shape[1], q.shape[3], visible.segments
    padding = -time % LANES  # At the end, where no real position can see it.
    length = time + padding
    block = next(size for size in BLOCKS if length % size == 0)
    blocks = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )

    def on_one_device(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        of_a_head: splash.Mask = splash.CausalMask((length, length))
        if visible.window is not None:
            of_a_head = splash.LocalMask((length, length), (visible.window - 1, 0), offset=0)
        mask = splash.MultiHeadMask([of_a_head] * q.shape[1])
        kernel = splash.make_splash_mha_single_device(
            mask,
            block_sizes=blocks,
            residual_checkpoint_name="attention",
            interpret=run.platform == "cpu",
        )
        ids = None if segments is None else splash.SegmentIds(segments, segments)
        return jax.vmap(kernel)(q, k, v, ids)

    def heads_first(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0))).swapaxes(1, 2)

    attend = on_one_device
    if run.mesh is not None:
        split = partition("batch", "heads")
        attend = jax.shard_map(
            on_one_device,
            mesh=run.mesh,
            in_specs=(split, split, split, partition("batch")),
            out_specs=split,
            check_vma=False,
        )
    if segments is not None:
        segments = jnp.pad(segments, ((0, 0), (0, padding)))
    scaled = (q.astype(jnp.float32) * dim**-0.5).astype(q.dtype)  # The kernel applies no scale.
    out = attend(heads_first(scaled), heads_first(k), heads_first(v), segments)
    return out.swapaxes(1, 2)[:, :time]
