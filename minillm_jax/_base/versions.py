"""The version of this project, and of the libraries that decide its numbers."""

import functools
import platform
from importlib import metadata

__version__ = "0.2.0"
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")


@functools.cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in LIBRARIES}
    return {"minillm-jax": __version__, "python": platform.python_version()} | libraries
