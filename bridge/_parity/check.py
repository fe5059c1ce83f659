"""The parity check from end to end."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from bridge._files.pickles import to_tensor
from bridge._parity import forward
from bridge._parity.exact import Exact
from bridge._parity.pytorch import TorchSide
from bridge._parity.report import Report
from bridge._parity.suspects import name_the_cause
from bridge._parity.tolerance import Judge, as_float64
from bridge._parity.training import Trainers
from bridge._parity.weights import compare_weights, misfits, their_config
from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, require
from minillm_jax._limits import require_on_host, require_within
from minillm_jax._model.config import Precision
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.execution import Execution
from minillm_jax._model.tokens import Tokens, check_length, checked_tokens
from minillm_jax._storage.snapshot import Snapshot

DEFAULT_LENGTH = 512


def parity(
    model: Decoder,
    module: nn.Module,
    tokens: Tokens | None = None,
    *,
    text: str | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    precision: Precision | None = None,
    rtol: float | None = None,
    gradients: bool = False,
    train_steps: int = 0,
) -> Report:
    """Compare a Flax model with a PyTorch module whose parameters are named as in a known layout.

    The input is `tokens`, or `text`, or else random ids that fill the context, up to 512.
    Tolerances come from a float64 evaluation, unless `rtol` replaces them.
    """
    require(rtol is None or 0 <= rtol < math.inf, f"rtol is {rtol}; give a number such as 1e-5.")
    require(train_steps >= 0 and seed >= 0, "train_steps and seed cannot be negative.")
    require_within("train_steps", train_steps)
    side, ours = TorchSide(module), Snapshot.of(model)
    run, random = Execution(_precision(side, precision)), np.random.default_rng(seed)
    ids = _input(ours, tokens, text, seq_len, random)
    judge, paths = Judge(run.precision, rtol), side.paths(model.config)
    report = Report(
        f"{type(side.module).__name__} ({side.layout.name} layout)", run.precision, ids.size
    )
    if rows := misfits(model.config, side):
        report.rows, report.cause = rows, "the models have different parameters"
        report.first_divergence = _owner(rows[0].name, paths) or rows[0].name.rpartition(".")[0]
        return report
    report.rows = compare_weights(ours, side, rtol)
    exact = Exact(model.config, {name: to_tensor(weight) for name, weight in ours.weights.items()})
    with side.steady():
        _check_forward(report, model, side, exact, ids, judge)
        trainers = Trainers(model, side, exact, run, judge)
        if gradients or train_steps:
            _require_same_training(model, side)
            require(
                np.ptp(ids, axis=1).any(),
                "With one token repeated, q's and k's gradients are only rounding; vary the input.",
            )
        if gradients:
            by_weight = trainers.gradient_rows(ids)
            report.rows += by_weight.values()
            # A gradient's fault spreads towards the input, so the last block to fail has it.
            owners = {_owner(row.name, paths) for row in by_weight.values() if not row.ok}
            last = next((path for path in reversed(paths.values()) if path in owners), None)
            report.first_divergence = report.first_divergence or last
        if train_steps:
            batches = [ids] + [random.permuted(ids, axis=1) for _ in range(train_steps - 1)]
            rows, report.loss_curves = trainers.step_rows(batches)
            report.rows += rows
    return report


def assert_parity(
    model: Decoder, module: nn.Module, tokens: Tokens | None = None, **options: Any
) -> Report:
    """`parity`, raising an AssertionError with its finding if the two differ."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = parity(model, module, tokens, **options)
    if not report.ok:
        raise AssertionError(report.finding)
    return report


def _check_forward(
    report: Report, model: Decoder, side: TorchSide, exact: Exact, ids: np.ndarray, judge: Judge
) -> None:
    run, paths = Execution(report.precision), side.paths(model.config)
    tokens, measured = torch.from_numpy(ids).long(), judge.rtol is None
    try:
        logits, calls = side.traced(tokens, run.precision, paths)
    except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"The PyTorch module failed on {ids.shape[1]} token ids "
            f"({type(error).__name__}: {error}); if its context is shorter, lower --seq-len."
        ) from error
    require(
        logits.shape == (*ids.shape, model.config.vocab_size),
        f"The module gave {tuple(logits.shape)}, not logits for each position of {ids.shape}.",
    )
    miswired = dict(forward.wiring_faults(calls, paths, logits, judge))
    reweighted = {_owner(row.name, paths) for row in report.rows if not row.ok}
    in_flax = forward.flax_blocks(model, run)
    for block in [*paths, "logits"]:
        if fault := miswired.get(block):
            report.rows.append(fault)
            if report.first_divergence is None:
                report.first_divergence, report.cause = fault.name, fault.note
        if block not in paths:
            continue
        failed = paths[block] in reweighted
        if block in calls:
            x, output = calls.pop(block)
            ours = in_flax(block, x)
            expected = exact.block(block, x) if measured else None
            row = judge.row(forward.level_of(block), paths[block], ours, output, expected)
            report.rows.append(row)
            failed |= not row.ok
            if failed and report.first_divergence is None:
                outputs = {"PyTorch": output, "Flax": ours}
                report.cause = name_the_cause(
                    exact, block, x, outputs, side.stated(), row.tolerance
                )
        else:
            report.notes.append(
                f"{paths[block]} was never called, so only its weights were compared."
            )
        if failed and report.first_divergence is None:
            report.first_divergence = paths[block]
    three = (
        as_float64(model(ids, precision=run.precision)),
        logits.double(),
        exact(tokens) if measured else None,
    )
    whole = judge.row("logits", "logits", *three)
    report.logits, report.error_by_position = forward.logit_figures(*three[:2])
    cached = forward.cache_row(model, ids, run, three[0], whole.tolerance)
    report.rows += [whole, forward.loss_row(model, ids, run, three, judge), cached]
    if not whole.ok and report.first_divergence is None:
        report.first_divergence = paths["head"]
        report.notes.append(
            "Every block agrees alone, so the difference lies between them or adds up."
        )


def _owner(parameter: str, paths: Mapping[str, str]) -> str | None:
    return next((path for path in paths.values() if parameter.startswith(f"{path}.")), None)


def _precision(side: TorchSide, asked: Precision | None) -> Precision:
    require(
        side.dtype != torch.float16, "Flax has no float16 precision; compare with module.float()."
    )
    natural: Precision = "bfloat16" if side.dtype == torch.bfloat16 else "float32"
    require(
        (asked == "bfloat16") == (natural == "bfloat16") or asked is None,
        f"A {natural} module cannot be compared in {asked} precision: bfloat16 is for a module "
        "with bfloat16 weights, and float32 and mixed for one with float32 weights.",
    )
    return asked or natural


def _input(
    ours: Snapshot, tokens: Any, text: str | None, seq_len: int | None, random: np.random.Generator
) -> np.ndarray:
    config = ours.config
    require(tokens is None or text is None, "Give tokens or text, not both.")
    require(
        seq_len is None or seq_len > 1, f"seq_len is {seq_len}; attention needs 2 tokens or more."
    )
    length = seq_len or min(config.context_len, DEFAULT_LENGTH)
    check_length(length, config.context_len)
    if tokens is None and text is None:  # Each head's scores and their softmax, in float64.
        needed = 16 * config.n_heads * length**2
        require_on_host(needed, f"A check on {length:,} tokens", "lower --seq-len")
    if text is not None:
        tokenizer = Tokenizer(ours.companions, "The model")
        tokens = [(tokenizer.bos_ids + tokenizer.encode(text))[:length]]
        require(len(tokens[0]) > 1, "The text is too short; attention needs 2 tokens or more.")
    elif tokens is None:
        tokens = random.integers(config.vocab_size, size=(1, length))
    on_host = tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens
    return np.asarray(checked_tokens(on_host, config.vocab_size, config.context_len))[:, :seq_len]


def _require_same_training(model: Decoder, side: TorchSide) -> None:
    config = model.config
    separate = len(list(side.module.parameters())) == len(
        side.layout.table(dataclasses.replace(config, tie_embeddings=False))
    )
    theirs = their_config(config, side)
    same_shapes = (theirs.n_kv_heads, theirs.ffn_dim) == (config.n_kv_heads, config.ffn_dim)
    require(
        same_shapes and separate != config.tie_embeddings and side.dtype == torch.float32,
        "Gradients and training can be compared only with a float32 module that has the same KV "
        "heads, feed-forward width and tying as the model.",
    )
