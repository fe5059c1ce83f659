"""Tolerances, measured from how far each framework lands from float64."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bridge._parity.findings import Row

FLOAT32_ROUNDING, BFLOAT16_ROUNDING = 2.0**-24, 2.0**-9


def as_float64(values: Any) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.asarray(values).astype(np.float64))


def relative_l2(found: Any, expected: Any) -> float:
    found, expected = as_float64(found), as_float64(expected)
    if found.shape != expected.shape:
        return math.inf
    distance = (found - expected).norm()
    return 0.0 if distance == 0 else float(distance / expected.norm())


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
        return FLOAT32_ROUNDING if self.precision == "float32" or kept_wide else BFLOAT16_ROUNDING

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
        tolerance = min(self.margin * max(floor, self.rounding(level)), ceiling or self.ceiling)
        return Row(level, name, error, tolerance, *floors)
