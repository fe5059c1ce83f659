"""How likely a model finds the ends of many sequences, computed in a few shapes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Bool, Float, Int

from minillm_jax._base.progress import Advance
from minillm_jax._base.types import Precision
from minillm_jax._checkpoint.snapshot import reconfigured
from minillm_jax._inference.generate import bucket
from minillm_jax._inference.prefix_tree import Tree, TreeContext, trees
from minillm_jax._inference.sampler import in_blocks
from minillm_jax._inference.uncached import ignores_padding
from minillm_jax._model import traits
from minillm_jax._model.calls import for_inference
from minillm_jax._model.context import Context
from minillm_jax._model.layers import Hidden
from minillm_jax._model.logits import Logits, inference_logits
from minillm_jax._model.rope_scaling import turning_point
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.plain import counted
from minillm_jax._ops.sharding import on_host
from minillm_jax._ops.token_ids import Tokens, check_ids, check_length

TREE_WIDTHS = {384: 512, 1536: 2048}
"""For sequences up to each length. Longer ones get a row each, and the fused attention."""
TOKENS_AT_ONCE = {"cpu": 1024, "gpu": 8192, "tpu": 8192}
"""On each device."""
THROUGH_THE_HEAD = {"cpu": 128, "gpu": 1024, "tpu": 1024}
"""Places at a time. On a CPU, so few that their logits stay in its cache."""

Scores = tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]


class Query(NamedTuple):
    ids: Sequence[int]
    scored: int
    """How many of the last ids to score. At least one comes before them."""


class Likelihood(NamedTuple):
    log_probs: Float[np.ndarray, " scored"]
    is_greedy: Bool[np.ndarray, " scored"]


class Likelihoods:
    """A model whose weights are on a mesh scores there, with the rows shared out."""

    def __init__(
        self, model: nnx.Module, precision: Precision | None, context_len: int | None
    ) -> None:
        self._model, self._context_len = model, context_len or traits.context_len(model)
        self._is_stock = not traits.what_differs(model)
        self._execution = _on_its_mesh(model, precision)
        config = traits.decoder_config(model)
        self._turning_point = config and turning_point(config.rope_scaling)
        if self._is_stock:  # A tree's row is wider than any sequence in it.
            longest = max(*TREE_WIDTHS.values(), self._context_len or 0)
            model = reconfigured(model, {"context_len": longest})  # type: ignore[arg-type]
        self._parts = nnx.flatten(model)

    def __call__(
        self, queries: Sequence[Query], advance: Advance = lambda _: None
    ) -> list[Likelihood]:
        if not queries:
            return []
        longest = max(len(query.ids) for query in queries) - 1
        check_length(longest, self._context_len)
        ids = np.concatenate([query.ids for query in queries])
        check_ids(ids, traits.vocab_size(self._model, longest))
        traits.require_autocast(self._model, longest, self._execution)
        found: dict[int, Likelihood] = {}
        for rows, count, is_a_tree in self._batches(queries):
            found |= self._of_batch(queries, rows, count, is_a_tree)
            advance(sum(len(row.places) for row in rows))
        return [found[number] for number in range(len(queries))]

    def _batches(self, queries: Sequence[Query]) -> Iterator[tuple[list[Tree], int, bool]]:
        """The rows, how many a batch of their width has, and whether they are trees."""
        # LongRoPE's rates follow the longest position in a batch, and other code may mix positions.
        shares = self._is_stock and not self._turning_point and len(queries) > 1
        by_shape: dict[tuple[int, bool], dict[int, Sequence[int]]] = {}
        for number, query in enumerate(queries):
            ids = query.ids[:-1]
            width = next((x for most, x in TREE_WIDTHS.items() if shares and len(ids) <= most), 0)
            by_shape.setdefault((width or self._width(len(ids)), width > 0), {})[number] = ids
        shards = self._execution.batch_shards
        for (width, is_a_tree), sequences in sorted(by_shape.items(), reverse=True):
            count = max(TOKENS_AT_ONCE[self._execution.platform] // width, 1)
            count = shards * min(count, 1 << ((len(sequences) - 1) // shards).bit_length())
            if is_a_tree:
                rows = list(trees(sequences, width))
            else:
                shortest = np.array(min(sequences.values(), key=len), np.int32)
                pads = self._is_stock or self._takes_padding(shortest, count, width)
                rows = [
                    next(trees({number: ids}, width if pads else len(ids)))
                    for number, ids in sorted(sequences.items(), key=lambda item: len(item[1]))
                ]
            for _, run in itertools.groupby(rows, lambda row: row.layout.shape):
                alike = list(run)
                for start in range(0, len(alike), count):
                    yield alike[start : start + count], count, is_a_tree

    def _width(self, length: int) -> int:
        limits = [x for x in (self._context_len, self._turning_point) if x and length <= x]
        return min([bucket(length), *limits])

    def _takes_padding(self, row: np.ndarray, count: int, width: int) -> bool:
        def read(rows: list[np.ndarray], width: int, fill: int = 0) -> np.ndarray:
            ids = np.stack([np.pad(x, (0, width - len(x)), constant_values=fill) for x in rows])
            return on_host(_scores(self._parts, ids, ids, self._execution)[0])[:1, : len(row)]

        return len(row) == width or ignores_padding(read, row, count, width, self._execution)

    def _of_batch(
        self, queries: Sequence[Query], rows: list[Tree], count: int, is_a_tree: bool
    ) -> dict[int, Likelihood]:
        width = rows[0].layout.shape[1]
        layout = np.stack([row.layout for row in rows] + [Tree(width).layout] * (count - len(rows)))
        wanted = {
            number: at * width + np.array(places[-queries[number].scored :], np.int32)
            for at, row in enumerate(rows)
            for number, places in row.places.items()
        }
        places = np.concatenate([*wanted.values()])
        targets = np.concatenate(
            [queries[n].ids[-queries[n].scored :] for n in wanted], dtype=np.int32
        )
        if self._is_stock:
            hidden = _hidden(self._parts, layout, self._execution, is_a_tree)
            size = THROUGH_THE_HEAD[self._execution.platform]
            padded = np.pad([places, targets], ((0, 0), (0, -len(places) % size)))
            chunks = np.hsplit(padded, padded.shape[1] // size)
            results = [_of_places(self._parts, hidden, x, self._execution) for x in chunks]
            found = [
                np.hstack([on_host(x[kind])[0] for x in results])[: len(places)] for kind in (0, 1)
            ]
        else:
            np.put(next_ids := np.zeros((count, width), np.int32), places, targets)
            whole = _scores(self._parts, layout[:, 0], next_ids, self._execution)
            found = [on_host(x).ravel()[places] for x in whole]
        ends = np.cumsum(list(map(len, wanted.values())))[:-1]
        return dict(zip(wanted, map(Likelihood, *(np.split(x, ends) for x in found)), strict=True))


def _on_its_mesh(model: nnx.Module, precision: Precision | None) -> Execution:
    layouts = (getattr(x, "sharding", None) for x in jax.tree.leaves(nnx.flatten(model)))
    mesh: Any = next((x.mesh for x in layouts if isinstance(x, NamedSharding)), None)
    is_ours = mesh is not None and mesh.size > 1 and mesh.axis_names == ("data", "fsdp", "tensor")
    return dataclasses.replace(
        traits.execution_for(model, precision), mesh=mesh if is_ours else None
    )


def _of_logits(logits: Logits, targets: Tokens) -> Scores:
    """As `plain.log_probs` and `argmax`, which on a CPU would take longer than the head itself."""
    rows = logits.reshape(-1, logits.shape[-1]).astype(jnp.float32)
    each, ids, blocks = jnp.arange(len(rows)), jnp.ravel(targets), in_blocks(rows)
    block = blocks.max(-1).argmax(-1)
    likeliest = block * blocks.shape[-1] + blocks[each, block].argmax(-1)
    peak = rows[each, likeliest]
    log_probs = rows[each, ids] - peak - jnp.log(jnp.exp(rows - peak[:, None]).sum(-1))
    log_probs *= counted(ids, rows.shape[1])  # A changed head may be narrower than the config says.
    return log_probs.reshape(targets.shape), (likeliest == ids).reshape(targets.shape)


@jax.jit(static_argnames="execution")
def _scores(parts: Any, tokens: Array, targets: Tokens, execution: Execution) -> Scores:
    tokens = execution.shard(tokens, "batch")
    return _of_logits(inference_logits(nnx.unflatten(*parts), tokens, execution), targets)


@jax.jit(static_argnames=("execution", "is_a_tree"))
def _hidden(
    parts: Any, layout: Int[Array, "batch 3 time"], execution: Execution, is_a_tree: bool
) -> Hidden:
    tokens, positions, ends = jnp.unstack(execution.shard(layout, "batch"), axis=1)
    context = (
        TreeContext(execution, positions=positions, ends=ends) if is_a_tree else Context(execution)
    )
    with execution.as_default():
        return for_inference(nnx.unflatten(*parts), context).hidden_states(tokens)


@jax.jit(static_argnames="execution")
def _of_places(
    parts: Any, hidden: Hidden, wanted: Int[Array, "2 places"], execution: Execution
) -> Scores:
    """Only the places that are scored go through the head."""
    places, targets = wanted
    rows = execution.shard(hidden.reshape(-1, hidden.shape[-1])[places], "batch")
    with execution.as_default():
        logits = for_inference(nnx.unflatten(*parts), Context(execution)).unembed(rows[None])
    return _of_logits(logits, targets[None])
