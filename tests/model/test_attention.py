from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minillm_jax._model.attention import causal_attention, choose_kernel
from minillm_jax._model.dropout import Dropout
from minillm_jax._model.execution import Execution
from tests.support import config, error

H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0")
T4 = SimpleNamespace(platform="gpu", device_kind="NVIDIA T4", compute_capability="7.5")
TPU = SimpleNamespace(platform="tpu")


def inputs(time):
    random = np.random.default_rng(time)
    return [random.standard_normal((2, time, heads, 8), np.float32) for heads in (6, 2, 2, 6)]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kernel", "time"), [("xla", 7), ("xla", 200), ("xla", 300), ("xla", 640), ("splash", 300)]
)
def test_each_kernel_is_plain_attention_gradients_included(kernel, time, packed):
    *qkv, weights = inputs(time)
    segments = np.sort(np.random.default_rng(0).integers(4, size=(2, time), dtype=np.int32))
    mask = (segments[:, :, None] == segments[:, None])[:, None] if packed else None

    def ours(*qkv):
        ids = jnp.asarray(segments) if packed else None
        return causal_attention(*qkv, ids, Dropout(), Execution(kernel=kernel))

    def plain(*qkv):
        return jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=True)

    def with_gradients(attend):
        out, backward = jax.vjp(attend, *qkv)
        return out, *backward(weights)

    found, expected = (jax.jit(with_gradients, static_argnums=0)(f) for f in (ours, plain))
    assert max(map(error, found, expected)) < 1e-5


def test_the_tiled_backward_pass_drops_what_the_forward_pass_dropped():
    q, k, v, weights = inputs(640)
    dropout = Dropout(0.3, jax.random.key(0))

    @jax.jit
    def total(scales):
        scaled = (x * scale for x, scale in zip((q, k, v), scales, strict=True))
        return (causal_attention(*scaled, None, dropout, Execution()) * weights).sum()

    slopes = [(total(1 + 0.01 * step) - total(1 - 0.01 * step)) / 0.02 for step in np.eye(3)]
    assert error(jax.grad(total)(jnp.ones(3)), slopes) < 1e-3


@pytest.mark.parametrize(
    ("device", "changes", "precision", "packed", "kernel"),
    [
        (H100, {}, "mixed", False, "cudnn"),
        (H100, {}, "mixed", True, "xla"),
        (H100, {}, "float32", False, "xla"),
        (H100, {"head_dim": 12}, "mixed", False, "xla"),
        (T4, {}, "mixed", False, "xla"),
        (TPU, {}, "bfloat16", True, "splash"),
        (TPU, {"dropout": 0.1}, "mixed", False, "xla"),
        (SimpleNamespace(platform="cpu"), {}, "mixed", False, "xla"),
    ],
)
def test_a_kernel_is_chosen_only_where_it_is_right(device, changes, precision, packed, kernel):
    assert choose_kernel(device, config(**changes), precision, packed=packed)[0] == kernel
