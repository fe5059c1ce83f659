"""What each attention kernel can do, and the way into those of the accelerators."""

import contextlib
import contextvars
import importlib
from collections.abc import Container, Iterator
from typing import NamedTuple

import jax
from jaxtyping import Array

from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution, Kernel
from minillm_jax._ops.plain import Keys, Queries
from minillm_jax._ops.sharding import sharding
from minillm_jax._ops.visibility import Visibility

FEATURES = {
    "dropout": "has no dropout",
    "repeatable dropout": "draws dropout from a counter of its own, which serves only the stock "
    "decoder and loss, without --deterministic, --scan-layers or --remat",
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
    # Imported only now, as Pallas is slow to load.
    kernel = importlib.import_module(f"minillm_jax._ops.{ACCELERATORS[execution.kernel]}").attention

    def on_one_device(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        if (uses := _uses.get()) is not None:
            asked = (visible.window, segments is not None, dropout.rate * dropout.active)
            uses.append(Use(q.shape[1], q.shape[2], k.shape[2], k.shape[3], *asked, visible.cap))
        return kernel(q, k, v, visible._replace(segments=segments), dropout, execution)

    q, k, v = (
        x.astype(execution.matmul_dtype) for x in (q, k, v)
    )  # Others' layers may give float32.
    if execution.mesh is None:
        return on_one_device(q, k, v, visible.segments)
    # Left to split cuDNN's call itself, JAX puts a pointer in the program, and no cache knows it.
    heads = sharding(execution.mesh, "batch", None, "heads", shape=k.shape).spec
    rows = sharding(execution.mesh, "batch", shape=k.shape).spec
    return jax.shard_map(
        on_one_device,
        mesh=execution.mesh,
        in_specs=(*[heads] * 3, rows),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, visible.segments)
