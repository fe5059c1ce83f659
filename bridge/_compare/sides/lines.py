"""The line of the caller's code that an operation comes from."""

import functools
import importlib.util
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "haiku", "torch", "numpy", "einops", "jaxtyping")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def call_users_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Marks the stack: the frames outside this one are not the model's."""
    return function(*args, **kwargs)


def source_line(frames: Iterable[Frame]) -> str | None:
    """`file.py:123`, from frames that run innermost first.

    A model made of a library's layers alone has no line of its own, and gets the layer's.
    """
    layer = None
    for frame in frames:
        if frame.function == call_users_code.__name__:
            break
        if not _is_library(frame.file):
            return written(frame.file, frame.line)
        if frame.function in ("forward", "__call__") and {"nn", "linen"} & {*frame.file.split("/")}:
            layer = layer or frame
    return layer and written(layer.file, layer.line)


def written(file: str, line: int) -> str:
    return f"{file.removeprefix(f'{Path.cwd()}/')}:{line}"


@functools.cache
def _is_library(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file
    return standard or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, LIBRARIES))
    folders = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    return ("<frozen", *(f"{folder}/" for folder in (*folders, Path(__file__).parents[1])))
