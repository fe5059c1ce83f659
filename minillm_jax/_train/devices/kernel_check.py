"""A fused kernel against plain attention in float32, on the device that is about to train."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from minillm_jax._ops import plain
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.fused import Use, fused_attention
from minillm_jax._ops.visibility import Visibility

LIMIT = 0.05  # Rounding to bfloat16 gives about 0.01.
MOST_SCORES = 2**26  # That plain attention may hold at once.
PARTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values")

Heads = Float[np.ndarray, "batch time heads dim"]


class Finding(NamedTuple):
    what: str
    error: float
    limit: float = LIMIT

    @property
    def passes(self) -> bool:
        return self.error <= self.limit


def check_kernel(execution: Execution, use: Use, options: Mapping[str, Any]) -> list[Finding]:
    """On this host's first device, at the use's own head size, grouping and mask."""
    execution, use = dataclasses.replace(execution, mesh=None), _affordable(use)
    random = np.random.default_rng(0)
    q, k, v, d_out = (
        random.standard_normal((2, use.time, heads, use.dim)).astype(jnp.bfloat16)
        for heads in (use.heads, use.kv_heads, use.kv_heads, use.heads)
    )
    q = q + q  # Sharper attention, in which a single wrong position shows.
    ends = random.random((2, use.time)) < [[4 / use.time], [0.1]]  # Long examples, and short.
    segments = np.cumsum(ends, axis=1, dtype=np.int32) if use.packed else None

    def fused(rate: float) -> Callable[..., list[Heads]]:
        def attend(q: Array, k: Array, v: Array, visible: Visibility) -> Array:
            return fused_attention(q, k, v, visible, Dropout(rate, jax.random.key(0)), execution)

        return _both_ways(attend, use, options)

    wide = (x.astype(np.float32) for x in (q, k, v, d_out))
    exact = _both_ways(_plain, use, {})(segments, *wide)
    found = fused(0.0)(segments, q, k, v, d_out)
    findings = list(map(Finding, PARTS, map(_worst_position, found, exact)))
    if use.dropout:
        dropping = fused(use.dropout)
        findings += _of_dropout(lambda *x: dropping(segments, *x), (q, k, v, d_out), exact[0], use)
    return findings


def _affordable(use: Use) -> Use:
    """Fewer groups of heads, and if need be a shorter row that ends as far into a block."""
    group, time = use.heads // use.kv_heads, use.time
    while 2 * group * time**2 > MOST_SCORES and time > 1024:
        time -= 512
    groups = min(max(MOST_SCORES // (2 * group * time**2), 1), use.kv_heads, 2)
    window = use.window and (use.window if use.window < time or time == use.time else time // 2)
    return use._replace(time=time, heads=groups * group, kv_heads=groups, window=window)


def _plain(q: Array, k: Array, v: Array, visible: Visibility) -> Array:
    return plain.attention(q, k, v, visible, Dropout(), Execution("float32"))


def _both_ways(
    attend: Callable[..., Array], use: Use, options: Mapping[str, Any]
) -> Callable[..., list[Heads]]:
    @jax.jit(compiler_options=dict(options))
    def compiled(segments: Array | None, q: Array, k: Array, v: Array, d_out: Array) -> list[Array]:
        visible = Visibility(True, use.window, segments, use.cap)
        out, back = jax.vjp(lambda *x: attend(*x, visible), q, k, v)
        return [out, *back(d_out)]

    return lambda *arrays: [np.asarray(x).astype(np.float64) for x in compiled(*arrays)]


def _worst_position(found: Heads, exact: Heads) -> float:
    """Against the position's own size and the usual one together, since some are exactly 0."""
    apart, size = (np.sqrt(np.square(x).sum((2, 3))) for x in (found - exact, exact))
    return float((apart / (size + max(size.mean(), 1))).max())


def _of_dropout(
    call: Callable[..., list[Heads]], inputs: tuple[Heads, ...], undropped: Heads, use: Use
) -> list[Finding]:
    """The masks cannot be seen, but they leave their mark."""
    q, k, v, d_out = inputs
    outputs = [call(q, k, v, d_out) for _ in range(3)]
    # The output is linear in the values, so these sums are equal if both passes drop the same.
    forward = np.array([(out * d_out).sum((1, 3)) for out, *_ in outputs])
    backward = np.array([(d_v * v).sum((1, 3)) for *_, d_v in outputs])
    forward = forward.reshape(*backward.shape, -1).sum(-1)
    spread = np.sqrt(np.square(outputs[0][0]).sum() / forward[0].size)
    first, *others = (out - undropped for out, *_ in outputs)
    repeated = max(abs((first * x).sum()) / np.square(first).sum() for x in others)
    # With values of 1, an output is the sum of the kept weights, whose mean is 1.
    kept = call(q, k, np.ones_like(v), d_out)[0][..., 0]
    return [
        Finding("backward pass's dropout", float(abs(forward - backward).max() / spread)),
        Finding("dropout from call to call", float(repeated), 0.5),
        Finding("dropout's scale", abs(kept.mean() - 1), 0.01 + 5 * kept.std() / kept.size**0.5),
    ]
