"""Distances, and the tolerances that follow from a measured noise floor."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bridge._compare.report.findings import Row
from minillm_jax._ops.accuracy import function_error

ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-12, "bfloat16": 2.0**-9, "mixed": 2.0**-9}
CHUNK = 2**20
"""Elements that are widened to float64 at a time."""


def as_float64(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.asarray(values).astype(np.float64))


def sliceable(values: Any) -> Any:
    """Without a copy, and without a compilation for each slice."""
    return values.detach() if isinstance(values, torch.Tensor) else np.asarray(values)


def absolute_l2(found: Any, expected: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(found).astype(np.float64) - expected))


def relative_l2(found: Any, expected: Any) -> float:
    found, expected = sliceable(found), sliceable(expected)
    if tuple(found.shape) != tuple(expected.shape):
        return math.inf
    found, expected = found.reshape(-1), expected.reshape(-1)
    apart, size = torch.zeros(2, dtype=torch.float64)
    for start in range(0, len(found), CHUNK):
        one, other = (as_float64(x[start : start + CHUNK]) for x in (found, expected))
        apart, size = apart.hypot((one - other).norm()), size.hypot(other.norm())
    return 0.0 if apart == 0 else float(apart / size)


@dataclass(frozen=True)
class Judge:
    precision: str
    rtol: float | None = None
    """Replaces the measured tolerances, and so the float64 evaluation."""

    @property
    def margin(self) -> float:
        """How many noise floors two correct implementations may lie apart."""
        return 8 if self.precision == "float32" else 4

    @property
    def ceiling(self) -> float:
        return 1e-3 if self.precision == "float32" else 0.5

    def rounding(self, level: str) -> float:
        """The least that a floor can be. One side may be spared a rounding that the other makes."""
        kept_wide = self.precision == "mixed" and level in ("embedding", "norm")
        return max(ROUNDING["float32" if kept_wide else self.precision], function_error())

    def tolerance(self, level: str, floor: float, ceiling: float | None = None) -> float:
        return min(self.margin * max(floor, self.rounding(level)), ceiling or self.ceiling)

    def row(
        self,
        level: str,
        name: str,
        flax: Any,
        pytorch: Any,
        exact: Any,
        ceiling: float | None = None,
    ) -> Row:
        error = relative_l2(flax, pytorch)
        if self.rtol is not None:
            return Row(level, name, error, self.rtol)
        floors = relative_l2(flax, exact), relative_l2(pytorch, exact)
        # A fault moves one side away from float64, so only the nearer side is believed. The
        # ceiling holds when both are wrong, or the model is so unstable that nothing can be told.
        floor = min((floor for floor in floors if not math.isnan(floor)), default=0)
        return Row(level, name, error, self.tolerance(level, floor, ceiling), *floors)
