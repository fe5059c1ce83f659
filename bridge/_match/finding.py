"""Finds a mapping on random weights, which hide nothing."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax
import numpy as np

from bridge._compare.reference import Reference
from bridge._compare.report.report import Report
from bridge._compare.runner import as_the_module_takes, compare
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.padding import masks_among
from bridge._compare.sides.torch_side import Original, holding, telling_weights
from bridge._compare.sides.tree import is_abstract, sharding_of, zeros_for
from bridge._compare.trace.program import Program
from bridge._compare.trace.torch_trace import trace
from bridge._match.bench import Bench
from bridge._match.candidates import Chosen
from bridge._match.confirmation import without_effect
from bridge._match.conversion import Conversion
from bridge._match.file import Contents
from bridge._match.formula import Formula
from bridge._match.mapping import WeightMapping
from bridge._match.names import generalised, indexed, layer_in, listed, with_a_star
from bridge._match.search import FEW_TRIES, MANY_TRIES, Guess, Search
from bridge._match.sizes import proved_on
from bridge._match.source import Source
from bridge._match.stages import Slot
from bridge._match.stored_names import stored_names
from minillm_jax._base.errors import CheckFailed, require, some_of

LOOSE, LOOSEST = 3e-3, 3e-2
"""How far off twins may be in the searches for a port that differs a little."""


def unmatched(report: Report, mapping: WeightMapping, *sentences: str) -> CheckFailed:
    error = CheckFailed("\n".join([*sentences, " ".join(report._where()), *report.notes]))
    error.report, error.mapping = report, mapping
    return error


class Found(NamedTuple):
    contents: Contents
    error: float = 0
    """How far the outputs are apart on random weights, if that is more than rounding."""


def find_mapping(
    port: Port, original: Original, inputs: Inputs, seed: int, tolerance: float = 0
) -> Found:
    """`tolerance` only tells how hard to look for a port that differs."""
    if port.tree.variables and any(original.norm_modes):
        # Only in eval mode do the running statistics reach the outputs, which confirm them.
        with contextlib.suppress(CheckFailed), original.in_eval_mode() as still:
            resting = dataclasses.replace(port, batch_statistics=False)
            return find_mapping(resting, still, inputs, seed, tolerance)
    for mask in masks_among(original, inputs):  # Values that differ on padding have no twins.
        inputs = mask.unpadded(inputs)
    with random_weights(port, original, inputs, seed) as (original, inputs):
        return _Finder(port, original, inputs).find(tolerance)


@contextlib.contextmanager
def random_weights(
    port: Port, original: Original, inputs: Inputs, seed: int
) -> Iterator[tuple[Original, Inputs]]:
    """The module in float32, with weights that are all different."""
    require(
        port.tree.weights,
        "The port shows no weights. Give an NNX or Equinox module, or a function apply(params, "
        "inputs) together with params=.",
    )
    require(original.weights, "The PyTorch module has no weights.")
    with holding(telling_weights(original, seed, float32=True)):
        wide = Original(original.module)
        yield wide, as_the_module_takes(wide, inputs)


def converted(contents: Contents, port: Port, original: Original) -> Port:
    """The port with the module's weights. What it keeps without having values gets zeros."""
    weights = Conversion(contents, Source.of(original.module), port.tree).arrays()
    return port.holding(
        {
            name: zeros_for(own)
            for name, own in port.tree.weights.items()
            if is_abstract(own) and name not in weights
        }
        | weights
    )


class _Finder:
    def __init__(self, port: Port, original: Original, inputs: Inputs) -> None:
        self._port, self._original, self._inputs = port, original, inputs
        wide = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
        weights = port.tree.weights.items()
        shapes = port.holding({n: wide(x.shape, sharding=sharding_of(x)) for n, x in weights})
        output = original(inputs)
        pairs = shapes.pairs(inputs, output)
        program = Program.of(shapes, inputs, pairs, widened=True)
        self._reference = Reference(original, inputs, output, pairs, None)
        self._bench = Bench(program, port.tree, original, trace(original, inputs, pairs))

    def find(self, tolerance: float) -> Found:
        best = Guess({}, {}, {})
        for search, rounds in self._searches(tolerance):
            for guesses in rounds:
                ranked = sorted((self._error(one), n) for n, one in enumerate(guesses))
                for error, n in (one for one in ranked[:4] if one[0] <= 3 * search.loose):
                    if contents := self._confirmed(guesses[n].chosen, search.loose):
                        return Found(contents, error)
            if search.loose <= LOOSE:  # A looser twin is too weak a proof, without the outputs'.
                best = max(best, search.furthest, key=lambda guess: guess.confirmed)
        raise self._how_far(best)

    def _searches(self, tolerance: float) -> Iterator[tuple[Search, Iterator[list[Guess]]]]:
        """The quick ones first, since a search that fails uses up all its tries."""

        def once(loose: float, tries: int) -> tuple[Search, Iterator[list[Guess]]]:
            return (search := Search(self._bench, loose, tries)), itertools.islice(
                search.rounds(), 1
            )

        yield (quick := once(0, FEW_TRIES))
        yield once(LOOSE, FEW_TRIES)
        exact = Search(self._bench, 0, MANY_TRIES)
        yield exact, itertools.islice(rounds := exact.rounds(), 1)
        needed_more = exact.furthest.confirmed > quick[0].furthest.confirmed
        tries = min(2 * exact.hardest, MANY_TRIES) if needed_more else FEW_TRIES
        if needed_more:
            yield once(LOOSE, tries)
        yield exact, rounds
        yield once(min(max(LOOSEST, tolerance), 0.1), tries)
        if tolerance:
            last = Search(self._bench, min(max(LOOSE, tolerance), 0.1), MANY_TRIES)
            yield last, last.rounds()

    def _error(self, guess: Guess) -> float:
        rows = self._reference.rows([guess.arrays[n] for n in self._bench.program.outputs.values()])
        return float(np.nan_to_num(np.max([0, *(x.error for x in rows if not x.ok)]), nan=math.inf))

    def _confirmed(self, chosen: Chosen, loose: float) -> Contents | None:
        """None if a slot that holds noise has an effect, however small."""
        idle = without_effect(self._bench, chosen, loose)
        empty = (slot for slot, rule in chosen.items() if not rule)
        if not all(slot in idle or self._bench.is_a_table(slot) for slot in empty):
            return None
        rules = {slot: rule for slot, rule in chosen.items() if slot not in idle}
        return self._contents(rules, idle, is_whole=True)

    def _contents(self, chosen: Chosen, idle: Collection[Slot], is_whole: bool) -> Contents:
        original, tensors = self._original, self._bench.tensors
        rules = {slot.name: rule for slot, rule in chosen.items() if rule}
        mapped = {slot.weight for slot, rule in chosen.items() if rule}
        used = {name for rule in rules.values() for name in rule.torch}
        touched = {indexed(name)[0] for name in used}
        left = [n if indexed(n)[0] in touched else indexed(n)[0] for n in tensors if n not in used]
        unused = [name for name in left if indexed(name)[0] in original.parameters]
        inert = [x.name if x.weight in mapped else x.weight for x in self._bench.slots if x in idle]
        kept = [name for name in self._port.tree.weights if name not in (*mapped, *inert)]
        if not is_whole:
            waiting = {slot.weight for slot in self._bench.slots if slot not in chosen}
            kept, unused = [name for name in kept if name not in waiting], []
        shared, others = _shared_sizes(rules.values()), [*rules, *mapped]
        for slot, rule in rules.items():
            sizes = tuple(size for size in rule.sizes if size[0] not in shared)
            rules[slot] = with_a_star(dataclasses.replace(rule, sizes=sizes), original.weights)
        contents = Contents(
            generalised(rules),
            shared,
            kept=listed(kept, others),
            inert=listed(inert, [*others, *kept]),
            unused=listed(unused, used | touched),
            buffers=listed([n for n in left if indexed(n)[0] not in original.parameters], used),
            tied={name: first for name, first in original.canonical.items() if name != first},
            stored_as=stored_names(original.module),
        )
        return proved_on(contents, filter(None, chosen.values()), Source.of(original.module))

    def _how_far(self, best: Guess) -> CheckFailed:
        bench, port, random = self._bench, self._port, np.random.default_rng(0)
        sure = dict(itertools.islice(best.chosen.items(), best.confirmed))
        weights = {
            name: np.asarray(0.1 * random.standard_normal(weight.shape, np.float32))
            for name, weight in port.tree.weights.items()
        }
        for slot, rule in sure.items():
            layer_in(weights[slot.weight], slot.axis, slot.index)[...] = bench.value(slot, rule)
        placed = {
            n: jax.device_put(x, sharding_of(port.tree.weights[n])) for n, x in weights.items()
        }
        report = compare(port.holding(placed), self._original, self._inputs)
        idle = without_effect(bench, sure, LOOSEST / 10)
        sure = {slot: rule for slot, rule in sure.items() if slot not in idle}
        used = {name for rule in sure.values() if rule for name in rule.torch}
        waiting = [slot for slot in bench.slots if slot not in sure and slot not in idle]
        left = {
            "JAX": [f"{slot.name} {list(slot.shape)}" for slot in waiting],
            "PyTorch": [
                f"{name} {list(tensor.shape)}"
                for name, tensor in bench.tensors.items()
                if name not in used and indexed(name)[0] in self._original.parameters
            ],
        }
        sentences = [
            "No mapping makes the two agree.",
            f"On random weights, {len(sure)} of the port's {len(bench.slots)} find their tensors.",
            *(["Some may hold the right numbers in another order."] if not left["JAX"] else []),
            *(f"Left over in {side}: {some_of(x, 3)}." for side, x in left.items() if x),
            "To finish by hand, save those that were found: error.mapping (--save-partial FILE).",
        ]
        unfinished = [
            "Not found. Finish each rule, or list the weight as kept.",
            *(f'"{slot.name}" = {{ torch = "" }}  # {list(slot.shape)}' for slot in waiting),
            *(f"Left over in PyTorch: {name}" for name in left["PyTorch"]),
        ]
        partial = self._contents(sure, idle, is_whole=False)
        return unmatched(report, WeightMapping(partial, _unfinished=tuple(unfinished)), *sentences)


def _shared_sizes(rules: Collection[Formula]) -> dict[str, int]:
    """A size on which all the rules agree is stated once."""
    values = collections.defaultdict(set)
    for rule in rules:
        sizes = dict(rule.sizes)
        for name, size in ({"rotary_dim": 0} if rule.rope else {}).items() | sizes.items():
            values[name].add(sizes.get(name, size))
    return {name: min(x) for name, x in sorted(values.items()) if len(x) == 1 and min(x)}
