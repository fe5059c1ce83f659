"""The way into a fused attention kernel, which each device runs on its own part."""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from minillm_jax._model.visibility import Visibility
from minillm_jax._sharding import sharding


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
    """Of whatever is traced meanwhile, so also of layers that are not ours."""
    uses: list[Use] = []
    before = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(before)


@jax.named_scope("kernel")
def fused_attention(
    q: Float[Array, "batch time heads dim"],
    k: Float[Array, "batch time kv_heads dim"],
    v: Float[Array, "batch time kv_heads dim"],
    visible: Visibility,
    dropout: Dropout,
    run: Execution,
) -> Float[Array, "batch time heads dim"]:
    module = importlib.import_module(f"minillm_jax._model.{run.kernel}")  # Pallas is slow to load.
    kernel = getattr(module, f"{run.kernel}_attention")

    def on_one_device(q: Array, k: Array, v: Array, segments: Array | None) -> Array:
        if (uses := _uses.get()) is not None:
            asked = (visible.window, segments is not None, dropout.rate * dropout.active)
            uses.append(Use(q.shape[1], q.shape[2], k.shape[2], k.shape[3], *asked, visible.cap))
        return kernel(q, k, v, visible._replace(segments=segments), dropout, run)

    q, k, v = (x.astype(run.matmul_dtype) for x in (q, k, v))  # Others' layers may give float32.
    if run.mesh is None:
        return on_one_device(q, k, v, visible.segments)
    # Left to split cuDNN's call itself, JAX puts a pointer in the program, and no cache knows it.
    heads = sharding(run.mesh, "batch", None, "heads", shape=k.shape).spec
    rows = sharding(run.mesh, "batch", shape=k.shape).spec
    return jax.shard_map(
        on_one_device,
        mesh=run.mesh,
        in_specs=(*[heads] * 3, rows),
        out_specs=heads,
        check_vma=False,
    )(q, k, v, visible.segments)
