"""Finds a mapping on random weights, which hide nothing, and proves it on the module's own."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from torch import nn

from bridge._compare.blind_spots import blind_spots, random_ids
from bridge._compare.reference import Reference
from bridge._compare.report.findings import fact
from bridge._compare.report.report import Report
from bridge._compare.runner import as_the_module_takes, compare
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original, holding, telling_weights
from bridge._compare.trace.program import Program
from bridge._compare.trace.torch_trace import trace
from bridge._layouts.rule import Rule, Sizes
from bridge._match.clues import clues
from bridge._match.file import Contents
from bridge._match.mapping import WeightMapping, left_out
from bridge._match.names import generalised, listed
from bridge._match.search import Search
from bridge._match.sizes import proved_on, what_changed
from minillm_jax._base.errors import CheckFailed, InputError, log, require, some_of


class Unmatched(CheckFailed):
    """No mapping makes the two agree. `report` is the check of the best that was found."""

    def __init__(self, report: Report, *sentences: str) -> None:
        super().__init__("\n".join([*sentences, " ".join(report._where()), *report.notes]))
        self.report = report


def match(
    model: Any,
    module: nn.Module,
    tokens: Any = None,
    *,
    params: Any = None,
    mapping: WeightMapping | None = None,
    seed: int = 0,
) -> WeightMapping:
    """Find how the port's weights are made of the module's tensors, and prove it by parity.

    The arguments are those of `parity`, but the port's own values do not matter. A given `mapping`
    is fitted to these models' sizes and proved, with no search. Raises `CheckFailed`, which says
    how far the two agree, if no mapping makes them.
    """
    require(seed >= 0, "seed cannot be negative.")
    require(
        mapping is None or isinstance(mapping, WeightMapping),
        "mapping must be what bridge.match or bridge.load_mapping returns.",
    )
    port, original = Port.of(model, params), Original(module)
    random = np.random.default_rng(seed)
    inputs = random_ids(original, None, random) if tokens is None else Inputs.of(tokens)
    if mapping is None:
        mapping = find_mapping(port, original, inputs, seed)
    else:
        mapping = _fitted(mapping, port, original, inputs, seed)
    weights = mapping._weights(original, port.tree)
    report = compare(port.holding(weights), original, inputs)
    if not report.ok:
        raise Unmatched(
            report,
            f"The mapping holds on random weights, but on the module's own {_apart(report)}.",
        )
    kept = [name for name in port.tree.weights if name not in weights]
    report.blind_spots += blind_spots(original, inputs, of_weights=False)
    report.blind_spots += left_out(mapping._contents, original, kept)
    report._tell_blind_spots()
    return WeightMapping(mapping._contents, port.tree, original, report)


def find_mapping(port: Port, original: Original, inputs: Inputs, seed: int) -> WeightMapping:
    with _random_weights(port, original, inputs, seed) as (original, inputs):
        shapes = port.holding(
            {
                name: jax.ShapeDtypeStruct(w.shape, np.float32)
                for name, w in port.tree.weights.items()
            }
        )
        output = original(inputs)
        pairs = shapes.pairs(inputs, output)
        program = Program.of(shapes, inputs, pairs)
        reference = Reference(original, inputs, output, pairs, None)
        search = Search(program, port.tree, original, trace(original, inputs, pairs))
        for guess in search.guesses():
            outputs = [guess.arrays[number] for number in program.outputs.values()]
            if all(row.ok for row in reference.rows(outputs)):
                rules = {slot.name: rule for slot, rule in guess.chosen.items() if rule}
                mapped = {slot.weight for slot, rule in guess.chosen.items() if rule}
                kept = [name for name in port.tree.weights if name not in mapped]
                return WeightMapping(_contents(rules, kept, original))
        raise _how_far(search, port, original, inputs, program)


@contextlib.contextmanager
def _random_weights(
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


def _contents(rules: Mapping[str, Rule], kept: list[str], original: Original) -> Contents:
    """A size on which all the rules agree is stated once."""
    values = collections.defaultdict(set)
    for rule in rules.values():
        sizes = dict(rule.sizes)
        for name, size in ({"rotary_dim": 0} if rule.rope else {}).items() | sizes.items():
            values[name].add(sizes.get(name, size))
    shared = {
        name: min(sizes) for name, sizes in sorted(values.items()) if len(sizes) == 1 and min(sizes)
    }
    plain = {
        slot: dataclasses.replace(rule, sizes=tuple(s for s in rule.sizes if s[0] not in shared))
        for slot, rule in rules.items()
    }
    used = {name for rule in rules.values() for name in rule.torch}
    unused = [name for name in original.parameters if name not in used]
    contents = Contents(
        generalised(plain), shared, kept=listed(kept, plain), unused=listed(unused, used)
    )
    return proved_on(contents, rules.values(), original)


def _how_far(
    search: Search, port: Port, original: Original, inputs: Inputs, program: Program
) -> Unmatched:
    best, random = search.furthest, np.random.default_rng(0)
    sure = dict(itertools.islice(best.chosen.items(), best.confirmed))
    weights = {
        name: 0.1 * random.standard_normal(weight.shape, np.float32)
        for name, weight in port.tree.weights.items()
    }
    for slot, rule in sure.items():
        place = (...,) if slot.axis is None else (*[slice(None)] * slot.axis, slot.index)
        weights[slot.weight] = np.asarray(weights[slot.weight])
        weights[slot.weight][place] = search.value(slot, rule)
    report = compare(port.holding(weights), original, inputs)
    used = {name for rule in sure.values() if rule for name in rule.torch}
    left = {
        "JAX": [f"{slot.name} {list(slot.shape)}" for slot in search.slots if slot not in sure],
        "PyTorch": [
            f"{name} {list(tensor.shape)}"
            for name, tensor in search.tensors.items()
            if name not in used and name in original.parameters
        ],
    }
    sentences = [
        "No mapping makes the two agree.",
        f"On random weights, {len(sure)} of the port's {len(search.slots)} find their tensors.",
        *(["Some may hold the right numbers in another order."] if not left["JAX"] else []),
        *(f"Left over in {side}: {some_of(names, 3)}." for side, names in left.items() if names),
    ]
    if program.is_narrow:
        report.notes.append(
            "The port computes in 16 bits, and the search needs float32. Match it in float32; the "
            "mapping then serves any dtype."
        )
    return Unmatched(report, *sentences)


def _apart(report: Report) -> str:
    return fact(next(row for row in report.rows if not row.ok))


def _fitted(
    mapping: WeightMapping, port: Port, original: Original, inputs: Inputs, seed: int
) -> WeightMapping:
    contents, refusal, failure = mapping._contents, None, None
    with _random_weights(port, original, inputs, seed) as (original, inputs):
        for sizes in _size_options(mapping, port, original, inputs):
            try:
                weights = mapping._weights(original, port.tree, sizes)
            except InputError as error:
                refusal = refusal or error
                continue
            report = compare(port.holding(weights), original, inputs)
            if report.ok:
                if sizes != contents.sizes:
                    log.warning(
                        "These models need the sizes %s, not the mapping's %s.",
                        sizes,
                        contents.sizes,
                    )
                fitted = dataclasses.replace(contents, sizes=dict(sizes))
                return WeightMapping(proved_on(fitted, _rules(mapping, port, original), original))
            failure = failure or Unmatched(
                report, f"With this mapping and random weights, {_apart(report)}."
            )
    raise failure or refusal or AssertionError


def _rules(mapping: WeightMapping, port: Port, original: Original) -> list[Rule]:
    layers = mapping._layers(original, port.tree, mapping._contents.sizes).values()
    return [rule for one in layers for rule in one.rules.values()]


def _size_options(
    mapping: WeightMapping, port: Port, original: Original, inputs: Inputs
) -> Iterator[Sizes]:
    """The mapping's own, and for another module then those that its operations suggest."""
    yield (own := mapping._contents.sizes)
    if not (own and what_changed(mapping._contents, _rules(mapping, port, original), original)):
        return
    pairs = port.pairs(inputs, original(inputs))
    found = clues(trace(original, inputs, pairs))
    heads = {
        (original.state[n].shape, clue.head_dim)
        for n, clue in found.items()
        if clue.head_dim and clue.parts == 3
    }
    counts = {rows // dim for shape, dim in heads for rows in shape}
    options = {
        "head_dim": {clue.head_dim for clue in found.values() if clue.head_dim},
        "rotary_dim": {width for clue in found.values() for width in clue.rotary_dims},
        "queries_per_key": {n for count in counts for n in range(1, count) if count % (n + 2) == 0},
        "channels": {len(weight) for weight in original.weights.values() if weight.ndim > 2},
    }
    for values in itertools.product(*(sorted(options[name]) for name in own)):
        if (sizes := dict(zip(own, values, strict=True))) != own:
            yield sizes
