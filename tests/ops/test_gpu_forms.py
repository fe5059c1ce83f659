"""The forms that a GPU takes, run on a CPU. cuDNN's attention is in tests/accelerators."""

import jax
import numpy as np
import pytest

from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.skeleton import Skeleton, named_arrays
from minillm_jax._ops.execution import Execution
from minillm_jax._train.objective import Objective
from tests.ops import kernel_cases
from tests.support import config, error, random_tokens, sharp_model

pytestmark = pytest.mark.optimized


def loss_and_gradients(run):
    model, ids = sharp_model(config(qk_norm=True)), random_tokens(4, 66)
    batch = Batch(ids[:, :-1], ids[:, 1:], np.ones((4, 65), np.float32))
    objective = Objective(Skeleton.of(model), run)

    def loss(arrays):
        return objective(arrays, batch, jax.random.key(0), training=True)[0]

    return jax.jit(jax.value_and_grad(loss))(named_arrays(model))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed", "bfloat16"])
def test_a_whole_model_is_as_exact_as_with_the_plain_forms(precision):
    runs = Execution(), Execution(precision), Execution(precision, custom_vjp=True, forms="gpu")
    (exact_loss, exact), (_, plain), (loss, lean) = map(loss_and_gradients, runs)
    assert error(loss, exact_loss) < (1e-6 if precision == "float32" else 1e-3)
    ours, usual = (np.array([error(x[name], exact[name]) for name in exact]) for x in (lean, plain))
    # Rounding falls otherwise, and a norm has so few weights that its error swings widely.
    assert ours.mean() < 1.1 * usual.mean() + 1e-6 and ours.max() < 1.5 * usual.max() + 1e-6


@pytest.mark.parametrize("forms", ["gpu", "xla"])
@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("sizes", [(37, 24, 2051), (9, 16, 97, 2.0)])
def test_the_loss_is_the_plain_one(sizes, precision, forms):
    case, run = (kernel_cases.loss, *sizes), Execution(precision, custom_vjp=True, forms=forms)
    kernel_cases.check(case, kernel_cases.result(case, run), precision)


def test_the_softmax_of_one_pass_takes_huge_logits():
    case, run = (kernel_cases.loss, 9, 16, 97, None, 1000), Execution(custom_vjp=True, forms="gpu")
    found, expected = (kernel_cases.result(case, one) for one in (run, Execution()))
    assert max(map(error, found, expected)) < 1e-5
