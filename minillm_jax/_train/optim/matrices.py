"""Which weights are hidden matrices, for Muon, told by what the module does with them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flax import nnx
from jax.extend import core

from minillm_jax._base.types import Shape
from minillm_jax._model.autocast import inner_programs
from minillm_jax._model.skeleton import ArraySpec
from minillm_jax._model.traits import traced_logits, vocab_size, what_differs
from minillm_jax._ops.execution import Execution

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")


class Sources(NamedTuple):
    """What a value is made of. Of the ids' way through the model, only its last weights count."""

    weights: frozenset[str] = frozenset()
    has_ids: bool = False


def hidden_matrices(
    module: nnx.Module, weights: Mapping[str, ArraySpec], seq_len: int
) -> dict[str, Shape]:
    """Each with the shape in which it is a matrix, or a stack of them. Tables are left out."""
    if what_differs(module) is None:
        matrices = {name: x for name, x in weights.items() if len(x.shape) > 1}
        return {name: x.shape for name, x in matrices.items() if "vocab" not in (x.axes or ())}
    program, names = traced_logits(module, seq_len, Execution())
    uses, vocabulary = _Uses(), vocab_size(module, seq_len)
    inputs = [Sources(has_ids=True), *(Sources(frozenset([name])) for name in names)]
    [logits] = uses.follow(program.jaxpr, inputs)
    heads = {name for name in logits.weights & weights.keys() if vocabulary in weights[name].shape}
    hidden = uses.depths.keys() - uses.tables - heads
    general = {
        ".".join(map(str, (*at, "kernel"))): part
        for at, part in nnx.iter_modules(module)
        if isinstance(part, nnx.LinearGeneral)
    }
    shapes = {
        name: _as_matrices(slot.shape, uses.depths[name], general.get(name))
        for name, slot in weights.items()
        if name in hidden and len(slot.shape) > 1 and "vocab" not in (slot.axes or ())
    }
    is_factor = {name for name in shapes if name.endswith((".lora_a", ".lora_b"))}
    return {name: x for name, x in shapes.items() if min(x[-2:]) > 1 or name in is_factor}


def _as_matrices(shape: Shape, depths: set[int], layer: nnx.LinearGeneral | None) -> Shape:
    if layer:
        return -1, math.prod(layer.in_features), math.prod(layer.out_features)
    is_by_head = len(shape) > 2 and shape[-3] in depths - {*shape[-2:]}  # [model, heads, dim]
    return (*shape[:-2], shape[-2] * shape[-1]) if is_by_head else shape


class _Uses:
    def __init__(self) -> None:
        self.depths: dict[str, set[int]] = defaultdict(set)
        """For each weight that is multiplied, how many terms its products sum."""
        self.tables: set[str] = set()

    def follow(self, program: core.Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
        # A loop's or a branch's own inputs are the last of its equation's.
        known = dict(zip(reversed(program.invars), reversed(inputs), strict=False))

        def sources_of(value: Any) -> Sources:
            return Sources() if isinstance(value, core.Literal) else known.get(value, Sources())

        for equation in program.eqns:
            sources = list(map(sources_of, equation.invars))
            known.update(zip(equation.outvars, self._through(equation, sources), strict=True))
        return list(map(sources_of, program.outvars))

    def _through(self, equation: Any, sources: list[Sources]) -> list[Sources]:
        name, count = equation.primitive.name, len(equation.outvars)
        results = [self.follow(inner, sources) for inner in inner_programs(equation)]
        if name == "gather" and equation.invars[0].aval.ndim == 2 and sources[1].has_ids:
            self.tables |= _of_weights(sources[:1])
        for side, operand in enumerate(equation.invars[:2] if name in PRODUCTS else ()):
            summed = equation.params["dimension_numbers"][0][side] if name == PRODUCTS[0] else ()
            for weight in _of_weights([sources[side]]) if operand.aval.ndim > 1 else ():
                self.depths[weight].add(math.prod(operand.aval.shape[axis] for axis in summed))
                if not sources[1 - side].weights:  # Such as a one-hot row.
                    self.tables.add(weight)
        if len(results) == 1 and len(results[0]) == count and name != "scan":
            return results[0]
        if name == "gather" and equation.invars[0].aval.ndim > 2:  # It picks experts.
            return [sources[0]]
        has_ids, weights = any(x.has_ids for x in sources), _of_weights(sources)
        if name in PRODUCTS and not has_ids:
            weights = frozenset()
        elif name not in PRODUCTS or not weights:
            weights = frozenset().union(*(x.weights for x in sources))
        return [Sources(weights, has_ids)] * count


def _of_weights(sources: Sequence[Sources]) -> frozenset[str]:
    return frozenset().union(*(x.weights for x in sources if not x.has_ids))
