"""Files from `torch.save`, and tensors to and from PyTorch.

Every class or function that a file names, beyond PyTorch's own allow-list, is replaced by a
stand-in that only remembers its arguments. So configs are read as data, and nothing is run.
"""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bridge._files.safetensors import usable_dtype
from minillm_jax._base.errors import InputError, import_extra, require
from minillm_jax._checkpoint.lazy_array import LazyArray
from minillm_jax._io.documents import DEEPEST

if TYPE_CHECKING:
    import torch

# Stand-ins would make these harmless too, but no checkpoint has an honest reason to name them.
RUNS_CODE = re.compile(r"(os|posix|nt|sys|subprocess)\..*|builtins\.(eval|exec|open|__import__)")
UNKNOWN_GLOBAL = re.compile(r"GLOBAL (\S+) (was not an allowed|whose module)")
LARGEST_SHARED, LEFT_OUT = 10_000, "(too large to read)"
# PyTorch fills only true dicts and lists. AttributeDict is Lightning's.
CONTAINERS: dict[str, Callable[..., Any]] = {
    "AttributeDict": dict,
    "defaultdict": lambda *_: {},
    "deque": lambda *_: [],
}


def import_torch(purpose: str) -> ModuleType:
    return import_extra("torch", "torch", purpose)


class StandIn:
    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_pickle(path: Path) -> Any:
    """Its content as dicts, lists, numbers and tensors, which are mapped and not yet read."""
    torch = import_torch(f"Reading {path}")
    stand_ins: dict[str, Callable[..., Any]] = {}
    while True:
        try:
            with torch.serialization.safe_globals(
                [(kind, name) for name, kind in stand_ins.items()]
            ):
                content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                return _plain(content, {}, 0).value
        except pickle.UnpicklingError as error:
            unknown = UNKNOWN_GLOBAL.search(str(error))
            name = unknown[1] if unknown else ""
            name = name if "." in name else f"builtins.{name}"  # PyTorch leaves that module out.
            if unknown is None or name in stand_ins:
                raise InputError(
                    f"{path} is not a PyTorch checkpoint that can be read safely; save a dict of "
                    "tensors, numbers and plain configs with torch.save."
                ) from None
        except Exception as error:  # A damaged pickle can raise nearly anything.
            cause = str(error).partition(". ")[0] or type(error).__name__
            raise InputError(
                f"{path} is truncated or not a checkpoint ({cause}); copy it again."
            ) from None
        require(not RUNS_CODE.fullmatch(name), f"{path} asks to run {name}, so it was not opened.")
        container = CONTAINERS.get(name.rpartition(".")[2])
        stand_ins[name] = container or type("StandIn", (StandIn,), {"name": name})


class _Plain(NamedTuple):
    value: Any
    size: int = 1
    """In values, if its shared parts were written out."""


def _plain(value: Any, done: dict[int, tuple[Any, _Plain]], depth: int) -> _Plain:
    """A reference back to an owner becomes None. What is too large to be a setting is left out."""
    if isinstance(value, StandIn):
        content = _content(value)
    elif isinstance(value, Mapping | list | tuple):
        content = value
    else:
        return _Plain(value)
    if id(value) in done:
        plain = done[id(value)][1]
        return plain if plain.size <= LARGEST_SHARED else _Plain(LEFT_OUT)
    if depth > DEEPEST:
        return _Plain(LEFT_OUT)
    done[id(value)] = value, _Plain(None)
    if content is not value:
        plain = _plain(content, done, depth + 1)
    else:
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = {key: _plain(item, done, depth + 1) for key, item in pairs}
        values = {key: part.value for key, part in parts.items()}
        size = 1 + sum(part.size for part in parts.values())
        plain = _Plain(values if isinstance(value, Mapping) else [*values.values()], size)
    done[id(value)] = value, plain
    return plain


def _content(value: StandIn) -> Any:
    if value.name.endswith("multiarray.scalar"):
        dtype, content = value.arguments
        if re.fullmatch("[biuf][0-9]+", dtype.arguments[0]):
            return np.frombuffer(content, dtype.state[1] + dtype.arguments[0]).item()
    if value.state is None and len(value.arguments) == 1 and isinstance(value.arguments[0], str):
        return value.arguments[0]  # A member of an enum.
    # An object with __slots__ keeps its fields in the second of two dicts.
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    fields = {k: v for state in states if isinstance(state, dict) for k, v in state.items()}
    if value.name.startswith("omegaconf."):
        return fields.get("_content", fields.get("_val"))
    return fields.get("__dict__", fields)


def is_tensor(value: object) -> bool:
    return isinstance(value, import_torch("Reading tensors").Tensor)


def lazy_tensor(tensor: "torch.Tensor", name: str, where: object) -> LazyArray:
    require(not tensor.is_meta, f"{name} in {where} is on the meta device, and has no values.")
    dtype = usable_dtype(str(tensor.dtype).removeprefix("torch."), name, where)
    from bridge._files.tensors import on_host

    return LazyArray(tuple(tensor.shape), dtype, lambda: on_host(tensor))


def to_tensor(array: LazyArray) -> "torch.Tensor":
    """A copy, so that a PyTorch step cannot change the array that it came from."""
    import_torch("Making PyTorch tensors")
    from bridge._files.tensors import as_tensor

    return as_tensor(array.read())
