"""Causal attention: the plain definition, the fused kernels, and the choice between them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._model.config import ModelConfig, Precision
from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution, Kernel
from minillm_jax._model.tiled_attention import tile_size, tiled_attention

Queries = Float[Array, "batch time heads dim"]
Keys = Float[Array, "batch time kv_heads dim"]
Segments = Int[Array, "batch time"]


def choose_kernel(
    device: jax.Device, config: ModelConfig, precision: Precision, *, packed: bool = False
) -> tuple[Kernel, str]:
    """The fastest training kernel that computes the right thing on this device, and why."""
    if device.platform == "cpu":
        return "xla", "a CPU has no fused kernel"
    if config.dropout:
        return "xla", "the fused kernels have no dropout"
    if precision == "float32":
        return "xla", "the fused kernels do not keep float32's precision"
    if device.platform == "tpu":
        return "splash", "the fused kernel for TPUs"
    if packed:
        return "xla", "cuDNN cannot keep packed examples apart"
    if config.head_dim % 8 or config.head_dim > 128:
        return "xla", f"cuDNN needs a head size of 8, 16, ... 128, not {config.head_dim}"
    if "nvidia" not in device.device_kind.lower() or float(device.compute_capability) < 8:
        return "xla", "cuDNN needs an NVIDIA GPU of compute capability 8.0 or later"
    return "cudnn", "the fused kernel for NVIDIA GPUs"


def causal_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments | None, dropout: Dropout, run: Execution
) -> Queries:
    """Each position attends to itself and to the earlier positions of its own segment."""
    time = q.shape[1]
    if run.kernel == "splash":
        from minillm_jax._model.splash import splash_attention  # Pallas is slow to import.

        assert not dropout.active
        return splash_attention(q, k, v, segments, run)
    if run.kernel == "cudnn":
        assert not dropout.active and segments is None
        # cuDNN's backward pass wants an even length. Nothing attends to what comes after it.
        q, k, v = (jnp.pad(x, ((0, 0), (0, time % 2), (0, 0), (0, 0))) for x in (q, k, v))
        fused = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return fused[:, :time]
    if time > 2 * tile_size(time, run.platform):
        return tiled_attention(q, k, v, segments, dropout, run)
    visible = jnp.tri(time, dtype=bool)[None]
    if segments is not None:
        visible &= segments[:, :, None] == segments[:, None, :]
    return plain_attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), visible, dropout, run)


def plain_attention(
    q: Queries,
    k: Float[Array, "batch kv_heads source dim"],
    v: Float[Array, "batch kv_heads source dim"],
    visible: Bool[Array, "#batch time source"],
    dropout: Dropout,
    run: Execution,
) -> Queries:
    batch, time, heads, dim = q.shape
    kv_heads, source = k.shape[1:3]
    # Heads go first, and the queries that share a KV head become rows of one matmul.
    rows = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)
    scores = run.einsum("bhtd,bhsd->bhts", rows, k, jnp.float32) * dim**-0.5
    scores = jnp.where(visible[:, None], scores.reshape(batch, heads, time, source), -jnp.inf)
    weights = dropout(jax.nn.softmax(scores, axis=-1)).reshape(batch, kv_heads, -1, source)
    mixed = run.einsum("bhts,bhsd->bhtd", weights, v)
    return mixed.reshape(batch, heads, time, dim).swapaxes(1, 2)
