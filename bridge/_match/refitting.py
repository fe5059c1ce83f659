"""Fits a mapping's sizes and scales to another model, on random weights."""

import dataclasses
import itertools
from collections.abc import Iterator

from bridge._compare.runner import compare
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original
from bridge._compare.trace.torch_trace import trace
from bridge._match.clues import clues
from bridge._match.conversion import Conversion
from bridge._match.file import Contents
from bridge._match.finding import Found, converted, random_weights
from bridge._match.forms import tidy
from bridge._match.names import filled
from bridge._match.sizes import proved_on, what_changed
from bridge._match.source import Source
from minillm_jax._base.errors import InputError, log


def refitted(
    contents: Contents, port: Port, original: Original, inputs: Inputs, seed: int
) -> Found:
    """With the sizes and scales that bring the two nearest."""
    refusal, tried = None, list[Found]()
    with random_weights(port, original, inputs, seed) as (original, inputs):
        source = Source.of(original.module)
        unbound = dataclasses.replace(contents, sizes_are_for=(), sizes_go_with={})
        rules = Conversion(unbound, source, port.tree).rules
        changed = what_changed(contents, rules, source)
        others = _options(unbound, port, original, inputs) if changed else ()
        for option in itertools.chain([unbound], others):
            try:
                filled_port = converted(option, port, original)
            except InputError as error:
                refusal = refusal or error
                continue
            rows = compare(filled_port, original, inputs, locating=False).rows
            error_of = max((row.error for row in rows if not row.ok), default=0)
            tried.append(Found(proved_on(option, rules, source), error_of))
            if not error_of:
                break
    if not tried:
        raise refusal or AssertionError
    best = min(tried, key=lambda one: one.error)
    best = best if best.error < 0.1 else tried[0]
    if best.contents.sizes != contents.sizes:
        sizes = best.contents.sizes, contents.sizes
        log.warning("These models need the sizes %s, not the mapping's %s.", *sizes)
    return best


def _options(own: Contents, port: Port, original: Original, inputs: Inputs) -> Iterator[Contents]:
    """Those that the module's operations suggest."""
    found = clues(trace(original, inputs, port.pairs(inputs, original(inputs))))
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
    scales = {
        rule.scale: {
            tidy(c**power) for c in found[filled(rule.torch[0], 0)].scales for power in (1, 2)
        }
        for rule in own.weights.values()
        if rule.scale != 1
    }
    sizes = itertools.product(*(sorted(options[name]) for name in own.sizes))
    factors = itertools.product(*(sorted({old, *new}) for old, new in scales.items()))
    for values, chosen in itertools.product(sizes, factors):
        new = dict(zip(scales, chosen, strict=True))
        rules = {
            n: dataclasses.replace(x, scale=new.get(x.scale, 1)) for n, x in own.weights.items()
        }
        option = dataclasses.replace(
            own, weights=rules, sizes=dict(zip(own.sizes, values, strict=True))
        )
        if option != own:
            yield option
