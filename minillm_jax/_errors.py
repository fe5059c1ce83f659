"""How the project tells its user that something is wrong, or worth knowing."""

import difflib
import importlib
import logging
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")

# Notices are warnings, so Python shows them with no set-up. Progress lines are info.
log = logging.getLogger("minillm")


class InputError(ValueError):
    """Something the caller gave cannot be used. The message names the cause and the remedy."""


class CheckFailed(RuntimeError):
    """The input was usable, but the result is not good: a run diverged, or a model differs."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module} ({error}). Install minillm-jax with its `{extra}` extra: "
            f"pip install '.[{extra}]' in its folder."
        ) from None


def require_known(names: Iterable[str], known: Collection[str], where: object) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(f"{where}: there is no setting {name!r}. Did you mean {nearest!r}?")


def validated(kind: type[T], values: Mapping[str, Any], where: object) -> T:
    """Build a dataclass from values that a file supplied, checking their types."""
    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        raise InputError(f"{where}: {'; '.join(map(_explain, error.errors()))}") from None


def _explain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name} is {problem['input']!r} ({problem['msg'].lower()})"
