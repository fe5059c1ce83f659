"""Takes the residual stream through the blocks: unrolled or scanned, kept or computed again."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from minillm_jax._model.binding import Binding
from minillm_jax._model.context import Context
from minillm_jax._model.pure import Split, write_back
from minillm_jax._ops.execution import Execution
from minillm_jax.layers import Hidden, Linear

Number = int | Int[Array, ""]

_KEPT = {
    "minimal": jax.checkpoint_policies.save_only_these_names("projection", "attention"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Repeat(NamedTuple):
    """`period` blocks from `start` on, whose pattern stands `times` times in a row."""

    start: int
    period: int
    times: int


def through_blocks(
    blocks: Sequence[nnx.Module], x: Hidden, context: Context, binding: Binding
) -> Hidden:
    run, recorded = binding.run, binding.recorded

    def one(block: Any, number: Number, x: Hidden) -> Hidden:
        return run.shard(block(x, context.at(number)).astype(run.residual_dtype), "batch")

    # A cache and a record are filled in by Python, which no transformation would let through.
    if binding.cache or recorded is not None or (run.remat == "none" and not run.scan):
        for number, block in enumerate(blocks):
            x = one(block, number, x)
            if recorded is not None:
                recorded["hidden_states"].append(x)
        return x

    def pure(block: Split, number: Number, x: Hidden) -> tuple[Hidden, nnx.FlatState]:
        return block.call(lambda copy: one(copy, number, x))

    can_scan = run.scan and not _share_mutable_state(blocks)
    kinds = [_kind(block, binding.frozen) if can_scan else object() for block in blocks]
    for start, period, times in repeats(kinds):
        layer = pure
        if run.remat != "none":
            layer = jax.checkpoint(pure, policy=_KEPT[run.remat], prevent_cse=times == 1)
        if times == 1:
            x, changed = layer(Split.of(blocks[start]), start, x)
            write_back(blocks[start], changed)
        else:
            end = start + period * times
            x = _scan(
                layer, blocks, [range(start + at, end, period) for at in range(period)], x, run
            )
    return x


def repeats(kinds: Sequence[object]) -> Iterator[Repeat]:
    """From the first block on, the pattern that covers most, or else a single block."""
    start = 0
    while start < len(kinds):
        best = Repeat(start, 1, 1)
        for period in range(1, (len(kinds) - start) // 2 + 1):
            end = start + period
            while end < len(kinds) and kinds[end] == kinds[end - period]:
                end += 1
            times = (end - start) // period
            if times > 1 and period * times > best.period * best.times:
                best = Repeat(start, period, times)
        yield best
        start += best.period * best.times


def _scan(
    layer: Callable[[Split, Number, Hidden], tuple[Hidden, nnx.FlatState]],
    blocks: Sequence[nnx.Module],
    alike: list[range],
    x: Hidden,
    run: Execution,
) -> Hidden:
    """`alike` has, for each place in the pattern, the numbers of the blocks that stand there."""

    def once(x: Hidden, pattern: list[tuple[Array, Split]]) -> tuple[Hidden, list[nnx.FlatState]]:
        changes = []
        for number, block in pattern:
            x, changed = layer(block, number, x)
            changes.append(changed)
        return x, changes

    stacks = [
        (jnp.array(numbers), _stacked([blocks[number] for number in numbers], run))
        for numbers in alike
    ]
    x, changes = jax.lax.scan(once, x, stacks)
    for numbers, changed in zip(alike, changes, strict=True):
        for turn, number in enumerate(numbers):
            write_back(blocks[number], jax.tree.map(lambda all, at=turn: all[at], changed))
    return x


def _stacked(blocks: list[nnx.Module], run: Execution) -> Split:
    parts = (part for _, part in nnx.iter_modules(blocks[0]))
    matrices = {id(part.weight.get_value()) for part in parts if type(part) is Linear}

    def stack(*arrays: Array) -> Array:
        if id(arrays[0]) in matrices:  # Rounded first, the copy and its gradient are half the size.
            return jnp.stack([array.astype(run.matmul_dtype) for array in arrays])
        return jnp.stack([jnp.asarray(array) for array in arrays])

    return jax.tree.map(stack, *map(Split.of, blocks))


def _kind(block: nnx.Module, frozen: frozenset[int]) -> object:
    """Equal for blocks that one program can serve. A frozen weight is kept out of the gradient."""
    arrays, structure = jax.tree.flatten(Split.of(block))
    return structure, [(jax.typeof(x).shape, jax.typeof(x).dtype, id(x) in frozen) for x in arrays]


def _share_mutable_state(blocks: Sequence[nnx.Module]) -> bool:
    """A scan would hide from one block what another has set."""
    variables = [
        id(node)
        for block in blocks
        for _, node in nnx.iter_graph(block)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    ]
    return len(set(variables)) < len(variables)
