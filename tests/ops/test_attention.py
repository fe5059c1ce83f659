import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minillm_jax._ops import attention
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.visibility import Visibility
from tests.support import error

pytestmark = pytest.mark.optimized


class Float32(Execution):
    matmul_dtype = jnp.float32


def inputs(time):
    random = np.random.default_rng(time)
    return [random.standard_normal((2, time, heads, 8), np.float32) for heads in (6, 2, 2, 6)]


KERNELS = [("xla", 7), ("xla", 200), ("xla", 640), ("splash", 300)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "time", "packed", "causal", "window", "custom_vjp"),
    [
        *((*kernel, packed, True, None, True) for kernel in KERNELS for packed in (False, True)),
        *((*kernel, True, True, window, True) for kernel in KERNELS for window in (5, 130)),
        *((*kernel, False, False, None, True) for kernel in KERNELS),
        ("xla", 200, True, True, 66, False),
        ("xla", 300, True, False, 66, True),
        ("xla", 300, True, True, None, False),
        ("xla", 300, False, True, 65, False),
    ],
)
def test_each_kernel_is_plain_attention_gradients_included(
    kernel, time, packed, causal, window, custom_vjp
):
    *qkv, weights = inputs(time)
    segments = np.sort(np.random.default_rng(0).integers(4, size=(2, time), dtype=np.int32))
    back = np.subtract.outer(np.arange(time), np.arange(time))
    mask = (abs(back) < (window or time)) & ((back >= 0) | (not causal))
    mask = mask & ((segments[:, :, None] == segments[:, None])[:, None] | (not packed))
    # The table keeps float32 from a fused kernel, which its interpreter can check more sharply.
    run = Float32("mixed", kernel=kernel, custom_vjp=custom_vjp)

    def ours(*qkv):
        visible = Visibility(causal, window, jnp.asarray(segments) if packed else None)
        return attention(*qkv, visible, Dropout(), run)

    def plain(*qkv):
        return jax.nn.dot_product_attention(*qkv, mask=jax.lax.optimization_barrier(mask))

    def with_gradients(attend):
        out, backward = jax.vjp(attend, *qkv)
        return out, *backward(weights)

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (ours, plain))
    assert max(map(error, found, expected)) < 1e-5


@pytest.mark.parametrize(("kernel", "time"), KERNELS)
def test_each_kernel_caps_the_scores(kernel, time):
    *qkv, weights = inputs(time)
    run, visible = Float32("mixed", kernel=kernel, custom_vjp=True), Visibility(window=130, cap=1.5)

    def plain(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k.repeat(3, 2)) * 8**-0.5
        scores = jnp.where(visible.mask(time)[:, None], 1.5 * jnp.tanh(scores / 1.5), -jnp.inf)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v.repeat(3, 2))

    @jax.jit(static_argnums=0)
    def with_gradients(attend):
        out, backward = jax.vjp(attend, *qkv)
        return out, *backward(weights)

    found = with_gradients(lambda *qkv: attention(*qkv, visible, Dropout(), run))
    assert max(map(error, found, with_gradients(plain))) < 1e-5


@pytest.mark.parametrize("custom_vjp", [False, True])
@pytest.mark.slow
def test_the_tiled_backward_pass_drops_what_the_forward_pass_dropped(custom_vjp):
    q, k, v, weights = inputs(640)
    dropout = Dropout(0.3, jax.random.key(0))

    @jax.jit
    def total(scales):
        scaled = (x * scale for x, scale in zip((q, k, v), scales, strict=True))
        return (
            attention(*scaled, Visibility(), dropout, Execution(custom_vjp=custom_vjp)) * weights
        ).sum()

    slopes = [(total(1 + 0.01 * step) - total(1 - 0.01 * step)) / 0.02 for step in np.eye(3)]
    assert error(jax.grad(total)(jnp.ones(3)), slopes) < 1e-3


def test_the_tiled_form_returns_the_plain_ones_dtype():
    def dtype(time):
        attend = functools.partial(
            attention, visible=Visibility(), dropout=Dropout(), execution=Execution("mixed")
        )
        return jax.eval_shape(attend, *inputs(time)[:3]).dtype

    assert dtype(7) == dtype(640) == jnp.bfloat16
