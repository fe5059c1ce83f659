"""Holds a draft's own text, compiled, against the module."""

import contextlib
import dataclasses
import functools
import itertools
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from torch import nn

from bridge._compare.report.report import Report
from bridge._compare.runner import compare
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.torch_side import Original, holding, telling_weights
from bridge._compare.sides.tree import Tree
from bridge._match.conversion import Conversion
from bridge._match.file import Contents
from bridge._match.source import Source
from bridge._translate.draft import Draft
from bridge._translate.examples import Example
from bridge._translate.folder import write_code
from bridge._translate.record.loan import is_norm
from bridge._translate.shapes.domain import Branch, branch_of
from bridge._translate.shapes.replay import Shapes, extent
from minillm_jax._base.errors import CheckFailed, InputError
from minillm_jax._model.skeleton import Skeleton, named_arrays

LONGEST = 4200
"""The longest input that is run, which passes a window of 4,096."""
_numbers = itertools.count()


def load_port(text: str, file: Path, mapping: Contents, module: nn.Module) -> Any:
    """The file's module, with the weights of PyTorch's."""
    code = types.ModuleType(f"translated_{next(_numbers)}")
    sys.modules[code.__name__] = code
    code.__file__ = str(file)
    exec(compile(text, file, "exec"), vars(code))
    shapes = nnx.eval_shape(lambda: code.build(nnx.Rngs(0)))
    weights = Conversion(mapping, Source.of(module), Tree.of(shapes)).arrays()
    others = jax.jit(
        lambda: {k: x for k, x in named_arrays(code.build(nnx.Rngs(0))).items() if k not in weights}
    )
    return Skeleton.of(shapes).fill(weights | others())


class Check:
    def __init__(self, draft: Draft, example: Example, kept: set[Branch], seed: int) -> None:
        self._draft, self._example, self._seed = draft, example, seed
        self._module, self._mapping = example.as_the_port_is_called(), draft.mapping()
        self.kept = set(kept)
        """With each branch whose other way has now been seen to differ."""
        self.passed: list[Shapes] = []

    def run(self) -> None:
        """Raises `CheckFailed`, unless a size that differs is one that a guard can refuse."""
        with tempfile.TemporaryDirectory() as folder:
            self._folder = Path(folder).name
            file = write_code(Path(folder), self._draft.source.text, self._draft.tables)
            model = load_port(self._draft.source.text, file, self._mapping, self._module)
            port = Port(Tree.of(model), _compiled, origins=self._draft.origins)
            original = Original(self._module)
            sizes = [*dict.fromkeys(self._sizes())]
            for shapes in sizes:
                broken = self._draft.domain.at(shapes).broken
                if broken and not self._trains_alike(shapes):
                    self.kept |= {*map(branch_of, broken)}
            self._at_each(sizes, port, "its own weights")
            with holding(telling_weights(original, self._seed)):
                weights = Conversion(self._mapping, Source.of(self._module), port.tree).arrays()
                self._at_each(sizes, port := port.holding(weights), "random weights")
                self._with_batch_statistics(port)
        domain = self._draft.domain
        crossed = {branch_of(x) for shapes in self.passed for x in domain.at(shapes).broken}
        self.kept |= domain.crossings.keys() - crossed

    def _trains_alike(self, shapes: Shapes) -> bool:
        with contextlib.suppress(InputError):
            other = self._example.trace(shapes, self._draft.mode)
            return other.training_places == self._draft.training_places
        return False

    def _at_each(self, sizes: list[Shapes], port: Port, weights: str) -> None:
        domain, self.passed = self._draft.domain, []
        for shapes in (x for x in sizes if domain.holds_at(x, self.kept)):
            branches = {branch_of(guard) for guard in domain.at(shapes).broken}
            is_given = shapes == self._example.shapes
            try:
                report = self._compare(port, shapes, gradients=is_given, locating=not branches)
            except InputError as error:
                if not (branches or (not is_given and str(error).startswith("The PyTorch"))):
                    raise CheckFailed(f"The translation could not be checked. {error}") from error
                self.kept |= branches
                continue
            if report.ok:
                self.passed.append(shapes)
            elif branches:
                self.kept |= branches
            else:
                raise self._failure(report, f"with {weights}")

    def _with_batch_statistics(self, port: Port) -> None:
        norms = [x for x in self._example.training if is_norm(x)]
        if not norms or self._draft.graph.untrainable or not self.passed:
            return
        for norm in norms:
            norm.training = True
        try:
            shapes = max(self.passed, key=lambda shapes: shapes[0][:1])
            report = self._compare(dataclasses.replace(port, batch_statistics=True), shapes, True)
        finally:
            for norm in norms:
                norm.training = False
        if not report.ok:
            raise self._failure(report, "with BatchNorm in train() mode")

    def _compare(
        self, port: Port, shapes: Shapes, gradients: bool, locating: bool = True
    ) -> Report:
        original, inputs = Original(self._module), self._example.at(shapes)
        gradients &= any(x.learns for x in self._draft.graph.outputs)
        return compare(
            port, original, inputs, gradients=gradients, seed=self._seed, locating=locating
        )

    def _failure(self, report: Report, condition: str) -> CheckFailed:
        lines = self._draft.source.text.splitlines()
        finding = re.sub(
            r"\S*/model\.py:([0-9]+)(?=.)",
            lambda x: f"`{lines[int(x[1]) - 1].strip()}`" if self._folder in x[0] else x[0],
            report.finding,
        )
        error = CheckFailed(
            f"The translation differs from the module on {report.inputs}, {condition}, so nothing "
            f"was written. {finding}"
        )
        error.report = report
        return error

    def _sizes(self) -> Iterator[Shapes]:
        domain, given = self._draft.domain, self._example.shapes
        yield given
        other = given
        for axis in domain.axes:  # One call in which every size differs, and passes every window.
            size, is_batch = axis.size_in(given), axis.places[0][1] == 0
            limit = min(axis.high or LONGEST, LONGEST)
            past = max((x + 3 for x in self._draft.windows if x + 3 <= limit), default=0)
            is_sequence = len(given[axis.places[0][0]]) < 4
            longer = max(past, 2 * size + 3 if size < 64 else size + 3) if is_sequence else size + 8
            options = (
                (3 if size != 3 else 2,) if is_batch else (longer, 2 * size, size - 1, size // 2)
            )
            tried = (axis.set_in(other, x) for x in options if x > 0)
            fitting = (x for x in tried if domain.holds_at(x, domain.crossings))
            other = next(fitting, other)
        if extent(other) > 512:
            batches = (x for x in domain.axes if x.places[0][1] == 0 and x.low == 1)
            yield domain.traced
            other = functools.reduce(lambda shapes, axis: axis.set_in(shapes, 1), batches, other)
        yield other if other != given else domain.traced
        for crossing in domain.crossings.values():
            within = sorted((x for x in crossing if extent(x) <= LONGEST), key=extent)
            near = [x for x in within if extent(x) <= max(600, extent(within[0]) + 9)]
            yield from near[:1] + near[-1:]


def _compiled(model: Any, *arrays: Any) -> Any:
    return _jitted(*nnx.split(model), *arrays)


@jax.jit(static_argnums=0)
def _jitted(graphdef: Any, state: Any, *arrays: Any) -> Any:
    return nnx.merge(graphdef, state, copy=True)(*arrays)
