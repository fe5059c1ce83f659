"""Sequences that begin alike, laid out in one row so that what they share is computed once.

A benchmark's choices share their question, and its questions their solved examples. In the row each
token is followed by all that continues it, so it is seen by exactly the tokens up to its `end`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from os.path import commonprefix

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from minillm_jax._model.context import UNSET, Context
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.plain import Keys, Queries, masked_attention
from minillm_jax._ops.visibility import Visibility


class Tree:
    def __init__(self, width: int) -> None:
        self.layout = np.zeros((3, width), np.int32)
        """Each place's token, position and end. Padding sees only itself."""
        self.layout[2] = np.arange(width) + 1
        self.places: dict[int, list[int]] = {}
        """Where the tokens of each sequence are, by its number."""
        self._filled, self._last, self._path = 0, list[int](), list[int]()

    def add(self, number: int, ids: list[int]) -> bool:
        """Whether there was room. Sequences that come in sorted order share the most."""
        shared = len(commonprefix([self._last, ids]))
        start, end = self._filled, self._filled + len(ids) - shared
        if end > self.layout.shape[1]:
            return False
        self._path = [*self._path[:shared], *range(start, end)]
        self.layout[:2, start:end] = ids[shared:], range(shared, len(ids))
        self.layout[2, self._path] = end
        self._filled, self._last, self.places[number] = end, ids, self._path
        return True


def trees(sequences: dict[int, Sequence[int]], width: int) -> Iterator[Tree]:
    """As few rows as hold the sequences in sorted order. None may be longer than the `width`."""
    tree = Tree(width)
    for ids, number in sorted((list(ids), number) for number, ids in sequences.items()):
        if not tree.add(number, ids):
            yield tree
            (tree := Tree(width)).add(number, ids)
    yield tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class TreeContext(Context):
    ends: Int[Array, "batch time"] = UNSET

    def _attention(
        self, q: Queries, k: Keys, v: Keys, visible: Visibility, dropout: Dropout
    ) -> Queries:
        reader, place = jnp.arange(q.shape[1])[None, :, None], jnp.arange(q.shape[1])[None, None]
        continues = (place <= reader) & (reader < self.ends[:, None])
        mask = continues & visible.in_reach(self.positions[:, :, None], self.positions[:, None])
        return masked_attention(q, k, v, mask, visible.cap, dropout, self.execution)
