"""The tokenizer's files that a live module came with. They are part of it, so copies have them."""

import hashlib
from dataclasses import dataclass, field
from typing import TypeVar

from flax import nnx

from minillm_jax._data.text.tokenizer import Sidecars
from minillm_jax._model.decoder import Decoder

M = TypeVar("M", bound=nnx.Module)
ATTRIBUTE = "_minillm_sidecars"


@dataclass(frozen=True)
class Attached:
    """A static attribute. It compares by a digest, so that no call of `jit` compares megabytes."""

    digest: str
    files: Sidecars = field(compare=False, repr=False)


def sidecars_of(module: nnx.Module) -> Sidecars | None:
    """Its own, or those of a model that it wraps. None if neither was loaded or trained here."""
    parts = (module, *(part for _, part in nnx.iter_modules(module)))
    return next((vars(x)[ATTRIBUTE].files for x in parts if ATTRIBUTE in vars(x)), None)


def with_sidecars(module: M, files: Sidecars) -> M:
    """Attaches them in place of any that it has. Give it a module that is not the user's own."""
    for _, part in nnx.iter_modules(module):
        vars(part).pop(ATTRIBUTE, None)
    if files or not isinstance(module, Decoder):  # A decoder's weights tell whether it has trained.
        digests = sorted((name, hashlib.sha256(data).hexdigest()) for name, data in files.items())
        vars(module)[ATTRIBUTE] = Attached(str(digests), files)
    return module
