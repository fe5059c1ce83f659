"""What a parity check found."""

import math
from dataclasses import dataclass, field

TOP = "the top-level module"


@dataclass(frozen=True)
class Row:
    """One comparison in a report."""

    level: str
    """weights, embedding, norm, attention, feed-forward, head, wiring, logits, loss, cache,
    gradient, training or update. In the check of any port, output or gradient."""
    name: str
    error: float
    """Relative L2. Infinite where the two cannot be compared."""
    tolerance: float
    flax_floor: float | None = None
    """How far Flax lands from float64."""
    torch_floor: float | None = None
    """How far PyTorch lands from float64, or from itself with its roundings shaken."""
    note: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # False for NaN.


@dataclass(frozen=True)
class Place:
    """An operation near the first divergence."""

    side: str
    state: str
    """agrees, has no twin, parts here, or differs."""
    operation: str
    shape: tuple[int, ...]
    path: str
    source: str | None
    code: str

    @property
    def value(self) -> str:
        return f"{self.operation} {list(self.shape)}"


@dataclass
class Findings:
    """What a parity check found. It is true if parity holds."""

    reference: str
    """What the Flax model was compared with."""
    precision: str
    tokens: int
    rows: list[Row] = field(default_factory=list)
    first_divergence: str | None = None
    """The PyTorch module path of the first block that fails. The top-level module's is empty."""
    cause: str | None = None
    logits: dict[str, float] = field(default_factory=dict)
    """relative_l2, largest_difference, kl and top1_agreement."""
    error_by_position: list[float] = field(default_factory=list)
    loss_curves: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    """What the check could not have seen."""
    inputs: str = ""
    by_names: bool = False
    """Whether the stock decoder's blocks were compared too."""
    torch_source: str | None = None
    """`file.py:123` of the first operation that differs."""
    jax_source: str | None = None
    last_agreed: Place | None = None
    neighbourhood: list[Place] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether every row is within its tolerance."""
        return bool(self.rows) and all(row.ok for row in self.rows)

    @property
    def finding(self) -> str:
        """The verdict in words, with the place and the cause of a failure."""
        if self.ok:
            return f"Parity holds: {self._agreement()} (relative L2)."
        failed = [row for row in self.rows if not row.ok]
        here = [row for row in failed if f"{row.name}.".startswith(f"{self.first_divergence}.")]
        measured = "; ".join(map(fact, (here or failed)[:3]))
        return " ".join(["Parity fails.", *self._where(), f"Measured: {measured}."])

    def _where(self) -> list[str]:
        sentences = []
        if self.first_divergence is not None:
            sentences.append(f"First divergence: {self.first_divergence or TOP}.")
        if self.cause:
            sentences.append(f"Cause: {self.cause}.")
        elif self.by_names:
            sentences.append("No usual suspect fits: cause not identified.")
        lines = (("PyTorch", self.torch_source), ("JAX", self.jax_source))
        sentences += [f"In {side}: {line}." for side, line in lines if line]
        if last := self.last_agreed:
            sentences.append(f"They last agree on {last.value} in {last.path or TOP}.")
        return sentences

    def _agreement(self) -> str:
        if self.by_names:
            error = self.logits["relative_l2"]
            return (
                f"on {self.tokens} tokens in {self.precision}, the logits agree within {error:.1e}"
            )
        worst: dict[str, float] = {}
        for row in self.rows:
            worst[row.level] = max(worst.get(row.level, 0), row.error)
        parts = (f"the {level}s agree within {error:.1e}" for level, error in worst.items())
        return f"on {self.inputs} in {self.precision}, {', and '.join(parts)}"

    def __bool__(self) -> bool:
        return self.ok  # So that `assert report` cannot pass by accident.

    def __str__(self) -> str:
        return self.finding


def fact(row: Row) -> str:
    subject = row.name if row.level in row.name else f"{row.name} ({row.level})"
    if math.isinf(row.error) and row.note:
        return f"{subject} {row.note}"
    return f"{subject} differs by {row.error:.1e}, where {row.tolerance:.1e} is allowed"
