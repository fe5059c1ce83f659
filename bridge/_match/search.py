"""Gives the slots their tensors in turn, keeping the choices that give most values a twin."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bridge._compare.sides.outputs import real
from bridge._match.bench import Bench
from bridge._match.formula import Formula
from bridge._match.stages import Arrays, Slot

NARROW, WIDEST_TIE = 8, 256
SLACK = 2
"""A choice stays in the running with this many twins fewer than the best."""
PATIENCE = 5
"""Slots in a row that may give no twin, as those inside a fused operation do."""
FEW_TRIES, MANY_TRIES = 256, 4096


@dataclass(frozen=True)
class Guess:
    chosen: dict[Slot, Formula | None]
    gains: dict[Slot, int]
    """How many values found a twin in each slot's stage."""
    arrays: Arrays
    twins: frozenset[int] = frozenset()

    @property
    def confirmed(self) -> int:
        """How many slots, from the first, a twin vouches for."""
        return max((n + 1 for n, gain in enumerate(self.gains.values()) if gain), default=0)


Options = Iterable[tuple[Guess, Formula | None]]


class Search:
    def __init__(self, bench: Bench, loose: float, most_tries: int) -> None:
        """`loose` is how far off a twin may be. Tries count from the last twin that was found."""
        self._most_tries = most_tries
        self._bench, self._candidates, self.loose = bench, bench.candidates, loose
        self.furthest, self._tries = Guess({}, {}, {}), 0
        self.hardest = 0
        """The most tries that any twin took."""

    def rounds(self) -> Iterator[list[Guess]]:
        """The guesses that fill every slot, best first. Each further round looks harder."""
        order, thorough_until, slots = 0, 0, self._bench.slots
        beams = {0: [Guess({}, {}, self._bench.start)]}  # The recent narrow ones, to go back to.
        while True:
            beam, self._tries = beams[order], 0
            while beam and order < len(slots):
                beam = self._advanced(beam, slots[order], order < thorough_until)
                order += 1
                if 0 < len(beam) <= NARROW:
                    oldest = max((n for n in beams if n <= order - 2 * PATIENCE), default=0)
                    beams = {n: one for n, one in beams.items() if oldest <= n < order}
                    beams[order] = beam
            yield beam
            if order <= thorough_until:
                return
            order, thorough_until = min(beams), order

    def _advanced(self, beam: list[Guess], slot: Slot, thorough: bool) -> list[Guess]:
        gained, tied = self._by_shortcut(beam, slot, thorough)
        if not (gained or tied):
            gained, tied = self._tried(slot, self._nearby(beam, slot, thorough))
            if not gained:
                far = (
                    (x, rule) for x in beam[:4] for rule in self._last_resorts(x, slot, thorough)
                )
                gained, far_ties = self._tried(slot, far)
                if not any(one.chosen[slot] for one in tied):
                    tied += far_ties
        survivors = _distinct(gained or [one for one in tied if one.chosen[slot]] or tied)
        if gained:
            self.hardest, self._tries = max(self.hardest, self._tries), 0
        if survivors and survivors[0].confirmed >= self.furthest.confirmed:
            self.furthest = replace(survivors[0], arrays={})
        return [guess for guess in survivors if len(guess.chosen) - guess.confirmed <= PATIENCE]

    def _by_shortcut(
        self, beam: list[Guess], slot: Slot, thorough: bool
    ) -> tuple[list[Guess], list[Guess]]:
        """A rule from an earlier layer is believed if it does as well as it did there."""
        candidates, options, needed = self._candidates, [], dict[Formula | None, int]()
        without = []
        for guess in beam:
            rules = dict.fromkeys(candidates.as_its_kernel(slot, guess.chosen), 1)
            for earlier, rule in () if thorough else candidates.by_analogy(slot, guess.chosen):
                gain = guess.gains[earlier]
                may_be_blind = not gain and candidates.is_next(rule, guess.chosen)
                rules[rule] = 0 if may_be_blind else max(gain - 1, 1)
            options += [(guess, rule) for rule in rules]
            needed.update(rules.items())
            without += [guess] if not rules else []
        gained, tied = (
            [guess for guess in some if guess.gains[slot] >= needed[guess.chosen[slot]]]
            for some in self._tried(slot, options)
        )
        if gained:  # A rival's shortcut says nothing against these.
            gained = self._best(
                gained + self._tried(slot, self._nearby(without[:NARROW], slot, thorough))[0]
            )
        return gained, tied

    def _nearby(self, beam: list[Guess], slot: Slot, thorough: bool) -> Options:
        """Of two that do as well the first wins: a tensor over a table, noise over a tensor."""
        is_a_table = self._bench.is_a_table(slot)
        for guess in beam:
            rules = dict.fromkeys(self._candidates.nearby(slot, guess.chosen, thorough))
            yield from (
                (guess, rule) for rule in ([*rules, None] if is_a_table else [None, *rules])
            )

    def _last_resorts(self, guess: Guess, slot: Slot, thorough: bool) -> Iterator[Formula]:
        yield from self._candidates.unusual(slot, guess.chosen, thorough)
        yield from itertools.islice(
            self._candidates.anywhere(slot, guess.chosen, thorough), WIDEST_TIE
        )

    def _tried(self, slot: Slot, options: Options) -> tuple[list[Guess], list[Guess]]:
        """The best of the guesses that gain a twin, and those that gain none."""
        gained: list[Guess] = []
        tied: list[Guess] = []
        for guess, rule in options:
            if self._tries >= (MANY_TRIES if gained else self._most_tries):
                break
            self._tries += 1
            chosen, value = guess.chosen | {slot: rule}, self._bench.value(slot, rule)
            live, twins = self._bench.stage(slot, value, guess.arrays, chosen, self.loose)
            if rule and rule.summed:  # One bias alone has twins before the sum does, and would win.
                first = self._bench.value(slot, rule.terms()[0])
                twins |= self._bench.stage(slot, first, guess.arrays, chosen, self.loose)[1]
            gains = guess.gains | {slot: len(twins - guess.twins)}
            child = Guess(chosen, gains, live, guess.twins | twins)
            if gains[slot]:
                gained = self._best([*gained, child])
            elif len(tied) < WIDEST_TIE and not gained:
                tied.append(child)
        return gained, tied

    def _best(self, guesses: list[Guess]) -> list[Guess]:
        ranked = sorted(guesses, key=lambda one: -len(one.twins))[:WIDEST_TIE]
        slack = 2 * SLACK if self.loose else SLACK
        return [one for one in ranked if len(one.twins) + slack >= len(ranked[0].twins)]


def _distinct(guesses: list[Guess]) -> list[Guess]:
    """Keeps only the first, and so the best, of guesses that later stages cannot tell apart."""
    if len(guesses) < 2:
        return guesses
    first = guesses[0].arrays
    varied = [n for n in first if any(guess.arrays[n] is not first[n] for guess in guesses)]
    kept, samples = [], list[np.ndarray]()
    for guess in guesses:
        sample = np.concatenate([np.zeros(1), *(_sample(guess.arrays[n]) for n in varied)])
        if not samples or not np.isclose(samples, sample, 1e-3, 1e-5, equal_nan=True).all(1).any():
            kept.append(guess)
            samples.append(sample)
    return kept


def _sample(array: Any) -> np.ndarray:
    flat = real(np.asarray(array)).reshape(-1)
    places = np.random.default_rng(0).integers(max(flat.size, 1), size=min(flat.size, 256))
    return flat[places].astype(np.float64)
