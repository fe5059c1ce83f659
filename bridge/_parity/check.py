"""`parity`: builds both sides and their inputs, compares them, and repeats that if asked."""

import math
from typing import Any

import numpy as np
from torch import nn

from bridge._compare.blind_spots import blind_spots, interchangeable, random_ids
from bridge._compare.report.report import Report
from bridge._compare.report.tolerance import Judge
from bridge._compare.runner import compare
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original, holding, telling_weights
from bridge._compare.stock import check as stock
from bridge._layouts.layout import Layout
from bridge._layouts.registry import layout_named
from bridge._match.match import Unmatched, find_mapping
from minillm_jax._base.errors import require
from minillm_jax._base.limits import require_within
from minillm_jax._base.types import Precision
from minillm_jax._model.decoder import Decoder
from minillm_jax._ops.accuracy import function_error

ONLY_BY_NAMES = (
    "train_steps is for the stock decoder against a module in a known layout; for any other port, "
    "compare the gradients (gradients=True, or --gradients)."
)


def parity(
    model: Any,
    module: nn.Module,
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
    randomize: bool = False,
    layout: str | Layout | None = None,
) -> Report:
    """Compare a JAX port with a PyTorch module, and say where they first differ.

    `model` is an NNX module, a function of the inputs, or with `params` a function of those and the
    inputs. `tokens` is an array of ids or floats, a tuple of arrays, or a dict of keywords. Without
    it the input is `text`, or else random ids that fill the context, up to 512.

    Tolerances are measured, unless `rtol` replaces them. `randomize` repeats a check that passes
    with random weights on both sides, since fresh norms and biases hide faults. `layout` is the
    module's, if it is not to be detected; the stock decoder is then compared by names.
    """
    require(rtol is None or 0 <= rtol < math.inf, f"rtol is {rtol}; give a number such as 1e-5.")
    require(train_steps >= 0 and seed >= 0, "train_steps and seed cannot be negative.")
    require_within("train_steps", train_steps)
    require(tokens is None or text is None, "Give tokens or text, not both.")
    require(
        seq_len is None or seq_len > 1, f"seq_len is {seq_len}; attention needs 2 tokens or more."
    )
    port, original = Port.of(model, params), Original(module, precision)
    if isinstance(model, Decoder):
        port = Port.of(model, precision=original.precision)
    random = np.random.default_rng(seed)
    inputs = _inputs(model, original, tokens, text, seq_len, random)
    options: dict[str, Any] = {"rtol": rtol, "gradients": gradients}
    given = layout_named(layout) if layout else None
    judge = Judge(original.precision, rtol)
    by_names = stock.StockCheck.of(
        model, original, inputs, given, judge=judge, train_steps=train_steps, random=random
    )
    require(by_names or not given, "layout is for the stock decoder and one array of ids.")
    require(by_names or not train_steps, ONLY_BY_NAMES)
    report = compare(port, original, inputs, by_names, seed=seed, **options)
    if not report.by_names:
        require(not train_steps, ONLY_BY_NAMES)
        by_names = None
        if report.neighbourhood and getattr(report.last_agreed, "operation", "input") == "input":
            report.notes.append(
                "They differ from the first value on. If the port does not hold the module's "
                "weights yet, bridge.match (minillm match) finds how to load them."
            )
    if randomize and report.ok:
        report = _with_random_weights(by_names, port, original, inputs, seed, options)
    else:
        report.blind_spots += blind_spots(original, inputs)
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


def _with_random_weights(
    by_names: stock.StockCheck | None,
    port: Port,
    original: Original,
    inputs: Inputs,
    seed: int,
    options: dict[str, Any],
) -> Report:
    passed = "It passed with its own weights"
    try:
        mapping = None if by_names else find_mapping(port, original, inputs, seed)
    except Unmatched as failure:
        failure.report.notes.append(
            f"{passed}, but with random ones no mapping makes the two agree. Either those weights "
            "hide a fault, or the port stores a weight in another form, such as 1 + w."
        )
        return failure.report
    with holding(telling_weights(original, seed)):
        if mapping:
            port = port.holding(mapping._weights(original, port.tree))
        elif by_names:
            by_names = by_names.with_the_modules_weights()
            port = Port.of(by_names.model, precision=original.precision)
        report = compare(port, original, inputs, by_names, seed=seed, **options)
        report.notes.append(f"{passed}; these figures are for random ones.")
        report.blind_spots += blind_spots(original, inputs)
    report.blind_spots += interchangeable(original) if mapping else []
    return report


def _inputs(
    model: Any,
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
    return random_ids(original, seq_len, random) if tokens is None else Inputs.of(tokens)
