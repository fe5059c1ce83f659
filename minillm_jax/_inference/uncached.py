"""The next token's logits from a module that can only be called whole, with the ids alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from minillm_jax._model.logits import inference_logits
from minillm_jax._model.probes import ROUNDING, agree
from minillm_jax._ops.execution import Execution

BFLOAT16_ROUNDING = 0.03


class Rereader:
    """Reads each row again for every new token.

    Rows are padded on the right to a few widths, so that few programs are compiled. Whether the
    module minds that is tried at each width, and if it does, rows are read at their own lengths.
    """

    def __init__(self, parts: Any, execution: Execution) -> None:
        self._parts, self._execution = parts, execution
        self._takes_padding: dict[int, bool] = {}

    def __call__(self, rows: list[np.ndarray], width: int) -> Float[Array, "batch vocab"]:
        if all(len(row) == width for row in rows):
            return self._padded(rows, width)
        if width not in self._takes_padding:
            self._takes_padding[width] = ignores_padding(
                lambda *given: self._padded(*given)[:1],
                min(rows, key=len),
                len(rows),
                width,
                self._execution,
            )
        if self._takes_padding[width]:
            return self._padded(rows, width)
        return jnp.concatenate([self._padded([row], len(row)) for row in rows])

    def _padded(
        self, rows: list[np.ndarray], width: int, fill: int = 0
    ) -> Float[Array, "batch vocab"]:
        tokens = np.stack(
            [np.pad(row, (0, width - len(row)), constant_values=fill) for row in rows]
        )
        last = np.array([len(row) - 1 for row in rows], np.int32)
        return _logits_at(self._parts, tokens, last, self._execution)


def ignores_padding(
    read: Callable[..., Any], row: np.ndarray, batch: int, width: int, execution: Execution
) -> bool:
    """Whether `read(rows, width, fill)` gives for a padded row what it gives for that row alone."""
    exact = read([row], len(row))
    try:
        padded, otherwise = (read([row] * batch, width, fill) for fill in (0, 1))
    except (TypeError, ValueError, IndexError, AssertionError):  # Past its context, perhaps.
        return False
    rounding = ROUNDING if execution.precision == "float32" else BFLOAT16_ROUNDING
    return bool((padded == otherwise).all() & agree(padded, exact, rounding))


@jax.jit(static_argnames="execution")
def _logits_at(
    parts: Any, tokens: Int[Array, "batch time"], places: Int[Array, " batch"], execution: Execution
) -> Float[Array, "batch vocab"]:
    logits = inference_logits(nnx.unflatten(*parts), tokens, execution)
    return logits[jnp.arange(len(places)), places].astype(jnp.float32)
