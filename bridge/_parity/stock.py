"""The check of the stock decoder against a module in a known layout: block by block, by names."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from bridge._files.pickles import to_tensor
from bridge._layouts.layout import Layout
from bridge._layouts.table import Table
from bridge._parity import forward
from bridge._parity.exact import Exact
from bridge._parity.figures import logit_figures
from bridge._parity.findings import Findings, Row
from bridge._parity.pytorch import TorchSide
from bridge._parity.report import Report
from bridge._parity.suspects import name_the_cause
from bridge._parity.tolerance import Judge
from bridge._parity.training import Trainers
from bridge._parity.weights import compare_weights, misfits, their_config
from bridge._port.blind_spots import DEFAULT_LENGTH
from bridge._port.check import check, find_the_place
from bridge._port.inputs import Inputs
from bridge._port.jax_side import Port
from bridge._port.outputs import Pair, paired, pick
from bridge._port.reference import floors
from bridge._port.torch_side import Original, steady
from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, require
from minillm_jax._limits import require_on_host
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._model.stock import what_differs
from minillm_jax._model.tokens import check_length, checked_tokens
from minillm_jax._ops.execution import Execution
from minillm_jax._storage.companions import companions_of
from minillm_jax._storage.snapshot import Snapshot

USUAL_FLOOR = {"float32": 2e-6, "mixed": 2e-2, "bfloat16": 2e-2}
"""Both sides' logits further than this from float64 may mean that neither is the stock model."""


@dataclass(frozen=True)
class Check:
    model: Decoder
    original: Original
    side: TorchSide
    inputs: Inputs
    train_steps: int
    rtol: float | None
    gradients: bool
    random: np.random.Generator

    @classmethod
    def of(
        cls, model: Any, original: Original, inputs: Inputs, layout: Layout | None, **options: Any
    ) -> "Check | None":
        """None unless the names are known on both sides."""
        if not isinstance(model, Decoder) or what_differs(model):
            return None
        if inputs.kwargs or len(inputs.args) > 1:
            return None
        try:
            side = TorchSide(original.module, layout)
        except InputError:
            if layout:
                raise
            return None
        require(
            side.dtype != torch.float16,
            "Flax has no float16 precision; compare with module.float().",
        )
        return cls(model, original, side, inputs, **options)

    def run(self) -> Report | None:
        """None if it turns out that the names do not tell what the two compute."""
        model, side, [ids] = self.model, self.side, self.inputs.ids
        judge, paths = Judge(self.original.precision, self.rtol), side.paths(model.config)
        name = f"{type(side.module).__name__} ({side.layout.name} layout)"
        report = Report(name, judge.precision, ids.size)
        if rows := misfits(model.config, side):
            report.rows, report.cause = rows, "the models have different parameters"
            report.first_divergence = _owner(rows[0].name, paths) or rows[0].name.rpartition(".")[0]
            return None if self._is_renamed(report) else report
        ours = Snapshot.of(model)
        report.rows = compare_weights(ours, side, self.rtol)
        exact = Exact(model.config, {name: to_tensor(one) for name, one in ours.weights.items()})
        with steady(side.module):
            logits = _check_blocks(report, model, side, exact, ids, judge)
            _check_logits(report, model, logits, exact, ids, judge)
            if report.first_divergence is None and not _logits_row(report).ok:
                report.first_divergence = paths["head"]
                report.notes.append(
                    "Every block agrees alone, so the difference lies between them or adds up."
                )
            if self._neither_is_stock(report):
                return None
            if self.gradients or self.train_steps:
                self._check_training(report, Trainers(model, side, exact, _run(judge), judge))
        if not _logits_row(report).ok:
            self._add_source_lines(report)
        report.blind_spots += _out_of_reach(model.config, ids.shape[1])
        return report

    def with_the_modules_weights(self) -> "Check":
        side = TorchSide(self.original.module, self.side.given)
        config = their_config(self.model.config, side)
        if side.layout.head not in side.tensors or self.model.config.tie_embeddings:
            config = dataclasses.replace(config, tie_embeddings=self._head_is_tied())
        model = Snapshot(config, Table(side.layout, config).to_ours(side.tensors)).to_model()
        return dataclasses.replace(self, model=model, side=side)

    def _head_is_tied(self) -> bool:
        head, embed = (
            self.side.keys.get(key) for key in (self.side.layout.head, self.side.layout.embed)
        )
        return head is None or self.original.canonical[head] == self.original.canonical[str(embed)]

    @property
    def _port(self) -> Port:
        return Port.of(self.model, precision=self.original.precision)

    def _pairs(self) -> list[Pair]:
        return paired(np.zeros(()), self.original(self.inputs))[0]

    def _is_renamed(self, report: Findings) -> bool:
        """Whether the parameters that PyTorch lacks are there under other names."""
        notes = [row.note for row in report.rows]
        missing = notes.count("is missing in PyTorch")
        if not missing or "is missing in Flax" not in notes:
            return False
        mostly = missing > len(jax.tree.leaves(self.model.weights())) / 4
        return mostly or check(self._port, self.original, self.inputs, rtol=self.rtol).ok

    def _neither_is_stock(self, report: Findings) -> bool:
        """Then float64 is no reference, and its distance would pass for a noise floor."""
        row = _logits_row(report)
        nearer = min(row.flax_floor or 0, row.torch_floor or 0)
        if not nearer > USUAL_FLOOR[report.precision]:
            return False
        [pair] = self._pairs()
        [noise] = floors(self.original, lambda: [pick(self.original(self.inputs), pair.torch)])
        return nearer > 4 * noise

    def _check_training(self, report: Findings, trainers: Trainers) -> None:
        [ids], paths = self.inputs.ids, self.side.paths(self.model.config)
        _require_same_training(self.model, self.side)
        require(
            np.ptp(ids, axis=1).any(),
            "With one token repeated, q's and k's gradients are only rounding; vary the input.",
        )
        if self.gradients:
            by_weight = trainers.gradient_rows(ids)
            report.rows += by_weight.values()
            # A gradient's fault spreads towards the input, so the last block to fail has it.
            owners = {_owner(row.name, paths) for row in by_weight.values() if not row.ok}
            last = next((path for path in reversed(paths.values()) if path in owners), None)
            report.first_divergence = report.first_divergence or last
        if self.train_steps:
            more = [self.random.permuted(ids, axis=1) for _ in range(self.train_steps - 1)]
            rows, report.loss_curves = trainers.step_rows([ids, *more])
            report.rows += rows

    def _add_source_lines(self, report: Findings) -> None:
        """If following the values leads to the block that the names led to."""
        found = Findings(report.reference, report.precision, report.tokens)
        find_the_place(found, self._port, self.original, self.inputs, self._pairs())
        if f"{found.first_divergence}.".startswith(f"{report.first_divergence}."):
            report.torch_source, report.jax_source = found.torch_source, found.jax_source
            report.last_agreed, report.neighbourhood = found.last_agreed, found.neighbourhood


def is_one_array(tokens: Any) -> bool:
    """Or none. A tuple of arrays, or a dict, is several arguments."""
    several = isinstance(tokens, tuple) and all(getattr(one, "ndim", 0) > 1 for one in tokens)
    return not (several or isinstance(tokens, Mapping))


def _out_of_reach(config: ModelConfig, time: int) -> list[str]:
    point = turning_point(config.rope_scaling) or 0
    notice = f"A sequence of {time} does not reach longrope's long factors, past {point} tokens."
    return [f"{notice} Give a longer one."] * (time <= point < config.context_len)


def _run(judge: Judge) -> Execution:
    return Execution(judge.precision)  # type: ignore[arg-type]


def _logits_row(report: Findings) -> Row:
    return next(row for row in report.rows if row.level == "logits")


def _check_blocks(
    report: Report, model: Decoder, side: TorchSide, exact: Exact, ids: np.ndarray, judge: Judge
) -> torch.Tensor:
    """Returns PyTorch's logits."""
    run, paths = _run(judge), side.paths(model.config)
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
    calls = forward.with_the_outer_steps(calls, model.config, list(paths), logits)
    miswired = dict(forward.wiring_faults(calls, paths, logits, judge, model.config))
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
    return logits


def _check_logits(
    report: Report,
    model: Decoder,
    theirs: torch.Tensor,
    exact: Exact,
    ids: np.ndarray,
    judge: Judge,
) -> None:
    run, tokens = _run(judge), torch.from_numpy(ids).long()
    ours = model(ids, precision=run.precision)
    wide = exact(tokens) if judge.rtol is None else None
    whole = judge.row("logits", "logits", ours, theirs, wide)
    report.rows += [whole, forward.loss_row(model, ids, run, (ours, theirs, wide), judge)]
    del wide  # With a large vocabulary, the logits are most of the memory.
    report.logits, report.error_by_position = logit_figures(ours, theirs)
    report.rows.append(forward.cache_row(model, ids, run, ours, whole.tolerance))


def _owner(parameter: str, paths: Mapping[str, str]) -> str | None:
    return next((path for path in paths.values() if parameter.startswith(f"{path}.")), None)


def decoder_ids(
    model: Decoder, tokens: Any, text: str | None, seq_len: int | None, random: np.random.Generator
) -> np.ndarray:
    config = model.config
    length = seq_len or min(config.context_len, DEFAULT_LENGTH)
    check_length(length, config.context_len)
    if tokens is None and text is None:  # Each head's scores and their softmax, in float64.
        needed = 16 * config.n_heads * length**2
        require_on_host(needed, f"A check on {length:,} tokens", "lower --seq-len")
    if text is not None:
        tokenizer = Tokenizer(companions_of(model) or {})
        tokens = [tokenizer.with_bos(tokenizer.encode(text))[:length]]
        require(len(tokens[0]) > 1, "The text is too short; attention needs 2 tokens or more.")
    elif tokens is None:
        tokens = random.integers(config.vocab_size, size=(1, length))
    on_host = tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens
    return np.asarray(checked_tokens(on_host, config.vocab_size, config.context_len))[:, :seq_len]


def _require_same_training(model: Decoder, side: TorchSide) -> None:
    config = model.config
    separate = len(list(side.module.parameters())) == len(
        Table(side.layout, dataclasses.replace(config, tie_embeddings=False)).names
    )
    theirs = their_config(config, side)
    same_shapes = (theirs.n_kv_heads, theirs.ffn_dim) == (config.n_kv_heads, config.ffn_dim)
    require(
        same_shapes and separate != config.tie_embeddings and side.dtype == torch.float32,
        "Gradients and training can be compared only with a float32 module that has the same KV "
        "heads, feed-forward width and tying as the model.",
    )
