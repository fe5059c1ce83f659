"""What can be seen of a module without running it: the class and the settings of each part."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flax import nnx

from minillm_jax._model.config import shared_fields
from minillm_jax._model.decoder import AS_WRITTEN, Decoder, abstract_decoder
from minillm_jax._model.stock import methods_of

CLASS = "class"
"""No attribute can have this name."""


def structure_of(module: nnx.Module) -> dict[str, str]:
    """The facts of each part. For a `Decoder`, only those that differ from the stock one."""
    stock = _stock_facts(module)
    return {path: fact for path, fact in _facts(module) if stock.get(path) != fact}


def changes_since(structure: Mapping[str, str], module: nnx.Module) -> list[str]:
    """Flax's layers and ours gain settings from version to version, and that is no change."""
    stock = _stock_facts(module)
    before, now = stock | dict(structure), stock | dict(_facts(module))
    parts = nnx.iter_modules(module)
    their_own = {".".join(map(str, path)) for path, part in parts if _is_all_theirs(type(part))}

    def counts(path: str) -> bool:
        owner, _, name = path.rpartition(".")
        return (path in before and path in now) or name == CLASS or owner in their_own

    return [
        f"{path} was {before.get(path, 'absent')}, now {now.get(path, 'absent')}"
        for path in before | now
        if before.get(path) != now.get(path) and counts(path)
    ]


def arguments_of(function: Any) -> str:
    """The arguments that `functools.partial` has bound, in brackets."""
    if not isinstance(function, functools.partial):
        return ""
    return f"({_in_words([*function.args, *filter(None, [function.keywords])])})"


def _is_all_theirs(kind: type) -> bool:
    bases = set(kind.__mro__) - set(nnx.Module.__mro__)
    return not any(base.__module__.startswith(("flax.", "minillm_jax.")) for base in bases)


def _stock_facts(module: nnx.Module) -> dict[str, str]:
    is_ours = isinstance(module, Decoder)
    return dict(_facts(abstract_decoder(shared_fields(module.config)))) if is_ours else {}  # type: ignore[attr-defined]


def _facts(module: nnx.Module) -> Iterator[tuple[str, str]]:
    for path, part in nnx.iter_modules(module):
        prefix, kind = "".join(f"{name}." for name in path), type(part)
        yield prefix + CLASS, kind.__name__
        for name, value in vars(part).items():
            is_flaxs_function = callable(value) and kind.__module__.startswith("flax.")
            if not str(name).startswith("_") and not is_flaxs_function:
                yield from _setting(f"{prefix}{name}", value)
        for ours in (x for x in AS_WRITTEN if isinstance(part, x)):
            for name, method in methods_of(AS_WRITTEN[ours]).items():
                is_own = name in vars(part) or getattr(kind, name) is not method
                if not name.startswith("_") or name == "__call__":
                    yield prefix + name, "overridden" if is_own else "the stock one"


def _setting(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, nnx.Module):
        return
    if isinstance(value, float | np.floating) and float(value).is_integer():
        yield path, str(int(value))
    elif value is None or isinstance(value, int | float | str | enum.Enum | np.generic | np.dtype):
        yield path, str(value)
    elif isinstance(value, functools.partial):
        yield path, _in_words([value.func]) + arguments_of(value)
    elif isinstance(value, Mapping):
        yield path, ", ".join(sorted(f"{key}={_in_words([x])}" for key, x in value.items()))
    elif inspect.isroutine(value) or (callable(value) and hasattr(value, "__name__")):
        yield path, value.__name__
    elif isinstance(value, tuple | list):
        yield path, _in_words(value)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _setting(f"{path}.{field.name}", getattr(value, field.name, None))


def _in_words(values: Iterable[Any]) -> str:
    return ", ".join(fact for value in values for _, fact in _setting("", value))
