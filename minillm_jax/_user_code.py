"""What `FILE.py:NAME` names. Code is only ever run from where a flag points, never from a run."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from minillm_jax._errors import InputError, require


def named_object(address: str, flag: str) -> Any:
    file, _, name = address.rpartition(":")
    require(file.endswith(".py") and name, f"Write {flag} as FILE.py:NAME, not {address}.")
    path = Path(file).expanduser()
    require(path.is_file(), f"There is no Python file at {file}; check the path.")
    spec = importlib.util.spec_from_file_location(f"users{flag.replace('-', '_')}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = code = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As when the file is run.
    with building(address):
        spec.loader.exec_module(code)
    require(hasattr(code, name), f"{file} defines no {name}; name a module, class or function.")
    return getattr(code, name)


@contextlib.contextmanager
def building(address: str) -> Iterator[None]:
    """Keeps what the code prints out of the command's output, and names it if it fails."""
    with contextlib.redirect_stdout(sys.stderr):
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The user's own code can raise anything.
            raise InputError(
                f"{address} could not be built ({type(error).__name__}: {error})."
            ) from error


def required_arguments(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
