"""What a parity check found."""

import math
from dataclasses import dataclass, field

from minillm_jax._model.config import Precision


@dataclass(frozen=True)
class Row:
    level: str
    """weights, embedding, norm, attention, feed-forward, head, wiring, logits, loss, cache,
    gradient, training or update."""
    name: str
    error: float
    """Relative L2. Infinite where the two cannot be compared."""
    tolerance: float
    flax_floor: float | None = None
    """How far Flax lands from float64."""
    torch_floor: float | None = None
    note: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.


@dataclass
class Findings:
    reference: str
    """What the Flax model was compared with."""
    precision: Precision
    tokens: int
    rows: list[Row] = field(default_factory=list)
    first_divergence: str | None = None
    """The PyTorch module path of the first block that fails."""
    cause: str | None = None
    logits: dict[str, float] = field(default_factory=dict)
    """relative_l2, largest_difference, kl and top1_agreement."""
    error_by_position: list[float] = field(default_factory=list)
    loss_curves: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.rows) and all(row.ok for row in self.rows)

    @property
    def finding(self) -> str:
        if self.ok:
            return (
                f"Parity holds: on {self.tokens} tokens in {self.precision}, the logits agree "
                f"within {self.logits['relative_l2']:.1e} (relative L2)."
            )
        failed = [row for row in self.rows if not row.ok]
        here = [row for row in failed if f"{row.name}.".startswith(f"{self.first_divergence}.")]
        facts = "; ".join(map(_fact, (here or failed)[:3]))
        place = f" First divergence: {self.first_divergence}." if self.first_divergence else ""
        cause = (
            f"Cause: {self.cause}" if self.cause else "No usual suspect fits: cause not identified"
        )
        return f"Parity fails.{place} {cause}. Measured: {facts}."

    def __bool__(self) -> bool:
        return self.ok  # So that `assert report` cannot pass by accident.

    def __str__(self) -> str:
        return self.finding


def _fact(row: Row) -> str:
    subject = row.name if row.level in row.name else f"{row.name} ({row.level})"
    if math.isinf(row.error) and row.note:
        return f"{subject} {row.note}"
    return f"{subject} differs by {row.error:.1e}, where {row.tolerance:.1e} is allowed"
