"""Every kernel of the CPU on odd sizes, beside the plain form.

Run as a module, it checks a build with the compiler flags given. It prints a digest of the results,
and the number of threads.
"""

import functools
import hashlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from minillm_jax import _ops as ops
from minillm_jax._ops import cpu, cpu_library, plain
from minillm_jax._ops.chunked_loss import chunked_cross_entropy
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.visibility import Visibility, capped
from tests.support import error

LIMITS = {"float32": 2e-6, "mixed": 1e-2}


def fast(precision="float32"):
    run = ops.with_fast_forms(Execution(precision, custom_vjp=True))
    assert run.forms == "cpu", cpu_library.obstacle()
    return run


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(function, *inputs):
    out, backward = jax.vjp(function, *inputs)
    return out, *backward(jnp.asarray(normal(out.shape)[0], out.dtype))


def linear(run, rows, depth, columns, weights="float32"):
    x, weight = normal((rows, depth), (columns, depth))
    return functools.partial(with_gradients, functools.partial(ops.linear, run)), (
        x,
        weight.astype(weights),
    )


def grouped(run, sizes, depth, columns, weights="float32", form=None):
    x, stack = normal((sum(sizes), depth), (len(sizes), columns, depth))

    form = form or (plain.grouped_linear if run.forms == "xla" else ops.grouped_linear)

    def product(sizes, *sides):
        return with_gradients(lambda *x: form(run, *x, sizes), *sides)

    return product, (np.array(sizes, np.int32), x, stack.astype(weights))


def attention(run, time, heads, kv_heads, dim, causal=True, window=None, packing=None):
    random = np.random.default_rng(0)
    ids = random.integers(-1, 3, size=(2, time), dtype=np.int32)
    segments = {None: None, "sorted": np.sort(ids), "scattered": ids}[packing]
    form = plain.attention if run.kernel == "xla" else ops.attention

    def attend(segments, *qkv):
        visible = Visibility(causal, window, segments)
        return with_gradients(lambda *x: form(*x, visible, Dropout(), run), *qkv)

    return attend, (segments, *normal(*[(2, time, n, dim) for n in (heads, kv_heads, kv_heads)]))


def cached(run, batch, heads, kv_heads, dim, slot, window=None):
    capacity, places = 150, np.arange(150)
    q, k, v = normal(*[(batch, 1, n, dim) for n in (heads, kv_heads, kv_heads)])
    held = (x.astype(run.matmul_dtype) for x in normal(*[(batch, kv_heads, capacity, dim)] * 2))
    first = np.maximum(np.minimum(3 * np.arange(batch), slot), slot + 1 - (window or capacity))
    mask = ((places >= first[:, None]) & (places <= slot))[:, None]

    def attend(*inputs):
        return jax.tree.leaves(ops.cached_attention(*inputs, Dropout(), run, None))

    return attend, (q, k, v, plain.LayerCache(*held), np.int32(slot), mask)


def loss(run, time, width, vocab, cap=None, scale=1):
    hidden, head, shares = normal((2, time, width), (vocab, width), (2, time))
    targets = np.random.default_rng(0).integers(vocab, size=(2, time), dtype=np.int32)
    targets[0, ::3], targets[1, -1], shares[1, ::4] = -100, vocab - 1, 0

    def total(hidden, head, shares):
        if run.custom_vjp:
            return chunked_cross_entropy(
                ops.loss_form(run), run, cap, hidden, head, targets, shares
            )
        logits = plain.linear(run, hidden.reshape(-1, width), head, jnp.float32)
        return -(plain.log_probs(capped(logits, cap).reshape(2, time, -1), targets) * shares).sum()

    inputs = scale * hidden, head * np.float32(width**-0.5), abs(shares)
    return functools.partial(with_gradients, total), inputs


CASES = [
    (linear, 1, 1, 1),
    (linear, 1, 300, 515),
    (linear, 7, 33, 2050),
    (linear, 16, 576, 67),
    (linear, 17, 1, 5),
    (linear, 131, 901, 277),
    (linear, 20, 4001, 9),
    (linear, 3, 95, 130, "bfloat16"),
    (linear, 50, 95, 130, "bfloat16"),
    (grouped, (0, 131, 1, 0, 9, 8, 600), 35, 277),
    (grouped, (3, 40, 0), 530, 7, "bfloat16"),
    (attention, 1, 2, 1, 4),
    (attention, 67, 3, 3, 5),
    (attention, 203, 6, 2, 8, True, None, "sorted"),
    (attention, 203, 2, 1, 72, True, 66, "scattered"),
    (attention, 150, 2, 2, 16, False, 5),
    (attention, 130, 2, 1, 24, False, None, "sorted"),
    (attention, 1031, 2, 1, 8, True, 700),
    (cached, 1, 9, 3, 64, 0),
    (cached, 3, 2, 2, 6, 149),
    (cached, 2, 10, 2, 260, 77, 40),
    (loss, 2, 3, 2),
    (loss, 37, 24, 2051),
    (loss, 9, 16, 97, 2.0),
]


def name_of(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


def result(case, run):
    function, inputs = case[0](run, *case[1:])
    return jax.jit(function)(*inputs)


def check(case, found, precision):
    """Against the plain form in float32, and with the dtypes of the plain form in `precision`."""
    function, inputs = case[0](Execution(precision), *case[1:])
    types = [(x.shape, x.dtype) for x in jax.eval_shape(function, *inputs)]
    assert [(x.shape, x.dtype) for x in found] == types
    for ours, exact in zip(found, _exact(case), strict=True):
        limit = LIMITS["mixed" if ours.dtype == jnp.bfloat16 else precision]
        # A single position's attention has no gradient but for rounding.
        is_zero = not np.any(exact)
        assert (abs(ours).max() if is_zero else error(ours, exact)) < limit, name_of(case)


@functools.cache
def _exact(case):
    return result(case, Execution())


if __name__ == "__main__":
    cpu_library.FLAGS += sys.argv[1:]
    cpu.has_amx = lambda: False
    digest = hashlib.sha256()
    for case in CASES:
        for precision in LIMITS:
            check(case, found := result(case, fast(precision)), precision)
            digest.update(b"".join(np.asarray(x).tobytes() for x in found))
    print(digest.hexdigest(), len(list(Path("/proc/self/task").iterdir())))
