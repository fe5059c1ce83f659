"""A few steps of Adam on any port and its module: the losses, the updates and the statistics."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import Tensor

from bridge._compare.reference import Reference, floors
from bridge._compare.report.findings import Findings, Row
from bridge._compare.report.tolerance import absolute_l2
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, pick, ruled_out, within
from bridge._compare.sides.rounding import unwatched
from bridge._compare.sides.torch_side import Original, holding, steady
from bridge._files.tensors import on_host
from minillm_jax._base.errors import require, some_of
from minillm_jax._base.user_code import failing_as

LEARNING_RATE = 1e-3
BETAS = 7 / 8, 15 / 16
"""Exact in float32. optax rounds 1 - 0.999 by more than the updates' tolerance."""
CEILING = 0.05

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Pairing:
    """What a mapping tells of the two sides' weights."""

    convert: Callable[[], Mapping[str, Any]]
    """The module's weights of that moment, in the port's form."""
    tensors: Mapping[str, list[str]]
    """For each of those, the tensors that it is made of."""
    folded: Collection[str]
    """Those that are a sum of tensors, or a multiple of one."""


class Training:
    """The loss is the squared distance from random targets, which any output has."""

    def __init__(
        self, port: Port, original: Original, inputs: Inputs, reference: Reference, steps: int
    ) -> None:
        require(original.precision == "float32", "train_steps needs a float32 module.")
        require(
            port.tree.weights,
            "train_steps needs the port's weights: give an NNX or Equinox module, or params=.",
        )
        self._port, self._original, self._inputs, self._steps = port, original, inputs, steps
        self._judge, self._targets = reference.judge, dict[Pair, tuple[np.ndarray, np.ndarray]]()
        for pair, noise in reference.directions(np.random.default_rng(0)).items():
            output = reference.expected[pair]
            size = np.sqrt(np.mean(np.square(output[~ruled_out(output)]))) or np.float32(1)
            self._targets[pair] = noise * size, (noise != 0) / np.float32(size * noise.size**0.5)
        require(self._targets, "train_steps needs an output of floats.")
        parameters = {name: original.weights[name] for name in original.parameters}
        # A module that is frozen whole was only made ready for inference.
        self._trained = {n: w for n, w in parameters.items() if w.requires_grad} or parameters

    def compare(self, report: Findings, pairing: Pairing | None) -> None:
        before = self._of_the_module(pairing)

        def in_torch() -> Arrays:
            with self._on_copies() as copies:
                losses = self._train_torch(copies)
                with unwatched():
                    after = self._of_the_module(pairing)
            return {"losses": losses} | {name: after[name] - before[name] for name in before}

        expected, rtol = in_torch(), self._judge.rtol
        noises = [0.0] * len(expected)
        if rtol is None:
            noises = floors(self._original, lambda: [*in_torch().values()], absolute_l2)
        losses, weights, state = self._train_jax(pairing)
        start, statistics = self._port.tree.weights, self._original.statistics
        updated = [name for name in expected if name in (pairing.tensors if pairing else ())]
        usual = np.median([np.sqrt(np.mean(expected[name] ** 2)) for name in updated] or [0])

        def row(level: str, key: str, name: str, found: Any, least: float = 0) -> Row:
            size = max(float(np.linalg.norm(expected[key])), least * expected[key].size ** 0.5) or 1
            floor = max(noises[[*expected].index(key)] / size, self._judge.rounding(level))
            allowed = min(2 * self._judge.margin * floor, CEILING) if rtol is None else rtol
            return Row(level, name, absolute_l2(found, expected[key]) / size, allowed, None, floor)

        rows = [row("training", "losses", "training losses", losses)]
        for name in updated:
            update = np.asarray(weights[name]) - np.asarray(start[name])
            rows.append(row("update", name, name, update, 0.1 * usual))
        for name in statistics if state else ():
            key = f"PyTorch's {name}"
            change = _nearest(before[key], expected[key], start, {n: weights[n] for n in state})
            missing = Row("statistics", name, math.inf, 0, note="is in none of the port's state")
            rows.append(missing if change is None else row("statistics", key, name, change))
        report.rows += rows
        report.loss_curves = {"flax": losses.tolist(), "pytorch": expected["losses"].tolist()}
        _explain(report, rows, pairing)
        if any(self._original.norm_modes) and not state:
            report.add_blind_spot(
                "the running statistics",
                "The running statistics were not compared, since the port keeps none. A function "
                "can return them: (output, the part of params that it changed).",
            )

    def _of_the_module(self, pairing: Pairing | None) -> Arrays:
        statistics = self._original.statistics
        weights = pairing.convert() if pairing else {}
        return {
            name: np.array(weight)
            for name, weight in weights.items()
            if pairing and not statistics.keys() & pairing.tensors[name]
        } | {f"PyTorch's {name}": on_host(buffer).copy() for name, buffer in statistics.items()}

    @contextlib.contextmanager
    def _on_copies(self) -> Iterator[list[Tensor]]:
        """What the optimizer does to the copies, the module sees."""
        with unwatched():
            copies = {weight: weight.detach().clone() for weight in self._trained.values()}
        with contextlib.ExitStack() as stack:
            for context in (holding(copies), self._original.keeping_statistics()):
                stack.enter_context(context)
            stack.enter_context(steady(self._original.module))
            for weight in copies:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_()
            yield [*copies.values()]

    @torch.enable_grad()
    def _torch_gradients(self) -> tuple[float, tuple[Tensor, ...]]:
        original, terms = self._original, []
        output = original.step(self._inputs, original.tensors(self._inputs))
        for pair, arrays in self._targets.items():
            result = pick(output, pair.torch)
            target, weight = (torch.from_numpy(np.asarray(x)).to(result) for x in arrays)
            terms.append(
                ((result.where(weight != 0, 0) - target) * weight).square().cpu().double().sum()
            )
        loss = torch.stack(terms).sum()
        require(loss.requires_grad, "The module's outputs have no gradients; is it under no_grad?")
        return loss.item(), torch.autograd.grad(
            loss, [*self._trained.values()], materialize_grads=True
        )

    @functools.cached_property
    def _eps(self) -> float:
        """With the usual 1e-8, rounding would decide the update wherever a gradient is tiny."""
        with unwatched(), self._on_copies():
            sizes = [float(one.square().mean().sqrt()) for one in self._torch_gradients()[1]]
        return float(np.median(sizes)) or 1e-8

    def _train_torch(self, copies: list[Tensor]) -> np.ndarray:
        optimizer, losses = (
            torch.optim.Adam(copies, LEARNING_RATE, BETAS, eps=self._eps, foreach=False),
            [],
        )
        for _ in range(self._steps):
            loss, gradients = self._torch_gradients()
            for copy, gradient in zip(copies, gradients, strict=True):
                copy.grad = gradient
            optimizer.step()
            losses.append(loss)
        return np.array(losses)

    def _train_jax(self, pairing: Pairing | None) -> tuple[np.ndarray, dict[str, Any], set[str]]:
        """The losses, the weights at the end, and which of those are its state."""
        port, optimizer = self._port, optax.adam(LEARNING_RATE, *BETAS, eps=self._eps)
        weights = {name: jnp.asarray(weight) for name, weight in port.tree.weights.items()}
        trained = {name: x for name, x in weights.items() if self._is_trained(name, x, pairing)}

        def loss_of(trained: Any, weights: Any, arrays: Any, targets: Any) -> tuple[Any, Any]:
            output, changed = port.run(weights | trained, self._inputs.holding(arrays))
            terms = []
            for pair, (target, weight) in zip(self._targets, targets, strict=True):
                result = jnp.where(weight != 0, within(pick(output, pair.jax), target), 0)
                terms.append(jnp.square((result - target) * weight))
            return sum(term.sum() for term in terms), (terms, changed)

        @jax.jit
        def step(weights: Any, moments: Any, *data: Any) -> Any:
            own = {name: weights[name] for name in trained}
            gradients, (terms, changed) = jax.grad(loss_of, has_aux=True)(own, weights, *data)
            updates, moments = optimizer.update(gradients, moments)
            return (
                terms,
                {**weights, **optax.apply_updates(own, updates), **changed},
                moments,
                changed,
            )

        moments, losses, changed = optimizer.init(trained), [], {}
        with failing_as("The port could not be trained"), jax.default_matmul_precision("highest"):
            for _ in range(self._steps):
                data = self._inputs.arrays, [*self._targets.values()]
                terms, weights, moments, changed = step(weights, moments, *data)
                # XLA's float32 sum of so many terms is further off than the outputs are.
                losses.append(sum(np.asarray(term).sum(dtype=np.float64) for term in terms))
        return np.array(losses), weights, set(changed)

    def _is_trained(self, name: str, weight: Any, pairing: Pairing | None) -> bool:
        """What PyTorch holds still is held still here, and so is a table that only the port has."""
        if name in self._port.tree.variables:
            return False
        if pairing and name in pairing.tensors:
            return any(self._original.canonical[x] in self._trained for x in pairing.tensors[name])
        fixed = (x for n, x in self._original.weights.items() if n not in self._trained)
        is_fixed = any(np.array_equal(on_host(tensor), weight) for tensor in fixed)
        return not is_fixed and (not pairing or bool(weight.min() == weight.max()))


def _nearest(
    before: np.ndarray, change: np.ndarray, start: Mapping[str, Any], end: Mapping[str, Any]
) -> np.ndarray | None:
    """The change of the port's vector that began with the same numbers, and ends nearest."""
    changes = [
        (last - first).reshape(change.shape)
        for name in end
        if end[name].size % before.size == 0
        for first, last in zip(
            *(np.asarray(x[name]).reshape(-1, before.size) for x in (start, end)), strict=True
        )
        if np.array_equal(first, before.ravel())
    ]
    return min(changes, key=lambda one: absolute_l2(one, change), default=None)


def _explain(report: Findings, rows: list[Row], pairing: Pairing | None) -> None:
    failed = {
        level: [x.name for x in rows if x.level == level and not x.ok]
        for level in ("update", "statistics")
    }
    if names := failed["update"]:
        worst = max((row for row in rows if row.name in names), key=lambda row: row.error)
        tensors = pairing.tensors[worst.name] if pairing else [""]
        report.first_divergence = tensors[0].rpartition(".")[0]
        report.cause = (
            f"the updates differ, most of all in {worst.name} ({some_of(tensors, 2)}); "
            "gradients=True (--gradients) tells more"
        )
        for name in [name for name in names if pairing and name in pairing.folded][:1]:
            report.cause = (
                f"{name} is a sum or a multiple of PyTorch's, so it learns at another rate"
            )
    elif names := failed["statistics"]:
        report.first_divergence = names[0].rpartition(".")[0]
        report.cause = (
            "only the running variances differ; PyTorch's are unbiased, n / (n - 1) times Flax's"
            if all(name.endswith("var") for name in names)
            else "the running statistics move otherwise; Flax's momentum is 1 minus PyTorch's"
        )
    if not pairing:
        report.add_blind_spot(
            "each weight's update",
            "The updates were compared only through the losses, since no mapping was found.",
        )
