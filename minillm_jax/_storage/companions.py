"""Which tokenizer a live module came with.

It is kept off the module, where its megabytes would become part of every jit's cache key.
"""

import weakref
from typing import TypeVar

from flax import nnx

from minillm_jax._data.tokenizer import Companions

M = TypeVar("M", bound=nnx.Module)

_BY_IDENTITY: dict[int, Companions] = {}  # A module that is a dataclass cannot be hashed.


def companions_of(module: nnx.Module) -> Companions | None:
    """Its own, or those of a model that it wraps. None if neither was loaded or trained here."""
    if id(module) in _BY_IDENTITY:
        return _BY_IDENTITY[id(module)]
    parts = (id(part) for _, part in nnx.iter_modules(module))
    return next((_BY_IDENTITY[part] for part in parts if part in _BY_IDENTITY), None)


def with_companions(module: M, companions: Companions) -> M:
    _BY_IDENTITY[id(module)] = companions
    weakref.finalize(module, _BY_IDENTITY.pop, id(module), None)
    return module
