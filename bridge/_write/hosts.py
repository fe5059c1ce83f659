"""Writing from a script that runs on several hosts: the first one writes, and the others wait.

They meet at JAX's coordinator, where a wait can end. One in a collective could last forever.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax._src.distributed import global_state

from minillm_jax._base.errors import InputError, cause_of, require
from minillm_jax._base.limits import require_on_host
from minillm_jax._io.paths import PathLike
from minillm_jax._ops.sharding import on_host, spans_hosts

PATIENCE_MS, A_DAY_MS = 120_000, 86_400_000
ALONE = "Not every host came to write {}; make the same call, with the same path, on each of them."

_writes: collections.Counter[str] = collections.Counter()


@contextlib.contextmanager
def on_the_first_host(path: PathLike) -> Iterator[bool]:
    """Yields whether this host is the one. The others leave once it has, and share its error."""
    if not jax.distributed.is_initialized():
        yield True
        return
    client, key = global_state.client, _next_key("write", path)
    assert client is not None
    if jax.process_index() > 0:
        yield False
        with _within_patience(path):
            client.blocking_key_value_get(f"{key}/begun", PATIENCE_MS)
        failure = client.blocking_key_value_get(f"{key}/ended", A_DAY_MS)
        require(failure == "-", f"The first host could not write {path}: {failure}")
        return
    client.key_value_set(f"{key}/begun", "-")
    try:
        yield True
    except BaseException as error:
        client.key_value_set(f"{key}/ended", cause_of(error))
        raise
    client.key_value_set(f"{key}/ended", "-")


def gathered(model: nnx.Module, path: PathLike) -> Any:
    """On the first host, a copy with every array whole. It is of no use on the others."""
    if not (jax.distributed.is_initialized() and isinstance(model, nnx.Module)):
        return model
    parts = nnx.flatten(model)
    if not (split := [x for x in jax.tree.leaves(parts) if spans_hosts(x)]):
        return model
    assert global_state.client is not None
    with _within_patience(path):
        global_state.client.wait_at_barrier(_next_key("gather", path), PATIENCE_MS)
    remedy = "export the run with `minillm convert`, which holds one tensor at a time"
    require_on_host(sum(x.nbytes for x in split), "Saving this model from a script", remedy)

    def whole(array: Any) -> Any:
        values = on_host(array) if spans_hosts(array) else array
        return values if jax.process_index() == 0 else array

    return nnx.unflatten(*jax.tree.map(whole, parts))


def _next_key(purpose: str, path: PathLike) -> str:
    _writes[name := f"minillm/{purpose}/{str(path)!a}"] += 1
    return f"{name}/{_writes[name]}"


@contextlib.contextmanager
def _within_patience(path: PathLike) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise InputError(ALONE.format(path)) from None
