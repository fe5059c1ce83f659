"""The trainer's backward passes are written so that XLA finds a bfloat16 kernel for each matmul."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from minillm_jax._model.binding import Binding, bind
from minillm_jax._model.execution import Execution
from minillm_jax._model.loss import chunked_cross_entropy
from tests.support import config, error, random_tokens, sharp_model

MIXED = Execution("mixed", shortcuts=True)


def compiled_gradient(model, ids, run):
    graph, state = nnx.split(model)

    def loss(state):
        return bind(nnx.merge(graph, state), Binding(run)).loss(ids[:, :-1], ids[:, 1:])

    return jax.jit(jax.grad(loss)).lower(state).compile()


# XLA drops an axis of length 1, and may then turn a matmul into a form that it cannot run.
@pytest.mark.parametrize(("batch", "time", "kv_heads"), [(2, 256, 2), (1, 129, 1)])
def test_the_gradients_are_float32s_to_rounding(batch, time, kv_heads):
    model, ids = (
        sharp_model(config(n_layers=1, n_kv_heads=kv_heads)),
        random_tokens(batch, time + 1),
    )
    found, expected = (
        jax.tree.leaves(compiled_gradient(model, ids, run)(nnx.state(model)))
        for run in (MIXED, Execution())
    )
    assert max(map(error, found, expected)) < 3e-2


@pytest.mark.parametrize("time", [256, 290])
def test_no_matmul_is_widened(time):
    model, ids = sharp_model(config(n_layers=1)), random_tokens(2, time + 1)
    program = compiled_gradient(model, ids, MIXED).as_text()
    dtypes = dict(re.findall(r"%(\S+) = (\w+)\[", program))
    assert {dtypes[left] for left in re.findall(r" dot\(%(\S+),", program)} == {"bf16"}


def test_the_heads_gradient_is_right_for_tokens_that_are_all_but_certain():
    head = jnp.asarray(np.random.default_rng(0).standard_normal((16, 64)), jnp.bfloat16)
    head, targets = head.astype(jnp.float32), jnp.arange(16)[None]
    hidden, shares = head[None] / 4, jnp.full((1, 16), 1 / 17)

    def gradient(run):
        return jax.jit(
            jax.grad(lambda x: chunked_cross_entropy(run, None, hidden, x, targets, shares))
        )(head)

    assert error(gradient(MIXED), gradient(Execution())) < 1e-2
