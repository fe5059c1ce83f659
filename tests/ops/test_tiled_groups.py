import jax
import pytest

from minillm_jax import _ops as ops
from minillm_jax._ops.execution import Execution
from tests.ops.kernel_cases import LIMITS, check, grouped


@pytest.mark.optimized
@pytest.mark.parametrize(
    "sizes", [(0, 131, 1, 0, 9, 8, 600, 0), (0, 1, 0, 0, 1), (9,) * 4, (0, 64)]
)
def test_tiles_give_the_ragged_product_and_its_gradients(sizes):
    for precision in LIMITS:
        function, inputs = grouped(Execution(precision), sizes, 35, 20, form=ops.grouped_linear)
        check((grouped, sizes, 35, 20), jax.jit(function)(*inputs), precision)


def test_the_arithmetic_follows_the_rows_and_not_the_groups():
    _, (sizes, x, weights) = grouped(Execution(), (64,) * 32, 256, 256)
    product = jax.jit(lambda *x: ops.grouped_linear(Execution(), *x))
    flops = product.lower(x, weights, sizes).compile().cost_analysis()["flops"]
    assert 1 <= flops / (2 * 2048 * 256 * 256) < 1.6
