"""Finds what a check that passed has not exercised, tries to reach it, and names what is left."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from bridge._compare.coverage import blind_spots, trials
from bridge._compare.coverage.blind_spots import BlindSpot
from bridge._compare.coverage.gates import Gate, passages, through, weights_before
from bridge._compare.coverage.idle import idle_weights
from bridge._compare.coverage.port_side import PortSide
from bridge._compare.coverage.trials import Trial
from bridge._compare.reference import Reference
from bridge._compare.report.report import Report
from bridge._compare.report.tolerance import Judge
from bridge._compare.runner import as_the_module_takes, compare
from bridge._compare.sides.drawn import window_of
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, distance, pick
from bridge._compare.sides.padding import masks_among
from bridge._compare.sides.torch_side import Original, holding
from bridge._compare.trace.torch_trace import recording
from bridge._compare.trace.values import Watch
from minillm_jax._base.errors import InputError, some_of
from minillm_jax._base.user_code import failing_as

MOST_GATES = 8
"""That get trials of their own."""

Converter = Callable[[], Port | None]
"""Gives the port the weights that the module holds at that moment, if there is a way."""


class _Pass:
    """What one run of the module went through."""

    def __init__(
        self, original: Original, inputs: Inputs, pairs: list[Pair], ours: Mapping[Gate, int | None]
    ) -> None:
        self._original, self._inputs, self._pairs = original, inputs, pairs
        self.values, ends = recording(original, inputs, pairs)(Watch(sketches=False, spans=True))
        self.ends = [*ends.values()]
        self.passages = [*passages(self.values, self.ends)]
        self.add(ours)

    def add(self, ours: Mapping[Gate, int | None]) -> None:
        """The port's own gates are watched at the twins of their operands."""
        for gate, twin in ours.items():
            if twin is not None and twin in self.values:
                self.passages.append(through(gate, twin, self.values[twin]))

    @property
    def reached(self) -> set[Gate]:
        return {passage.gate for passage in self.passages if passage.reached}

    @property
    def lines(self) -> set[tuple[str | None, str]]:
        return {(value.source, value.operation) for value in self.values.values()}

    def idle(self) -> tuple[set[str], set[str]]:
        original, inputs = self._original, self._inputs
        reference = Reference(original, inputs, original(inputs), self._pairs, None)
        return idle_weights(original, inputs, reference, self.values, self.ends)


class Exercise:
    def __init__(
        self, report: Report, port: Port, original: Original, inputs: Inputs, convert: Converter
    ) -> None:
        self._report, self._port, self._original, self._convert = report, port, original, convert
        self._inputs, self._pairs = as_the_module_takes(original, inputs), report._pairs
        self._ours: dict[Gate, int | None] = {}
        self._our_masks: set[Gate] = set()
        self._first = _Pass(original, self._inputs, self._pairs, {})
        self._gates = dict.fromkeys(passage.gate for passage in self._first.passages)
        self._unmet, self._faint = self._first.idle()
        self._spots = {x.subject: x for x in self._spots_of(self._inputs)}

    def run(self, rtol: float | None, seed: int) -> Report:
        """The report with its blind spots, or else that of the first trial that fails."""
        report, first = self._report, self._first
        try:
            side = PortSide(self._port, self._original, self._inputs, self._pairs)
            if rtol is None:
                side.compare_epsilons(report, first.values, first.ends)
            known = [x for x in self._gates if x.kind == "cap" or x not in first.reached]
            self._ours = side.unreached_gates([gate.bound or 0 for gate in known])
            if not any(gate.kind == "mask" for gate in known):
                self._our_masks = side.masks_that_hide_nothing()
        except Exception as error:  # The user's own code can raise anything.
            report.add_blind_spot(
                "the port's own clamps and epsilons",
                f"JAX cannot trace the port ({type(error).__name__}), so it was not searched for "
                "clamps and epsilons that these inputs hide.",
            )
        if not report.ok:
            return report
        first.add(self._ours)
        gates = *self._gates, *self._ours, *sorted(self._our_masks, key=str)
        self._gates = {gate: None for gate in gates if gate not in first.reached}
        passed = []
        for trial in self._trials(np.random.default_rng(seed), seed):
            with holding(trial.weights() if trial.weights else {}), contextlib.suppress(InputError):
                if (result := self._tried(trial, rtol)) is None:
                    continue
                if not result.ok:
                    result.conditions.append(f"It shows only with {trial.words}.")
                    return result
                passed.append(trial.words)
        if passed:
            report.notes.append(f"It also holds with {'; with '.join(dict.fromkeys(passed))}.")
        self._name_what_is_left()
        return report

    def _trials(self, random: np.random.Generator, seed: int) -> Iterator[Trial]:
        """Each kind is given only while something is left that it could reach."""
        original, inputs = self._original, self._inputs

        def until(is_done: Callable[[], bool], some: Iterator[Trial]) -> Iterator[Trial]:
            while not is_done() and (trial := next(some, None)):
                yield trial

        def no_gate(*kinds: str) -> bool:
            return not any(gate.kind in kinds for gate in self._gates)

        for mask in masks_among(original, inputs):
            yield from (
                x for x in trials.padded(original, inputs, mask) if mask.name in self._spots
            )
        yield from until(
            lambda: no_gate("mask") and not self._misses_the_window(inputs),
            trials.longer(original, inputs, random),
        )
        yield from until(lambda: no_gate("clamp", "cap", "branch"), trials.scaled_inputs(inputs))
        for gate in [*self._gates][:MOST_GATES]:
            yield from (trial for trial in self._trials_for(gate) if gate in self._gates)
        yield from until(lambda: not self._unmet, trials.other_inputs(inputs, random))
        if self._unmet or self._faint:
            yield trials.random_weights(original, inputs, seed)

    def _trials_for(self, gate: Gate) -> Iterator[Trial]:
        if gate.kind == "id":
            yield from trials.with_the_id(self._inputs, gate)
        own = [x for x in self._first.passages if x.gate == gate and x.operand is not None]
        for nearest in sorted(own, key=lambda one: abs(np.log(abs(one.factor))))[:1]:
            names = weights_before(self._first.values, nearest.operand or 0)
            yield from trials.scaled_weights(self._original, self._inputs, names, nearest.factor)

    def _misses_the_window(self, inputs: Inputs) -> bool:
        is_short = blind_spots.LATER_POSITIONS in self._spots
        return is_short and inputs.length <= (window_of(self._original) or 0)

    def _tried(self, trial: Trial, rtol: float | None) -> Report | None:
        """None if it reaches nothing new, or if rounding is too large there to tell anything."""
        original = self._original
        seen = _Pass(original, trial.inputs, self._pairs, self._ours)
        gates = self._gates.keys() & (seen.reached | self._gone_the_other_way(seen))
        if self._our_masks and trial.inputs.length != self._inputs.length:
            with failing_as("The port failed"):
                side = PortSide(self._port, original, trial.inputs, self._pairs)
                gates |= self._gates.keys() & self._our_masks - side.masks_that_hide_nothing()
        woken, spots = self._woken_by(trial, seen), self._spots_cleared_by(trial)
        if not (gates or woken or spots):
            return None
        if (port := self._convert() if trial.weights else self._port) is None:
            return None
        result, judge = compare(port, original, trial.inputs, rtol=rtol), Judge(original.precision)
        for row in result.rows:
            allowed = judge.margin * (row.torch_floor or 0)
            if (allowed > judge.ceiling and row.error <= allowed) or not result._is_finite:
                return None
        self._gates = {gate: None for gate in self._gates if gate not in gates}
        self._unmet, self._faint = self._unmet - woken, self._faint - woken
        self._spots = {subject: x for subject, x in self._spots.items() if subject not in spots}
        return result

    def _woken_by(self, trial: Trial, seen: _Pass) -> set[str]:
        """The idle weights that have an effect there."""
        if not (self._unmet or (self._faint and trial.is_random)):
            return set()
        unmet, faint = seen.idle()
        if trial.is_random:
            self._faint -= faint  # Such as a key's bias, which can have no effect at all.
        return (self._unmet | self._faint) - unmet - faint

    def _gone_the_other_way(self, seen: _Pass) -> set[Gate]:
        """A single number cannot lie on both sides of a bound, and Python's `if` shows no bound."""
        found = {x for x in self._gates if x.kind == "branch" and x.bound is None}
        found = found if seen.lines != self._first.lines else set()
        sides: dict[Gate, set[bool]] = {}
        for one in (self._first, seen):
            for passage in one.passages:
                span = one.values[passage.operand].span if passage.operand is not None else None
                if span and passage.gate.bound is not None and passage.gate.kind != "cap":
                    sides.setdefault(passage.gate, set()).add(span[0] > passage.gate.bound)
        return found | {gate for gate, both in sides.items() if len(both) > 1}

    def _spots_cleared_by(self, trial: Trial) -> set[str]:
        spots = {spot.subject for spot in self._spots_of(trial.inputs)}
        if self._misses_the_window(self._inputs) and not self._misses_the_window(trial.inputs):
            spots.discard(blind_spots.LATER_POSITIONS)
        return self._spots.keys() - spots

    def _spots_of(self, inputs: Inputs) -> Iterator[BlindSpot]:
        """Padding exercises its mask only if it changes the real tokens' outputs."""
        original = self._original
        for mask in (one for one in masks_among(original, inputs) if not one.tokens.all()):
            padded = Reference(original, inputs, original(inputs), self._pairs, None)
            whole = original(mask.unpadded(inputs))
            moved = (
                distance(padded.counted(pair, pick(whole, pair.torch)), expected)
                for pair, expected in padded.expected.items()
            )
            if max(moved) < Judge(original.precision).tolerance("output", 0):
                sentence = f"The padding in {mask.name} changes no real token's output."
                yield BlindSpot(mask.name, sentence)
        yield from blind_spots.of_inputs(original, inputs)

    def _name_what_is_left(self) -> None:
        report = self._report
        if gates := [*map(str, self._gates)]:
            report.add_blind_spot(
                some_of(gates, 3),
                f"No input or scale that was tried reached {some_of(gates)}, so a port that lacks "
                "it would agree too. Give inputs that do.",
            )
        if idle := sorted(self._unmet | self._faint):
            report.add_blind_spot(
                f"{some_of(idle, 3)} (no effect on the outputs)",
                f"{some_of(idle)} had no effect on the outputs, so nothing is known of their use.",
            )
        for spot in self._spots.values():
            report.add_blind_spot(*spot)
