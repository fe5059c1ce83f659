"""`match`: finds a mapping on random weights, and proves it on the module's own."""

import dataclasses
import math
from typing import Any

import numpy as np
from torch import nn

from bridge._compare.coverage.blind_spots import ONE_ROW
from bridge._compare.coverage.exercise import Exercise
from bridge._compare.report.findings import fact
from bridge._compare.report.report import Report
from bridge._compare.runner import compare
from bridge._compare.sides.drawn import random_ids
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original
from bridge._match.conversion import Conversion
from bridge._match.finding import Found, converted, find_mapping, random_weights, unmatched
from bridge._match.mapping import WeightMapping
from bridge._match.refitting import refitted
from bridge._match.source import Source
from minillm_jax._base.errors import log, require

A_LITTLE = 0.1
"""Beyond this, no tolerance is suggested."""


def match(
    model: Any,
    module: nn.Module,
    tokens: Any = None,
    *,
    params: Any = None,
    mapping: WeightMapping | None = None,
    tolerance: float | None = None,
    seed: int = 0,
) -> WeightMapping:
    """Find how the port's weights are made of the module's tensors, and prove it by parity.

    The arguments are those of `parity`, but the port's own values do not matter. A given `mapping`
    is fitted to these models' sizes and proved, with no search. `tolerance` accepts outputs that
    differ by up to that relative L2, and the mapping's `report` then says where they do.

    Raises `CheckFailed` if no mapping makes the two agree. Its `mapping` is as much as was found,
    and its `report` says where they part.
    """
    require(seed >= 0, "seed cannot be negative.")
    require(
        tolerance is None or 0 <= tolerance < 1,
        f"tolerance is {tolerance}; give a relative error below 1, such as 1e-2.",
    )
    require(
        mapping is None or isinstance(mapping, WeightMapping),
        "mapping must be what bridge.match or bridge.load_mapping returns.",
    )
    original, allowed = Original(module), tolerance or 0
    port = dataclasses.replace(Port.of(model, params), batch_statistics=original.batch_statistics)
    random = np.random.default_rng(seed)
    inputs = random_ids(port, original, None, random) if tokens is None else Inputs.of(tokens)
    if mapping is None:
        found = find_mapping(port, original, inputs, seed, allowed)
    else:
        found = refitted(mapping._contents, port, original, inputs, seed)
    report, error = _proof(found, port, original, inputs, seed)
    mapping = WeightMapping(found.contents, port.tree, original.module, report)
    if not (report.ok or (allowed and error <= allowed)):
        raise unmatched(report, mapping, *_refusal(report, error))
    for subject, sentence in Conversion(found.contents, Source.of(module), port.tree).notices():
        report.add_blind_spot(subject, sentence)
    if tokens is None and len(inputs.arrays[0]) == 1:
        report.add_blind_spot(*ONE_ROW)
    if not report.ok:
        log.warning("The port differs from the module, within the tolerance. %s", report.finding)
    for notice in report.blind_spots + mapping._inexact():
        log.warning(notice)
    return mapping


def _proof(
    found: Found, port: Port, original: Original, inputs: Inputs, seed: int
) -> tuple[Report, float]:
    """The check that shows a difference, if any does, and the largest error of the outputs."""
    filled = converted(found.contents, port, original)
    report, on_random = compare(filled, original, inputs, locating=False), found.error
    if original.precision != "float32" and on_random < 2.0**-6:
        on_random = 0  # Its constants were rounded to 16 bits, as the module's are.
    errors = [row.error for row in report.rows]
    if on_random > max(errors):
        with random_weights(port, original, inputs, seed) as (wide, its_inputs):
            report = compare(converted(found.contents, port, wide), wide, its_inputs)
        report.conditions.append(f"That is with random weights; its own give {max(errors):.1e}.")
    elif not report.ok:
        report = compare(filled, original, inputs)
    else:

        def convert() -> Port:
            return converted(found.contents, port, original)

        report = Exercise(report, filled, original, inputs, convert).run(None, seed)
    errors += [row.error for row in report.rows if row.level == "output"]
    return report, float(np.max([on_random, *errors]))


def _refusal(report: Report, error: float) -> list[str]:
    sentences = [
        "No mapping makes the two agree. With the best one, "
        f"{fact(next(row for row in report.rows if not row.ok))}."
    ]
    if error <= A_LITTLE:
        enough = f"{10.0 ** math.ceil(math.log10(max(1.01 * error, 1e-6))):.0e}".replace(
            "e-0", "e-"
        )
        sentences.append(
            f"Every weight finds its tensor, so tolerance={enough} (--tolerance {enough}) would "
            "give you this mapping."
        )
    return sentences
