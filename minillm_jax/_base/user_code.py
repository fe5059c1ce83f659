"""What `FILE.py:NAME` names. Code is only ever run from where a flag points, never from a run."""

import contextlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from minillm_jax._base.errors import InputError, require

_OURS = [Path(__file__).parents[2] / package for package in ("minillm_jax", "bridge")]
_LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
NOT_THEIRS = tuple(f"{folder}/" for folder in (*_OURS, *_LIBRARIES))


def named_object(address: str, flag: str) -> Any:
    return named_objects({flag: address})[flag]


def named_objects(addresses: Mapping[str, str]) -> dict[str, Any]:
    """By flag. A file runs once, even if another imports it, or its random weights would differ."""
    found, earlier = {}, dict(sys.modules)
    with contextlib.ExitStack() as aliases:
        for flag, address in addresses.items():
            file, _, name = address.rpartition(":")
            require(file.endswith(".py") and name, f"Write {flag} as FILE.py:NAME, not {address}.")
            path = Path(file).expanduser().resolve()
            require(path.is_file(), f"There is no Python file at {file}; check the path.")
            new = (code for key, code in [*sys.modules.items()] if earlier.get(key) is not code)
            code = next((one for one in new if _file_of(one) == str(path)), None)
            code = code or _run(path, flag, address)
            if addresses.keys() != {flag} and path.stem not in sys.modules:
                sys.modules[path.stem] = code
                aliases.callback(sys.modules.pop, path.stem, None)
            require(
                hasattr(code, name), f"{file} defines no {name}; name a module, class or function."
            )
            found[flag] = getattr(code, name)
    return found


def _file_of(code: object) -> str | None:
    """Not through `getattr`, on which a lazy module would import its parts."""
    return inspect.getattr_static(code, "__file__", None)


def _run(path: Path, flag: str, address: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"users{flag.replace('-', '_')}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = code = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # As when the file is run.
    with building(address):
        spec.loader.exec_module(code)
    return code


@contextlib.contextmanager
def building(address: str) -> Iterator[None]:
    """Keeps what the code prints out of the command's output, and names it if it fails."""
    with contextlib.redirect_stdout(sys.stderr), failing_as(f"{address} could not be built"):
        yield


@contextlib.contextmanager
def failing_as(words: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(f"{words} ({described(error)}).") from error


def described(error: BaseException) -> str:
    """With the line of the user's code that it came from."""
    place = users_line(error)
    return f"{type(error).__name__}{f' at {place}' if place else ''}: {error}"


def users_line(error: BaseException) -> str | None:
    """The innermost that is neither ours nor a library's."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    frames = reversed(traceback.extract_tb(error.__traceback__))
    own = (
        x for x in frames if Path(x.filename).is_file() and not x.filename.startswith(NOT_THEIRS)
    )
    return next((f"{frame.filename}, line {frame.lineno}" for frame in own), None)


def required_arguments(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
