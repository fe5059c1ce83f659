"""What a parity check found."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

TOP = "the top-level module"
PLURALS = {
    "output": "outputs",
    "gradient": "gradients",
    "cache": "cached steps",
    "training": "training steps",
    "update": "weights' updates",
    "statistics": "running statistics",
}


@dataclass(frozen=True)
class Row:
    """One comparison in a report."""

    level: str
    """weights, embedding, norm, attention, feed-forward, head, wiring, logits, loss, cache,
    gradient, training or update. In the check of any port, output, constant, gradient, cache,
    training, update or statistics."""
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
class Difference:
    """One place where the two sides compute something else."""

    path: str
    torch_source: str | None
    jax_source: str | None
    cause: str | None
    error: float | None = None
    """Relative L2 at that place, if it is small enough for the check to have gone on."""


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
    differences: list[Difference] = field(default_factory=list)
    """The first one and, after each that is small, the next. A line of the model counts once."""
    differing_rows: list[int] = field(default_factory=list)
    differing_positions: list[int] = field(default_factory=list)
    """Where the first output that fails differs, unless that is everywhere."""
    conditions: list[str] = field(default_factory=list)
    """What the verdict holds under, such as the mode of the batch norms."""
    unexercised: list[str] = field(default_factory=list)
    """The subject of each blind spot, for the verdict's own line."""
    sides: tuple[str, str] = ("PyTorch", "JAX")

    def add_blind_spot(self, subject: str, sentence: str) -> None:
        self.unexercised.append(subject)
        self.blind_spots.append(sentence)

    @property
    def ok(self) -> bool:
        """Whether every row is within its tolerance."""
        return bool(self.rows) and all(row.ok for row in self.rows)

    @property
    def finding(self) -> str:
        """The verdict in words, with the place and the cause of a failure."""
        if self.ok:
            unseen = [f"Not exercised: {'; '.join(self.unexercised)}."] if self.unexercised else []
            verdict = f"Parity holds: {self._agreement()} (relative L2)."
            return " ".join([verdict, *self.conditions, *unseen])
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
        lines = zip(self.sides, (self.torch_source, self.jax_source), strict=True)
        sentences += [f"In {side}: {line}." for side, line in lines if line]
        if last := self.last_agreed:
            sentences.append(f"They last agree on {last.value} in {last.path or TOP}.")
        for cause in dict.fromkeys(later.cause for later in self.differences[1:]):
            places = [
                f"{one.path or TOP} ({one.jax_source or one.torch_source})"
                for one in self.differences[1:]
                if one.cause == cause
            ]
            why = (
                "" if not cause else ", for the same cause" if cause == self.cause else f": {cause}"
            )
            sentences.append(f"They also differ in {' and '.join(places)}{why}.")
        spread = {"in row": self.differing_rows, "at position": self.differing_positions}
        if said := [f"{words} {_ranges(found)}" for words, found in spread.items() if found]:
            sentences.append(f"The outputs differ only {', '.join(said)}.")
        return sentences + self.conditions

    def _agreement(self) -> str:
        if self.by_names:
            error = self.logits["relative_l2"]
            return (
                f"on {self.tokens} tokens in {self.precision}, the logits agree within {error:.1e}"
            )
        worst: dict[str, float] = {}
        for row in self.rows:
            worst[row.level] = max(worst.get(row.level, 0), row.error)
        *parts, last = (f"the {PLURALS[level]} agree within {x:.1e}" for level, x in worst.items())
        listed = ", ".join([*parts, f"and {last}"]) if parts else last
        return f"on {self.inputs} in {self.precision}, {listed}"

    def __bool__(self) -> bool:
        return self.ok  # So that `assert report` cannot pass by accident.

    def __str__(self) -> str:
        return self.finding


def _ranges(numbers: Sequence[int], most: int = 4) -> str:
    """Such as `2, 5 to 7`."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in groups]
    said = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return f"{numbers[0]} and {len(numbers) - 1} later ones" if said[most:] else ", ".join(said)


def fact(row: Row) -> str:
    subject = row.name if row.level in row.name else f"{row.name} ({row.level})"
    if math.isinf(row.error) and row.note:
        return f"{subject} {row.note}"
    return f"{subject} differs by {row.error:.1e}, where {row.tolerance:.1e} is allowed"
