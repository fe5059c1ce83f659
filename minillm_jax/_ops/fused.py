"""What each attention kernel can do, and the way into those of the accelerators."""

import contextlib
import contextvars
import dataclasses
import importlib
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution, Kernel
from minillm_jax._ops.plain import Keys, Queries
from minillm_jax._ops.visibility import Visibility

FEATURES = {
    "dropout": "has no dropout",
    "repeatable dropout": "draws dropout from a counter of its own, which serves only the stock "
    "decoder and loss, without --deterministic, --scan-layers, --remat or a loop over "
    "microbatches that the compiler may unroll",
    "float32": "does not keep float32's precision",
    "segments": "cannot keep packed examples apart",
    "window": "has no window",
    "cap": "cannot cap the scores",
    "lookahead": "is always causal here",
}
"""What a layer can ask for, and how to say that a kernel lacks it."""

KERNELS: dict[Kernel, Container[str]] = {
    "xla": FEATURES,
    "cpu": {"segments", "window", "float32", "lookahead"},
    "splash": {"segments", "window", "cap"},
    "cudnn": {"segments", "window", "dropout"},
}
ACCELERATORS = {"cudnn": "gpu", "splash": "tpu"}
"""The device whose file has each of these kernels."""
LONGEST_MASK = 2**15  # Tokens. A row's mask then takes 2 GiB.


def obstacle(
    execution: Execution, visible: Visibility, time: int, head_dim: int, *, dropout: bool
) -> str | None:
    """Why the execution's kernel cannot serve such a layer."""
    asked = {
        "dropout": dropout,
        "repeatable dropout": dropout and execution.tuning.dropout_seed is None,
        "float32": execution.precision == "float32",
        "segments": visible.segments is not None,
        "window": visible.window is not None,
        "cap": visible.cap is not None,
        "lookahead": not visible.causal,
    }
    for feature, lacking in FEATURES.items():
        if asked[feature] and feature not in KERNELS[execution.kernel]:
            return f"{execution.kernel} {lacking}"
    if execution.kernel == "cudnn" and head_dim not in range(
        8, execution.tuning.largest_head + 1, 8
    ):
        return f"cudnn needs a head size of 8, 16, ... {execution.tuning.largest_head}"
    if execution.kernel == "cudnn" and asked["segments"] and time > LONGEST_MASK:
        return f"cudnn's mask for packed examples is too large past {LONGEST_MASK:,} tokens"
    return None


class Use(NamedTuple):
    """What a layer asked of the kernel on one device."""

    time: int
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    packed: bool = False
    dropout: float = 0.0
    cap: float | None = None
    rows: int = 1


_uses: contextvars.ContextVar[list[Use] | None] = contextvars.ContextVar("uses", default=None)


@contextlib.contextmanager
def noting_uses() -> Iterator[list[Use]]:
    """Collects the uses of whatever is traced meanwhile, so also of layers that are not ours."""
    uses: list[Use] = []
    before = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(before)


@jax.named_scope("kernel")
def fused_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    visible: Visibility,
    dropout: Dropout,
    execution: Execution,
) -> Queries:
    """Each device runs the kernel on its own part of the batch and the heads."""
    if execution.is_replica:
        whole = dataclasses.replace(execution, is_replica=False)
        return _on_the_rows_of_all_replicas(
            lambda q, k, v, segments: fused_attention(
                q, k, v, visible._replace(segments=segments), dropout, whole
            )
        )(q, k, v, visible.segments)
    # Imported only now, as Pallas is slow to load.
    kernel = importlib.import_module(f"minillm_jax._ops.{ACCELERATORS[execution.kernel]}").attention

    def on_one_device(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        if (uses := _uses.get()) is not None:
            asked = (visible.window, segments is not None, dropout.rate * dropout.active)
            rows, time, heads, dim = q.shape
            uses.append(Use(time, heads, k.shape[2], dim, *asked, visible.cap, rows))
        return kernel(q, k, v, visible._replace(segments=segments), dropout, execution)

    q, k, v = (
        x.astype(execution.matmul_dtype) for x in (q, k, v)
    )  # Others' layers may give float32.
    if execution.mesh is None:
        return on_one_device(q, k, v, visible.segments)
    # Left to split cuDNN's call itself, JAX puts a pointer in the program, and no cache knows it.
    heads = execution.sharding(k.shape, "batch", None, "heads").spec
    rows = execution.sharding(k.shape, "batch").spec
    return jax.shard_map(
        on_one_device,
        mesh=execution.mesh,
        in_specs=(*[heads] * 3, rows),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, visible.segments)


def _on_the_rows_of_all_replicas(function: Callable[..., Array]) -> Callable[..., Array]:
    """Under `vmap` it is one call with more rows. JAX's own rule for cuDNN fails on a mask."""
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def joined(replicas: int, is_mapped: Any, *arrays: Any) -> tuple[Array, bool]:
        def rows(x: Array, has_axis: bool) -> Array:
            return jax.lax.collapse(x if has_axis else jnp.stack([x] * replicas), 0, 2)

        out = function(*jax.tree.map(rows, list(arrays), list(is_mapped)))
        return out.reshape(replicas, -1, *out.shape[1:]), True

    return mapped
