"""The one comparison of any port: a verdict from the outputs, and on failure the place."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from bridge._compare.blame import ROUNDED, InFloat32, find_the_place, note_the_spread
from bridge._compare.gradients import gradient_rows
from bridge._compare.reference import Reference
from bridge._compare.report.figures import logit_figures
from bridge._compare.report.findings import Findings
from bridge._compare.report.report import Report
from bridge._compare.report.tolerance import Judge
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, paired, pick, ruled_out
from bridge._compare.sides.torch_side import Original, steady
from bridge._compare.sides.tree import is_float
from bridge._compare.stock.check import StockCheck
from bridge._compare.trace.program import Program
from bridge._compare.trace.torch_trace import trace
from bridge._compare.trace.values import Watch
from bridge._files.tensors import on_host
from minillm_jax._base.errors import some_of

BATCH_NORM = {
    True: "BatchNorm uses the batch's statistics, since the module is in train() mode.",
    False: "BatchNorm uses its running statistics, since the module is in eval() mode.",
    None: "Some BatchNorm layers are in train() mode and some in eval(), as in the module.",
}


def compare(
    port: Port,
    original: Original,
    inputs: Inputs,
    stock: StockCheck | None = None,
    *,
    rtol: float | None = None,
    gradients: bool = False,
    seed: int = 0,
    locating: bool = True,
) -> Report:
    """Runs both sides once, judges their outputs, and follows the values if those differ."""
    inputs = as_the_module_takes(original, inputs)
    tokens = inputs.ids[0].size if inputs.ids else 0
    report = Report(type(original.module).__name__, original.precision, tokens, inputs=str(inputs))
    if stock and stock.misfits:
        # The same model may well have other names. Then only its outputs can tell.
        options: dict[str, Any] = {"rtol": rtol, "gradients": gradients, "seed": seed}
        if stock.renamed_share:
            by_values = compare(port, original, inputs, **options)
            if by_values.ok or stock.renamed_share > 1 / 4:
                return by_values
        stock.blame_misfits(report)
        return report

    theirs, calls = stock.recorded_call(inputs) if stock else (original(inputs), {})
    ours = port(inputs)
    pairs, alone = paired(ours, theirs)
    reference = Reference(original, inputs, theirs, pairs, rtol)
    report._pairs = pairs
    report._is_finite = not any(np.isnan(x).any() for x in reference.expected.values())
    found = [pick(ours, pair.jax) for pair in pairs]
    if stock and stock.diagnose(report, ours, theirs, calls, lambda: reference.floors[pairs[0]]):
        if gradients or stock.train_steps:
            with steady(original.module):
                stock.add_training(report, gradients)
        if not all(row.ok for row in report.rows if row.level == "logits"):
            _add_source_lines(report, port, original, inputs, pairs)
        return report

    report.rows = reference.rows(found)
    if alone:
        names = some_of([name.partition(" (")[0] for name in alone], 3)
        report.add_blind_spot(names, f"These outputs were not compared: {some_of(alone)}.")
    _add_conditions(report, original, reference, found)
    found = [reference.counted(*two) for two in zip(pairs, found, strict=True)]
    _add_figures(report, original, inputs, reference, found[0])
    _add_advice(report, reference, found)
    if report.ok and original.precision != "float32" and rtol is None:
        _sharpen(report, port, original, inputs)
    if not report.ok and locating:
        failed = [place for place, row in enumerate(report.rows) if not row.ok]
        first, tolerance = failed[0], report.rows[failed[0]].tolerance
        note_the_spread(report, inputs, found[first], reference.expected[pairs[first]], tolerance)
        find_the_place(report, port, original, inputs, [pairs[place] for place in failed])
    elif report.ok and gradients:
        _add_gradients(report, port, original, inputs, reference, seed)
    return report


def as_the_module_takes(original: Original, inputs: Inputs) -> Inputs:
    """Floats in the module's dtype, so that both sides start from the same numbers."""
    arrays = zip(inputs.arrays, original.tensors(inputs), strict=True)
    return inputs.holding([on_host(tensor) if is_float(own) else own for own, tensor in arrays])


def _sharpen(report: Report, port: Port, original: Original, inputs: Inputs) -> None:
    """Repeats a check of 16 bits in float32, where only rounded weights and constants remain.

    Those move the outputs by well under the floor, which is for rounding every operation.
    """
    errors, hidden = {}, max(row.tolerance for row in report.rows)
    with contextlib.suppress(Exception):  # JAX may not be able to trace the port.
        wide = InFloat32(port, original, inputs, report._pairs)
        errors = {} if wide.has_rounded_tables else wide.errors()
    for place, (pair, row) in enumerate(zip(report._pairs, report.rows, strict=True)):
        allowed = max((row.torch_floor or 0) / 2, ROUNDED)
        if row.tolerance and not errors.get(pair, 0) <= allowed:
            name = f"{row.name} in float32"
            report.rows[place] = dataclasses.replace(
                row, name=name, error=errors[pair], tolerance=allowed
            )
    hidden = max(errors.values(), default=hidden)
    if report.ok and hidden > Judge("float32").ceiling / 100:
        report.add_blind_spot(
            f"faults of up to {hidden:.0e}",
            f"In 16 bits, a fault of up to {hidden:.0e} cannot be told from rounding. Check both "
            "sides in float32 too.",
        )


def _add_source_lines(
    report: Findings, port: Port, original: Original, inputs: Inputs, pairs: list[Pair]
) -> None:
    """Adds them if following the values leads to the block that the names led to."""
    found = Findings(report.reference, report.precision, report.tokens)
    find_the_place(found, port, original, inputs, pairs)
    if f"{found.first_divergence}.".startswith(f"{report.first_divergence}."):
        report.torch_source, report.jax_source = found.torch_source, found.jax_source
        report.last_agreed, report.neighbourhood = found.last_agreed, found.neighbourhood


def _add_gradients(
    report: Findings,
    port: Port,
    original: Original,
    inputs: Inputs,
    reference: Reference,
    seed: int,
) -> None:
    rows, unpaired, unsure = gradient_rows(port, original, inputs, reference, seed)
    report.rows += rows
    if unsure:
        report.add_blind_spot(
            f"the tying of {some_of(unsure, 3)}",
            f"The port may tie {some_of(unsure, 3)} otherwise than the module. Give its weights as "
            "params= to have that checked.",
        )
    if unpaired:
        subject = f"gradients of {some_of(unpaired, 3)}"
        report.add_blind_spot(
            f"the {subject}",
            f"The {subject} were not compared: their values are whole numbers, or the port does "
            "not hold them.",
        )
    if report.ok:
        return
    if untied := next((row for row in rows if not row.ok and row.note), None):
        report.first_divergence = untied.name.rpartition(".")[0]
        report.cause = "a weight is tied on one side only, so the two train differently"
        return
    theirs = trace(original, inputs, [*reference.expected])
    uses = theirs.first_uses
    # A gradient's fault spreads towards the input, so it lies just after the last weight to fail.
    last = max((uses.get(row.name, -1) for row in rows if not row.ok), default=-1)
    report.cause = "the outputs agree, but the backward passes differ here or just after"
    report.first_divergence = theirs.values[last].path if last >= 0 else ""
    if last >= 0:
        report.torch_source = theirs.values[last].source
        program = Program.of(port, inputs, [*reference.expected])
        ours = program.values(port.tree.weights, Watch()).values()
        twins = (v for v in ours if v.sketch is not None and last in theirs.twins.of(v.sketch))
        report.jax_source = next((twin.source for twin in twins), None)


def _add_conditions(
    report: Findings, original: Original, reference: Reference, found: list[Any]
) -> None:
    if original.norm_modes:
        report.conditions.append(BATCH_NORM[original.batch_statistics])
    if reference.mask:
        report.conditions.append(f"The padding that {reference.mask.name} marks is left out.")
    for pair, output in zip(reference.expected, found, strict=True):
        if extra := reference.extra_logits(pair, np.shape(output)):
            report.add_blind_spot(
                f"the port's last {extra} logits",
                f"The port has {extra} more logits than the module, which were not compared. Cut "
                "them off or mask them before a softmax.",
            )


def _add_figures(
    report: Findings, original: Original, inputs: Inputs, reference: Reference, found: Any
) -> None:
    """Adds them if the first output has a row for each token."""
    pair, expected = next(iter(reference.expected.items()))
    by_token = expected.ndim == 3 and any(ids.shape == expected.shape[:2] for ids in inputs.ids)
    if by_token and np.shape(found) == expected.shape and not ruled_out(expected).any():
        figures, report.error_by_position = logit_figures(found, expected)
        if pair.name == "logits" or expected.shape[-1] in original.vocabularies:
            report.logits = figures


def _add_advice(report: Findings, reference: Reference, found: list[Any]) -> None:
    judge = reference.judge
    if judge.rtol is None and any(row.tolerance == judge.ceiling for row in report.rows):
        report.notes.append(
            "Rounding alone moves this module's outputs so far that the tolerance is at its limit "
            f"of {judge.ceiling:g}. A correct port may fail; try other weights or a shorter input."
        )
    narrow = any(is_float(one) and one.dtype.itemsize < 4 for one in found)
    if narrow and report.precision == "float32" and not report.ok:
        report.notes.append(
            "The port's outputs have 16 bits, and the module computes in float32. To allow for "
            "that, give precision='mixed' (--precision mixed), or a bfloat16 module."
        )
