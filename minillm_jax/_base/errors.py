"""How the project tells its user that something is wrong, or worth knowing."""

import contextlib
import difflib
import functools
import importlib
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")

# Notices are warnings, so Python shows them with no set-up. Progress lines are info.
log = logging.getLogger("minillm")


def printable(text: str, keep: str = "") -> str:
    """With control characters spelt out, so that data cannot steer a terminal."""
    return "".join(x if x.isprintable() or x in keep else ascii(x)[1:-1] for x in text)


def _escaped(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage(), keep="\n"), None
    return True


log.addFilter(_escaped)


class _Printable(Exception):
    def __str__(self) -> str:
        return printable(super().__str__(), keep="\n")


class InputError(_Printable, ValueError):
    """Something the caller gave cannot be used. The message names the cause and the remedy."""


class CheckFailed(_Printable, RuntimeError):
    """The input was usable, but the result is not good: a run diverged, or a model differs."""

    report: Any = None
    """From `bridge.match`, the check that failed."""
    mapping: Any = None
    """From `bridge.match`, as much of the mapping as was found."""


class HostFault(InputError):
    """This host could not read or write, and the others may not know."""


def is_storage_fault(error: BaseException) -> bool:
    """A bucket's clients raise errors of their own, which are no `OSError`."""
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or library in ("gcsfs", "google", "aiohttp", "fsspec")


def cause_of(error: BaseException) -> str:
    """In one line. TensorStore appends pages of specs and source locations, in square brackets."""
    if number := re.search(r"(?:OS error |os_error_code=')([0-9]+)", str(error)):
        return os.strerror(int(number[1]))
    cause = re.split(r" \[(?:source locations|tensorstore_spec|\w+=')", str(error))[0]
    cause = " ".join(cause.split()) or type(error).__name__
    if re.search(r"Forbidden|Anonymous|UNAUTHENTICATED|Credentials|(, |code: )40[13]\b", cause):
        cause += "; check your rights to the bucket, and `gcloud auth application-default login`"
    return cause


def explained(error: Exception) -> str | None:
    """A sentence for a fault of the input or of the machine. None for a fault of ours."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        remedy = getattr(error, "__notes__", ["Choose smaller sizes."])[-1]
        return f"There is not enough memory ({cause_of(error)[:300]}). {remedy}"
    return cause_of(error) if is_storage_fault(error) else None


@contextlib.contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TensorStore reports everything as a ValueError.
        if isinstance(error, InputError) or not (
            type(error) is ValueError or is_storage_fault(error)
        ):
            raise
        raise HostFault(
            f"{what} could not be written ({cause_of(error)}). What was saved before is whole; "
            "mend the cause, and run the same command again."
        ) from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def some_of(names: Collection[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return printable(", ".join(list(names)[:most])) + more


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module} ({error}). Install minillm-jax with its `{extra}` extra: "
            f"pip install '.[{extra}]' in its folder."
        ) from None


def require_known(
    names: Iterable[str], known: Collection[str], where: object, noun: str = "setting"
) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(f"{where}: there is no {noun} {name!r}. Did you mean {nearest!r}?")


def validated(kind: type[T], values: Mapping[str, Any], where: object) -> T:
    """Build a dataclass from values that a file supplied, checking their types."""
    try:
        return _adapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        raise InputError(f"{where}: {'; '.join(map(_explain, error.errors()))}") from None


_adapter: Any = functools.cache(pydantic.TypeAdapter)


def _explain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name} is {problem['input']!r} ({problem['msg'].lower()})"
