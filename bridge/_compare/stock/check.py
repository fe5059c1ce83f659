"""What `runner.py` adds for the stock decoder and a module in a known layout: rows by names."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bridge._compare.report.figures import logit_figures
from bridge._compare.report.findings import Findings, Row
from bridge._compare.report.tolerance import Judge
from bridge._compare.sides.drawn import DEFAULT_LENGTH, rows_for
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.torch_side import Original
from bridge._compare.stock import forward
from bridge._compare.stock.exact import Exact
from bridge._compare.stock.names import Call, TorchNames, first_tensor
from bridge._compare.stock.suspects import name_the_cause
from bridge._compare.stock.training import Trainers
from bridge._compare.stock.weights import compare_weights, misfits, seems_renamed, their_config
from bridge._files.pickles import to_tensor
from bridge._layouts.layout import Layout
from bridge._layouts.table import Table
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.limits import require_on_host
from minillm_jax._checkpoint.sidecars import sidecars_of
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._model.traits import what_differs
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.token_ids import check_length, checked_tokens

USUAL_FLOOR = {"float32": 2e-6, "mixed": 2e-2, "bfloat16": 2e-2}
"""Both sides' logits further than this from float64 may mean that neither is the stock model."""


@dataclass(frozen=True)
class StockCheck:
    model: Decoder
    original: Original
    side: TorchNames
    ids: np.ndarray
    judge: Judge
    train_steps: int
    random: np.random.Generator

    @classmethod
    def of(
        cls, model: Any, original: Original, inputs: Inputs, layout: Layout | None, **options: Any
    ) -> "StockCheck | None":
        """None unless the names are known on both sides."""
        if not isinstance(model, Decoder) or what_differs(model):
            return None
        if inputs.kwargs or len(inputs.args) > 1:
            return None
        try:
            side = TorchNames(original.module, layout)
        except InputError:
            if layout:
                raise
            return None
        require(
            side.dtype != torch.float16,
            "Flax has no float16 precision; compare with module.float().",
        )
        return cls(model, original, side, inputs.ids[0], **options)

    @functools.cached_property
    def misfits(self) -> list[Row]:
        """The parameters that only one side has, or that differ in shape."""
        return misfits(self.model.config, self.side)

    @property
    def renamed_share(self) -> float:
        return seems_renamed(self.model.config, self.side)

    def blame_misfits(self, report: Findings) -> None:
        self._claim(report)
        report.rows, report.cause = self.misfits, "the models have different parameters"
        first = self.misfits[0].name
        report.first_divergence = _owner(first, self._paths) or first.rpartition(".")[0]

    def recorded_call(self, inputs: Inputs) -> tuple[Any, dict[str, Call]]:
        """The module's output, and what went into and came out of each of its blocks."""
        try:
            with self.side.recording(self._paths, self.ids.shape) as calls:
                output = self.original(inputs)
        except InputError as error:
            raise InputError(f"{error} If its context is shorter, lower --seq-len.") from error
        require(
            (shape := first_tensor(output).shape)
            == (*self.ids.shape, self.model.config.vocab_size),
            f"The module gave {tuple(shape)}, not logits for each position of {self.ids.shape}.",
        )
        return output, calls

    def diagnose(
        self,
        report: Findings,
        ours: Any,
        output: Any,
        calls: dict[str, Call],
        noise: Callable[[], float],
    ) -> bool:
        """Judges the logits against float64, and adds the weights, blocks, loss and cache.

        It adds nothing, and returns False, if float64 is further from both sides than `noise`
        explains. Neither is then the stock model, and that distance would pass for a noise floor.
        """
        judge, ids, theirs = self.judge, self.ids, first_tensor(output).cpu()
        wide = self._exact(torch.from_numpy(ids).long()) if judge.rtol is None else None
        whole = judge.row("logits", "logits", ours, theirs, wide)
        nearer = min(whole.flax_floor or 0, whole.torch_floor or 0)
        if nearer > USUAL_FLOOR[judge.precision] and nearer > 4 * noise():
            return False
        loss = forward.loss_row(self.model, ids, self._execution, (ours, theirs, wide), judge)
        del wide  # With a large vocabulary, the logits are most of the memory.
        self._claim(report)
        report.rows = compare_weights(Snapshot.of_stock(self.model), self.side, judge.rtol)
        self._add_blocks(report, calls, theirs)
        cache = forward.cache_row(self.model, ids, self._execution, ours, whole.tolerance)
        report.rows += [whole, loss, cache]
        report.logits, report.error_by_position = logit_figures(ours, theirs)
        if report.first_divergence is None and not whole.ok:
            report.first_divergence = self._paths["head"]
            report.notes.append(
                "Every block agrees alone, so the difference lies between them or adds up."
            )
        for notice in _out_of_reach(self.model.config, ids.shape[1]):
            report.add_blind_spot("longrope's long factors", notice)
        return True

    def add_training(self, report: Findings, gradients: bool) -> None:
        """Compares every gradient if that is asked, and `train_steps` steps of AdamW."""
        ids, paths = self.ids, self._paths
        trainers = Trainers(self.model, self.side, self._exact, self._execution, self.judge)
        _require_same_training(self.model, self.side)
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
        if self.train_steps:
            more = [self.random.permuted(ids, axis=1) for _ in range(self.train_steps - 1)]
            rows, report.loss_curves = trainers.step_rows([ids, *more])
            report.rows += rows

    def with_the_modules_weights(self) -> "StockCheck":
        side = TorchNames(self.original.module, self.side.given)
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

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        return self.side.paths(self.model.config)

    @functools.cached_property
    def _exact(self) -> Exact:
        weights = Snapshot.of(self.model).weights
        return Exact(self.model.config, {name: to_tensor(one) for name, one in weights.items()})

    @property
    def _execution(self) -> Execution:
        return Execution(self.judge.precision)  # type: ignore[arg-type]

    def _claim(self, report: Findings) -> None:
        report.by_names = True
        report.reference += f" ({self.side.layout.name} layout)"

    def _add_blocks(self, report: Findings, calls: dict[str, Call], logits: torch.Tensor) -> None:
        """Gives each of our blocks PyTorch's own input, so that no difference is inherited."""
        model, side, exact, judge, paths = (
            self.model,
            self.side,
            self._exact,
            self.judge,
            self._paths,
        )
        calls = forward.with_the_outer_steps(calls, model.config, list(paths), logits)
        miswired = dict(forward.wiring_faults(calls, paths, logits, judge, model.config))
        reweighted = {_owner(row.name, paths) for row in report.rows if not row.ok}
        in_flax = forward.flax_blocks(model, self._execution)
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
                expected = exact.block(block, x) if judge.rtol is None else None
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


def is_one_array(tokens: Any) -> bool:
    """Whether it is one array, or none. A tuple of arrays, or a dict, is several arguments."""
    several = isinstance(tokens, tuple) and all(getattr(one, "ndim", 0) > 1 for one in tokens)
    return not (several or isinstance(tokens, Mapping))


def _out_of_reach(config: ModelConfig, time: int) -> list[str]:
    point = turning_point(config.rope_scaling) or 0
    notice = f"A sequence of {time} does not reach longrope's long factors, past {point} tokens."
    return [f"{notice} Give a longer one."] if time <= point < config.context_len else []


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
        tokenizer = Tokenizer(sidecars_of(model) or {})
        tokens = [tokenizer.with_bos(tokenizer.encode(text))[:length]]
        require(len(tokens[0]) > 1, "The text is too short; attention needs 2 tokens or more.")
    elif tokens is None:
        rows = rows_for(length) if what_differs(model) else 1  # Float64 makes each row costly.
        tokens = random.integers(config.vocab_size, size=(rows, length))
    on_host = tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens
    return np.asarray(checked_tokens(on_host, config.vocab_size, config.context_len))[:, :seq_len]


def _require_same_training(model: Decoder, side: TorchNames) -> None:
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
