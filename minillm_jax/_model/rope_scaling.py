"""The ways of slowing RoPE's rotations, so that a model can read a longer context."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from minillm_jax._base.errors import require

Rates = Float[np.ndarray, " half"]

FIELDS_OF = {
    "linear": (),
    "llama3": ("original_context_len", "low_freq_factor", "high_freq_factor"),
    "yarn": ("original_context_len", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("original_context_len", "attention_factor", "short_factors", "long_factors"),
}
"""What each kind reads besides `factor`."""


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Slows all rotations ("linear"), the slow ones ("llama3", "yarn"), or each by its own factor.

    "longrope" takes `short_factors`, and at every position `long_factors` once any row of the batch
    is longer than `original_context_len`.
    """

    kind: Literal["linear", "llama3", "yarn", "longrope"]
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context_len: int = 8192
    attention_factor: float | None = None
    """Multiplies the rotated queries and keys. By default it follows from `factor`."""
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        require(
            self.kind in FIELDS_OF,
            f"RoPE scaling {self.kind!r} is not supported; use {', '.join(FIELDS_OF)}.",
        )
        require(
            0 < self.factor < math.inf and 0 < self.low_freq_factor < self.high_freq_factor,
            "RoPE scaling needs factor > 0 and 0 < low_freq_factor < high_freq_factor.",
        )
        for name in ("short_factors", "long_factors"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name in dict.fromkeys(FIELDS_OF["yarn"][1:] + FIELDS_OF["longrope"][1:]):
            value = getattr(self, name)
            require(
                name in FIELDS_OF[self.kind] or value == getattr(RopeScaling, name),
                f"{self.kind} RoPE scaling has no {name}; leave it out.",
            )
            require(
                name == "truncate"
                or value is None
                or np.all(np.isfinite(value) & np.less(0, value)),
                f"RoPE scaling needs {name} > 0.",
            )
        require(
            self.kind == "linear" or self.original_context_len > 1,
            "RoPE scaling needs an original_context_len of 2 or more.",
        )

    def _require_fits(self, pairs: int, theta: float) -> None:
        require(
            self.kind != "longrope" or len(self.short_factors) == len(self.long_factors) == pairs,
            f"longrope needs {pairs} short and {pairs} long factors, one for each pair that turns.",
        )
        require(self.kind != "yarn" or theta > 1, "yarn needs a rope_theta above 1.")

    def _in_effect(self) -> "RopeScaling":
        """With what its kind reads and nothing else, so that equal functions compare equal."""
        read = {name: getattr(self, name) for name in FIELDS_OF[self.kind]}
        stated = RopeScaling(kind=self.kind, factor=self.factor, **read)
        if "attention_factor" not in read:
            return stated
        return dataclasses.replace(stated, attention_factor=amplitude(self))


def amplitude(scaling: RopeScaling | None) -> float:
    """What the cosines and sines are multiplied by."""
    if scaling is None or scaling.kind in ("linear", "llama3"):
        return 1.0
    growth = math.log(max(scaling.factor, 1))
    if scaling.kind == "yarn":
        return scaling.attention_factor or 0.1 * growth + 1
    usual = math.sqrt(1 + growth / math.log(scaling.original_context_len))
    return scaling.attention_factor or usual


def turning_point(scaling: RopeScaling | None) -> int | None:
    """The length past which every position turns at other rates."""
    return scaling.original_context_len if scaling and scaling.kind == "longrope" else None


def slowed(scaling: RopeScaling, periods: Rates, theta: float, is_long: bool) -> Rates:
    """Radians per position, from the positions per radian. Rounded where transformers rounds."""
    rates, factor = 1 / periods, scaling.factor
    if scaling.kind == "linear":
        return rates / factor
    if scaling.kind == "longrope":
        each = scaling.long_factors if is_long else scaling.short_factors
        return 1 / (np.array(each, periods.dtype) * periods)
    if scaling.kind == "yarn":
        first, last = _yarn_band(scaling, len(periods), theta)
        pairs = np.arange(len(periods), dtype=periods.dtype)
        kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
        return 1 / (factor * periods) * (1 - kept) + rates * kept
    turns = scaling.original_context_len / (2 * math.pi / rates)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = np.clip((turns - scaling.low_freq_factor) / band, 0, 1)
    return (1 - kept) * rates / factor + kept * rates


def _yarn_band(scaling: RopeScaling, pairs: int, theta: float) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the original context."""
    first, last = (
        pairs * math.log(scaling.original_context_len / (2 * math.pi * turns)) / math.log(theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, 2 * pairs - 1)
