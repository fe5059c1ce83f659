"""`parity`: builds both sides and their inputs, compares them, and repeats that if asked."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import numpy as np
from torch import nn

from bridge._compare import decoding
from bridge._compare.coverage import blind_spots
from bridge._compare.coverage.exercise import Exercise
from bridge._compare.reference import Reference
from bridge._compare.report.report import Report
from bridge._compare.report.tolerance import Judge
from bridge._compare.runner import as_the_module_takes, compare
from bridge._compare.sides.drawn import random_ids
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original, holding, telling_weights
from bridge._compare.stock import check as stock
from bridge._compare.training import Pairing, Training
from bridge._layouts.layout import Layout
from bridge._layouts.registry import layout_named
from bridge._match.conversion import Conversion
from bridge._match.file import Contents
from bridge._match.finding import converted, find_mapping
from bridge._match.names import indexed
from bridge._match.source import Source
from minillm_jax._base.errors import CheckFailed, InputError, require
from minillm_jax._base.limits import require_within
from minillm_jax._base.types import Precision
from minillm_jax._model.decoder import Decoder
from minillm_jax._ops.accuracy import function_error

SHORT_ROWS = 32


def parity(
    model: Any,
    module: nn.Module | None,
    tokens: Any = None,
    *,
    params: Any = None,
    text: str | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    precision: Precision | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    train_steps: int = 0,
    decode: tuple[Any, Any] | None = None,
    randomize: bool = False,
    layout: str | Layout | None = None,
) -> Report:
    """Compare a JAX port with a PyTorch module, and say where they first differ.

    `model` is an NNX module, a function of the inputs, or with `params` a function of those and the
    inputs. `tokens` is an array of ids or floats, a tuple of arrays, or a dict of keywords. Without
    it the input is `text`, or else a few rows of random ids that fill the context, up to 512.

    Tolerances are measured, unless `rtol` replaces them. `randomize` repeats a check that passes
    with random weights on both sides, since fresh norms and biases hide faults. `layout` is the
    module's, if it is not to be detected; the stock decoder is then compared by names.

    `decode` is a pair of functions, `new_cache(model, batch, length)` and `step(model, cache,
    ids)`, whose prefill and steps are compared with the module's full pass. With None for the
    module, they are compared with the port's own.
    """
    require(rtol is None or 0 <= rtol < math.inf, f"rtol is {rtol}; give a number such as 1e-5.")
    require(train_steps >= 0 and seed >= 0, "train_steps and seed cannot be negative.")
    require_within("train_steps", train_steps)
    require(tokens is None or text is None, "Give tokens or text, not both.")
    require(
        seq_len is None or seq_len > 1, f"seq_len is {seq_len}; attention needs 2 tokens or more."
    )
    if decode is not None:
        decoding.require_decode(decode)
    if module is None:
        require(
            decode and tokens is not None and not (gradients or train_steps or randomize),
            "Without a module, only decode can be checked, and on tokens that you give.",
        )
        assert decode
        report = decoding.against_its_own(Port.of(model, params), Inputs.of(tokens), decode, rtol)
        report._tell_blind_spots()
        return report
    port, original = Port.of(model, params), Original(module, precision)
    if isinstance(model, Decoder):
        port = Port.of(model, precision=original.precision)
    port = dataclasses.replace(port, batch_statistics=original.batch_statistics)
    random = np.random.default_rng(seed)
    inputs = _inputs(model, port, original, tokens, text, seq_len, random)
    given = layout_named(layout) if layout else None
    judge = Judge(original.precision, rtol)
    by_names = stock.StockCheck.of(
        model, original, inputs, given, judge=judge, train_steps=train_steps, random=random
    )
    require(by_names or not given, "layout is for the stock decoder and one array of ids.")
    check = _Check(original, inputs, seed, rtol, gradients, train_steps, decode)
    report = check.run(port, by_names, randomize)
    if tokens is None and text is None:
        report = _with_several_rows(report, port, original, inputs)
    if coarseness := function_error():
        report.notes.append(
            f"This device's float32 functions, such as exp, are off by {coarseness:.1e}, and no "
            "noise floor is taken to be less. With JAX_PLATFORMS=cpu the check is sharper."
        )
    report._tell_blind_spots()
    return report


def assert_parity(model: Any, module: nn.Module, tokens: Any = None, **options: Any) -> Report:
    """`parity`, raising an AssertionError with its finding if the two differ."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = parity(model, module, tokens, **options)
    if not report.ok:
        raise AssertionError(report.finding)
    return report


@dataclasses.dataclass
class _Check:
    """Each part runs only if those before it have passed."""

    original: Original
    inputs: Inputs
    seed: int
    rtol: float | None
    gradients: bool
    train_steps: int
    decode: Any

    def run(self, port: Port, by_names: stock.StockCheck | None, randomize: bool) -> Report:
        self._port, original = port, self.original
        report = self._compare(port, by_names)
        nothing_agreed = getattr(report.last_agreed, "operation", "input") == "input"
        if report.neighbourhood and nothing_agreed and not report.by_names:
            report.notes.append(
                "They differ from the first value on. If the port does not hold the module's "
                "weights yet, bridge.match (minillm match) finds how to load them."
            )
        if not (randomize and report.ok):
            return self._further(report, port)
        if by_names and report.by_names:
            with holding(telling_weights(original, self.seed)):
                by_names = by_names.with_the_modules_weights()
                port = Port.of(by_names.model, precision=original.precision)
                report = self._further(self._compare(port, by_names), port)
        elif isinstance(contents := self._mapping, CheckFailed):
            contents.report.notes.append(
                "It passed with its own weights, but with random ones no mapping makes the two "
                "agree. Either those weights hide a fault, or the port stores a weight in a form "
                "that match does not know."
            )
            return contents.report
        else:
            with holding(telling_weights(original, self.seed)):
                port = converted(contents, port, original)
                report = self._further(self._compare(port, None), port)
            for spot in blind_spots.interchangeable(original):
                report.add_blind_spot(*spot)
        report.notes.append("It passed with its own weights; these figures are for random ones.")
        return report

    def _compare(self, port: Port, by_names: stock.StockCheck | None) -> Report:
        options: dict[str, Any] = {
            "rtol": self.rtol,
            "gradients": self.gradients,
            "seed": self.seed,
        }
        return compare(port, self.original, self.inputs, by_names, **options)

    def _further(self, report: Report, port: Port) -> Report:
        original, inputs = self.original, as_the_module_takes(self.original, self.inputs)
        for spot in blind_spots.of_weights(original):
            report.add_blind_spot(*spot)
        if report.ok and not report.by_names:
            report = Exercise(report, port, original, inputs, self._convert).run(
                self.rtol, self.seed
            )
        else:
            for spot in blind_spots.of_inputs(original, inputs):
                report.add_blind_spot(*spot)
        if report.ok and self.decode:
            decoding.against_the_module(report, port, original, inputs, self.decode, self.rtol)
        if report.ok and self.train_steps and not report.by_names:
            reference = Reference(original, inputs, original(inputs), report._pairs, self.rtol)
            Training(port, original, inputs, reference, self.train_steps).compare(
                report, self._pairing()
            )
        return report

    @functools.cached_property
    def _mapping(self) -> Contents | CheckFailed:
        try:
            return find_mapping(self._port, self.original, self.inputs, self.seed).contents
        except CheckFailed as failure:
            return failure

    def _convert(self) -> Port | None:
        with contextlib.suppress(InputError):  # A function that holds its weights shows none.
            if not isinstance(contents := self._mapping, CheckFailed):
                return converted(contents, self._port, self.original)
        return None

    def _pairing(self) -> Pairing | None:
        if isinstance(contents := self._mapping, CheckFailed):
            return None

        def conversion() -> Conversion:
            return Conversion(contents, Source.of(self.original.module), self._port.tree)

        weights = conversion().weights.items()
        rules = {name: [*filter(None, weight.rules.values())] for name, weight in weights}
        return Pairing(
            lambda: {name: weight.read() for name, weight in conversion().lazy().items()},
            {
                name: [indexed(x)[0] for rule in own for x in rule.torch]
                for name, own in rules.items()
            },
            [name for name, own in rules.items() if any(x.summed or x.scale != 1 for x in own)],
        )


def _with_several_rows(report: Report, port: Port, original: Original, inputs: Inputs) -> Report:
    """The stock decoder is compared by names on one row, and then by its logits on short ones."""
    [ids], allowed = (
        inputs.arrays,
        max((x.tolerance for x in report.rows if x.level == "logits"), default=None),
    )
    if len(ids) > 1 or not report.ok:
        return report
    rows = Inputs.of(np.stack([np.roll(ids[0], shift)[:SHORT_ROWS] for shift in range(4)]))
    with contextlib.suppress(InputError):
        several = compare(port, original, rows, rtol=allowed)
        several.conditions.append("It shows only with several rows.")
        return report if several.ok else several
    report.add_blind_spot(*blind_spots.ONE_ROW)
    return report


def _inputs(
    model: Any,
    port: Port,
    original: Original,
    tokens: Any,
    text: str | None,
    seq_len: int | None,
    random: np.random.Generator,
) -> Inputs:
    if isinstance(model, Decoder) and stock.is_one_array(tokens):
        return Inputs.of(stock.decoder_ids(model, tokens, text, seq_len, random))
    require(text is None, "text needs a Decoder, which has a tokenizer; give this port ids.")
    require(tokens is None or seq_len is None, "Give the inputs or seq_len, not both.")
    return random_ids(port, original, seq_len, random) if tokens is None else Inputs.of(tokens)
