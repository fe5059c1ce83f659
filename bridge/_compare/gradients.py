"""Compares gradients without names: a weight's counterparts are those that hold its values."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from bridge._compare.reference import Reference, floors
from bridge._compare.report.findings import Row
from bridge._compare.report.tolerance import absolute_l2
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, pick, within
from bridge._compare.sides.rounding import unwatched
from bridge._compare.sides.torch_side import Original, steady
from bridge._compare.sides.tree import is_float
from bridge._files.tensors import on_host
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.user_code import failing_as

SAMPLE = 8192
"""The most elements of each weight that are compared."""
BUCKETS = 2**24 - 3


def gradient_rows(
    port: Port, original: Original, inputs: Inputs, reference: Reference, seed: int
) -> tuple[list[Row], list[str], list[str]]:
    """The rows, the weights that have no counterpart, and those whose ties cannot be told.

    The loss is a random projection of the outputs, so it misses none of them.
    """
    random = np.random.default_rng(seed)
    directions = reference.directions(random)
    require(directions, "Gradients need an output of floats.")
    parameters = {
        name: w for name, w in original.module.named_parameters() if w.is_floating_point()
    }
    weights = {name: on_host(weight) for name, weight in parameters.items()}
    our_weights, our_gradients, our_inputs = _in_jax(port, inputs, directions)
    keys: Any = _Names(port, weights, seed) if port.origins else _Keys(weights, our_weights, random)

    def in_torch() -> list[Any]:
        of_weights, of_inputs = torch_gradients(original, parameters, inputs, directions)
        with unwatched():
            sums = keys.sums(weights.values(), map(on_host, of_weights))
            return [*sums, *(on_host(one).astype(np.float64) for one in of_inputs)]

    places = [index for index, array in enumerate(inputs.arrays) if is_float(array)]
    names = [*keys.of, *(f"input {index}" for index in places)]
    require(
        names,
        "No weight of the module has a counterpart with the same values in the port, so gradients "
        "cannot be paired. Give randomize=True (--randomize).",
    )
    expected, found = in_torch(), [*keys.of_the_port(our_weights, our_gradients), *our_inputs]
    judge, rows = reference.judge, []
    noises = floors(original, in_torch, absolute_l2) if judge.rtol is None else [0.0] * len(names)
    usual = float(np.median([np.sqrt(np.mean(np.square(one))) for one in expected]))
    for name, ours, theirs, noise in zip(names, found, expected, noises, strict=True):
        # One that is zero but for rounding, as a key bias's gradient is, takes the others' size.
        size = max(float(np.linalg.norm(theirs)), 1e-2 * usual * math.sqrt(theirs.size)) or 1.0
        floor = max(noise / size, judge.rounding("gradient"))
        tolerance = 2 * judge.margin * floor if judge.rtol is None else judge.rtol
        measured = floor if judge.rtol is None else None
        rows.append(
            Row("gradient", name, absolute_l2(ours, theirs) / size, tolerance, None, measured)
        )
    if port.origins:
        return rows, [], []
    used = [w for w, g in zip(our_weights, our_gradients, strict=True) if np.asarray(g).any()]
    tied = _tied_on_one_side(keys, weights, our_weights, used)
    if port.tree.weights:  # A closure's constants are not what an optimizer would be given.
        rows = [
            Row(x.level, x.name, math.inf, x.tolerance, note=tied[x.name]) if x.name in tied else x
            for x in rows
        ]
    partly = [f"a row of {name}" for name in keys.of if _has_a_zero_row(weights[name])]
    unsure = [] if port.tree.weights else [*tied]
    return rows, [name for name in weights if name not in keys.of] + partly, unsure


def _tied_on_one_side(
    keys: "_Keys", theirs: Mapping[str, np.ndarray], ours: list[Any], used: list[Any]
) -> dict[str, str]:
    """Sums of gradients agree however many copies share them, so the copies are counted."""
    there, here = keys.counts(theirs.values()), keys.counts(ours)
    more, fewer, found = keys.counts(used) - there, there - here, {}
    for name in sorted(keys.of, key=lambda name: -theirs[name].size):
        own = keys.drawn[name]
        if len(own) < 4 or np.maximum(more[own], fewer[own]).max() < 1:
            continue
        counts = keys.counts([theirs[name]])
        extra, lacking = (int(np.quantile(x[own] / counts[own], 0.1)) for x in (more, fewer))
        if extra > 0:
            found[name] = f"is one tensor in PyTorch, and {1 + extra} separate weights in JAX"
            more -= extra * counts
        elif lacking > 0 and np.median(here[own]) > 0:
            found[name] = "is a tensor of its own in PyTorch, and shares a weight in JAX"
            fewer -= counts
    return found


def _has_a_zero_row(weight: np.ndarray) -> bool:
    """As `padding_idx` makes, whose gradient is the very thing that ports get wrong."""
    return weight.ndim > 1 and weight.shape[1] > 1 and not weight.any(axis=1).all()


class _Names:
    """For a port that says where its weights come from. It pairs them all, and far sooner.

    A matrix's gradient is summed along each side with random signs, so every element counts.
    """

    def __init__(self, port: Port, theirs: Mapping[str, np.ndarray], seed: int) -> None:
        self._theirs, self._seed, origins = [*theirs], seed, port.origins or {}
        self._ours = [origins.get(name, ("", ())) for name in sorted(port.tree.weights)]
        held = {name for name, _ in self._ours}
        self.of = [name for name in theirs if name in held]

    def sums(self, _: Any, gradients: Iterable[Any]) -> list[np.ndarray]:
        return self._folded(dict(zip(self._theirs, gradients, strict=True)))

    def of_the_port(self, _: Any, gradients: Iterable[Any]) -> list[np.ndarray]:
        pairs = zip(self._ours, gradients, strict=True)
        return self._folded(
            {name: np.asarray(x).transpose(axes) if axes else x for (name, axes), x in pairs}
        )

    def _folded(self, gradients: Mapping[str, Any]) -> list[np.ndarray]:
        def folded(x: np.ndarray) -> np.ndarray:
            if x.ndim < 2 or x.size <= SAMPLE:
                return x.ravel()
            matrix, random = x.reshape(len(x), -1), np.random.default_rng(self._seed)
            rows, columns = (
                random.choice(np.array([-1, 1], np.float32), n) / np.float32(n**0.5)
                for n in matrix.shape
            )
            return np.concatenate([rows @ matrix, matrix @ columns])

        return [folded(np.asarray(gradients[name])).astype(np.float64) for name in self.of]


class _Keys:
    """Values that tell a weight's elements from all others, on both sides.

    The gradients of equal elements are added, which covers tied, repeated and bfloat16 weights.
    """

    def __init__(
        self, theirs: Mapping[str, np.ndarray], ours: list[np.ndarray], random: np.random.Generator
    ) -> None:
        drawn = {}
        for name, weight in theirs.items():
            places = random.choice(weight.size, min(weight.size, SAMPLE), replace=False)
            values = np.unique(weight.reshape(-1)[places].astype(np.float32))
            drawn[name] = values[values != np.round(values)]  # Zeros and ones are everywhere.
        self.values = np.unique(np.concatenate([np.zeros(0, np.float32), *drawn.values()]))
        self._may_hold = np.zeros(BUCKETS, bool)
        self._may_hold[self.values.view(np.uint32) % BUCKETS] = True
        there, here = self.counts(theirs.values()), self.counts(ours)
        self.drawn = {name: np.searchsorted(self.values, one) for name, one in drawn.items()}
        self.of = {}
        for name, keys in self.drawn.items():
            if (there[keys] == 1).sum() >= len(keys) / 4:  # Then no other weight blurs this one.
                keys = keys[there[keys] == 1]
            copies = here[keys] / there[keys]
            # A value that turns up more often than the rest is in some constant too, by chance.
            if len(keys) and (usual := np.quantile(copies, 0.5, method="lower")) > 0:
                self.of[name] = keys[copies == usual]

    def counts(self, weights: Iterable[np.ndarray]) -> np.ndarray:
        return self._totals(weights, None)

    def sums(self, weights: Iterable[np.ndarray], gradients: Iterable[Any]) -> list[np.ndarray]:
        totals = self._totals(weights, iter(gradients))
        return [totals[keys] for keys in self.of.values()]

    of_the_port = sums

    def _totals(self, weights: Iterable[np.ndarray], gradients: Iterator[Any] | None) -> np.ndarray:
        totals = np.zeros(len(self.values))
        for weight in weights if len(self.values) else ():
            flat = np.asarray(weight).astype(np.float32, copy=False).reshape(-1)
            [places] = np.nonzero(self._may_hold[flat.view(np.uint32) % BUCKETS])
            keys = np.searchsorted(self.values, flat[places]) % len(self.values)
            hit = self.values[keys] == flat[places]
            terms = None
            if gradients is not None:
                terms = np.asarray(next(gradients)).reshape(-1)[places[hit]].astype(np.float64)
            totals += np.bincount(keys[hit], terms, len(totals))
        return totals


def _in_jax(
    port: Port, inputs: Inputs, directions: Mapping[Pair, np.ndarray]
) -> tuple[list[Any], list[Any], list[Any]]:
    """The port's weights, those in its closures included, their gradients, and the inputs'."""

    def outputs(weights: Mapping[str, Any], arrays: list[Any]) -> list[Any]:
        output = port.apply(weights, inputs.holding(arrays))
        return [pick(output, pair.jax) for pair in directions]

    arguments = port.tree.weights, list(map(jnp.asarray, inputs.arrays))
    try:
        with jax.disable_jit(not port.tree.weights):  # A jitted function hides its constants.
            closed = jax.make_jaxpr(outputs)(*arguments)
        given = [*closed.consts, *jax.tree.leaves(arguments)]
        first = len(closed.consts) if port.tree.weights else 0
        places = [index for index in range(first, len(given)) if is_float(given[index])]

        def loss(floats: list[Any]) -> Any:
            changed = dict(zip(places, floats, strict=True))
            arrays = [changed.get(index, array) for index, array in enumerate(given)]
            constants = len(closed.consts)
            results = jax.core.eval_jaxpr(closed.jaxpr, arrays[:constants], *arrays[constants:])
            terms = zip(results, directions.values(), strict=True)
            return sum(
                jnp.where(way != 0, within(result, way) * way, 0).sum() for result, way in terms
            )

        with jax.default_matmul_precision("highest"):
            gradients = jax.grad(loss)([jnp.asarray(given[index]) for index in places])
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(
            f"The port's gradients could not be taken ({type(error).__name__}: {error})."
        ) from error
    weights = sum(index < len(given) - len(inputs.arrays) for index in places)
    return [given[index] for index in places[:weights]], gradients[:weights], gradients[weights:]


@torch.enable_grad()
def torch_gradients(
    original: Original,
    parameters: Mapping[str, Tensor],
    inputs: Inputs,
    directions: Mapping[Pair, np.ndarray],
    hook: Callable[[str, Tensor], Tensor] | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Of the parameters and of the inputs. `hook` may replace each parameter's as it comes."""
    tensors = original.tensors(inputs)
    wanted = [*parameters.values(), *(x.requires_grad_() for x in tensors if x.is_floating_point())]
    with contextlib.ExitStack() as stack:
        stack.enter_context(steady(original.module))
        for name, weight in parameters.items():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_()
            if hook:
                stack.enter_context(weight.register_hook(functools.partial(hook, name)))
        output = original(inputs, [x.clone() for x in tensors])  # It may write to its inputs.
        results = [(pick(output, pair.torch), way) for pair, way in directions.items()]
        terms = [
            (x, torch.from_numpy(np.asarray(way)).to(x)) for x, way in results if x.requires_grad
        ]
        require(terms, "The module's outputs have no gradients; is it run under torch.no_grad?")
        ends, ways = zip(*terms, strict=True)
        with failing_as("The PyTorch module's gradients could not be taken"):
            gradients = list(torch.autograd.grad(ends, wanted, ways, materialize_grads=True))
    return gradients[: len(parameters)], gradients[len(parameters) :]
