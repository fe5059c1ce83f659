"""Tells which of a guess's choices the evidence really bears on."""

from collections.abc import Iterator

import numpy as np

from bridge._compare.sides.outputs import distance
from bridge._match.bench import Bench, noise
from bridge._match.candidates import Chosen
from bridge._match.stages import Arrays, Slot

SAME = 2e-5


def without_effect(bench: Bench, chosen: Chosen, loose: float) -> set[Slot]:
    """The slots in which noise would lose no twin and move no output.

    A bias on the keys is one: any numbers there give the same attention. It is confirmed only if
    PyTorch has the same biased keys.
    """
    found, arrays = set(), bench.start
    for order, slot in enumerate(chosen):
        right = _stages(bench, chosen, order, bench.value(slot, chosen[slot]), arrays, loose)
        wrong = _stages(bench, chosen, order, noise(slot, 1), arrays, max(loose, 10 * SAME))
        for step, ((live, twins), (changed, kept)) in enumerate(zip(right, wrong, strict=True)):
            arrays = arrays if step else live
            if sum(index >= 0 for index in twins) > sum(index >= 0 for index in kept):
                break
            if all(x is changed[n] or distance(changed[n], x) < SAME for n, x in live.items()):
                found.add(slot)
                break
    return found


def _stages(
    bench: Bench, chosen: Chosen, first: int, value: np.ndarray, arrays: Arrays, loose: float
) -> Iterator[tuple[Arrays, set[int]]]:
    """From that slot's to the last, with `value` in that slot."""
    for order, slot in enumerate(bench.slots[first : len(chosen)], first):
        so_far = {one: chosen[one] for one in bench.slots[: order + 1]}
        own = value if order == first else bench.value(slot, chosen[slot])
        arrays, twins = bench.stage(slot, own, arrays, so_far, loose)
        yield arrays, twins
