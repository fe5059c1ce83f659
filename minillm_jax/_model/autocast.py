"""Guards the autocast that brings `mixed` precision to the matmuls of the user's own layers."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core, source_info_util

from minillm_jax._base.errors import InputError
from minillm_jax._ops.execution import AUTOCAST, Execution

OURS = ("minillm_jax.", "flax.nnx.helpers")


def inner_programs(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    values = (y for x in equation.params.values() for y in (x if type(x) is tuple else [x]))
    opened = (x.jaxpr if isinstance(x, core.ClosedJaxpr) else x for x in values)
    return [x for x in opened if isinstance(x, core.Jaxpr)]


def refuse_rounded_integers(
    module: nnx.Module,
    execution: Execution,
    trace: Callable[[], core.Jaxpr],
    has_own_loss: bool = False,
) -> None:
    """JAX's autocast would also round a product of integers, such as a hash of the ids."""
    is_ours = all(type(part).__module__.startswith(OURS) for _, part in nnx.iter_modules(module))
    if execution.precision == "float32" or (is_ours and not has_own_loss):
        return
    for product in _autocast_products(trace()):
        factors = product.invars[:2]  # A ragged product also takes the sizes of its groups.
        if not all(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in factors):
            raise InputError(
                f"In {execution.precision} precision, the product of integers at "
                f"{source_info_util.summarize(product.source_info)} would be rounded to bfloat16; "
                'give that call precision="highest".'
            )


def _autocast_products(program: core.Jaxpr) -> Iterator[Any]:
    for equation in program.eqns:
        if equation.params.get("precision") == jax.lax.DotAlgorithmPreset[AUTOCAST]:
            yield equation
        for inner in inner_programs(equation):
            yield from _autocast_products(inner)
