"""What the trainer applies to the blocks from outside: rematerialisation and scanning."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from minillm_jax._model.context import Context
from minillm_jax._model.layers import Block, Hidden, Linear
from minillm_jax._model.transforms import call_on_copy, intercept, write_back
from minillm_jax._ops.execution import Execution

POLICIES = {
    "minimal": jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.save_only_these_names("projection", "attention"),
        # cuDNN's softmax statistic never leaves JAX's own rule, so it cannot be given a name.
        lambda primitive, *_, **__: primitive.name.startswith("dot_product_attention_fwd"),
    ),
    "full": jax.checkpoint_policies.nothing_saveable,
}


def wrap_blocks(decoder: Any, context: Context) -> None:
    """Each block rematerialises or records its own call, so any loop over the blocks gets that.

    The blocks are the entries of `layers`, and any `Block` that the decoder keeps elsewhere.
    """
    parts, listed = dict(nnx.iter_modules(decoder)), listed_blocks(decoder)
    paths = {at for at, x in parts.items() if isinstance(x, Block) or any(x is y for y in listed)}
    is_needed = context.execution.remat != "none" or context.recorded is not None
    for path in paths:
        block, is_nested = parts[path], any(path[:end] in paths for end in range(len(path)))
        if callable(block) and not is_nested and (is_needed or hasattr(block, "_block_context")):
            wrap_block(block, context)


def wrap_block(block: Any, context: Context) -> None:
    block._block_context = context
    intercept(block, _call_block)


def listed_blocks(decoder: Any) -> list[Any]:
    """The entries of `layers`. A model with a loop of its own may have no such list."""
    layers = getattr(decoder, "layers", None)
    return list(layers) if isinstance(layers, nnx.List | list | tuple) else []


def _call_block(call: Callable[..., Any], block: Any, *arguments: Any, **options: Any) -> Any:
    context: Context = block._block_context
    if policy := POLICIES.get(context.execution.remat):
        return _rematerialised(call, (block, *arguments), options, policy)
    result = call(block, *arguments, **options)
    if context.recorded is not None:  # A block may return more than the residual stream.
        stream = context.recorded["hidden_states"][0]
        alike = [x for x in jax.tree.leaves(result) if jnp.shape(x) == stream.shape]
        context._record("hidden_states", (alike or jax.tree.leaves(result))[0])
    return result


def _rematerialised(call: Callable[..., Any], arguments: Any, options: Any, policy: Any) -> Any:
    """The block, and any module among its arguments, may change its variables in the call."""

    def is_stateful(x: object) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    structure: Any
    leaves, structure = jax.tree.flatten((arguments, options), is_leaf=is_stateful)
    stateful = {str(at): x for at, x in enumerate(leaves) if is_stateful(x)}

    def with_copies(copies: dict[str, Any]) -> Any:
        args, kwargs = structure.unflatten(copies.get(str(at), x) for at, x in enumerate(leaves))
        return call(*args, **kwargs)

    result, changed = jax.checkpoint(
        lambda: call_on_copy(stateful, with_copies),
        policy=policy,
        prevent_cse=not getattr(arguments[0], "_is_scanned", False),
    )()
    write_back(stateful, changed)
    return result


def scan_blocks(blocks: Sequence[Any], x: Hidden, context: Context) -> Hidden:
    """The default loop, in which each repeating pattern of blocks is compiled only once."""
    can_scan = not _share_mutable_state(blocks)
    for start, period, times in repeats([_kind(x) if can_scan else object() for x in blocks]):
        if times == 1:
            x = context.execution.as_residual(blocks[start](x, context.at(start)))
        else:
            alike = [range(start + at, start + period * times, period) for at in range(period)]
            x = _scan(blocks, alike, x, context)
    return x


class Repeat(NamedTuple):
    """`period` blocks from `start` on, whose pattern stands `times` times in a row."""

    start: int
    period: int
    times: int


def repeats(kinds: Sequence[object]) -> Iterator[Repeat]:
    """Yields, from the first block on, the pattern that covers most, or else a single block."""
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


def _scan(blocks: Sequence[Any], alike: list[range], x: Hidden, context: Context) -> Hidden:
    """`alike` has, for each place in the pattern, the numbers of the blocks that stand there."""

    def once(x: Hidden, pattern: list[tuple[Array, Any]]) -> tuple[Hidden, list[nnx.FlatState]]:
        changes = []
        for number, parts in pattern:
            block, here = nnx.unflatten(*parts), context.at(number)
            block._is_scanned = True
            x, changed = call_on_copy(block, lambda copy, x=x, here=here: copy(x, here))  # type: ignore[misc]
            x = context.execution.as_residual(x)
            changes.append(changed)
        return x, changes

    stacks = [
        (jnp.array(numbers), _stacked([blocks[number] for number in numbers], context.execution))
        for numbers in alike
    ]
    x, changes = jax.lax.scan(once, x, stacks)
    for numbers, changed in zip(alike, changes, strict=True):
        for turn, number in enumerate(numbers):
            write_back(blocks[number], jax.tree.map(lambda all, at=turn: all[at], changed))
    return x


def _stacked(blocks: list[nnx.Module], execution: Execution) -> tuple[nnx.GraphDef, nnx.FlatState]:
    copies = [nnx.clone(block) for block in blocks]
    for _, part in nnx.iter_modules(copies):  # type: ignore[arg-type]
        if type(part) is Linear:  # Rounded first, the stack and its gradient are half the size.
            part.weight.set_value(part.weight.get_value().astype(execution.matmul_dtype))
    return jax.tree.map(
        lambda *each: jnp.stack([*map(jnp.asarray, each)]), *map(nnx.flatten, copies)
    )


def _kind(block: Any) -> object:
    """Equal for blocks that one program can serve. The graph also says which weights are frozen."""
    if not isinstance(block, nnx.Module):
        return object()
    graphdef, state = nnx.flatten(block)
    return graphdef, [(jax.typeof(x).shape, jax.typeof(x).dtype) for x in jax.tree.leaves(state)]


def _share_mutable_state(blocks: Sequence[Any]) -> bool:
    """A scan would hide from one block what another has set."""

    def count(owner: Any) -> int:
        variables = (x for _, x in nnx.iter_graph(owner) if isinstance(x, nnx.Variable))
        return sum(not isinstance(variable, nnx.Param) for variable in variables)

    return count(list(blocks)) < sum(count([block]) for block in blocks)
