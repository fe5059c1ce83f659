"""What the commands share: parsing, the compilation cache and output."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from bridge._hints import Hints
from minillm_jax._base.errors import require
from minillm_jax._base.terminal import echo
from minillm_jax._io.paths import cache_folder
from minillm_jax._train.settings.parse import LISTS as TRAINS_LISTS

T = TypeVar("T")

HintFlags = Annotated[Hints, tyro.conf.arg(name="")]
NO_HINTS = Hints()
STYLE = (
    tyro.conf.DisallowNone,
    tyro.conf.OmitArgPrefixes,
    tyro.conf.PositionalMetavarFromFieldName,
)
LISTS = (*TRAINS_LISTS, "rope_scaling", "eos_id", "stop", "ignore_keys")


def parse(command: Callable[..., T], name: str, arguments: Sequence[str]) -> T:
    """Call `command` with the flags that its signature and docstring describe."""
    for flag in LISTS:  # Of a list given twice, the parser would keep the last.
        require(
            flags_in(arguments).count(flag) < 2,
            f"--{flag.replace('_', '-')} is given twice; give it once, followed by all its values.",
        )
    # The parser would keep the line breaks within each argument's description.
    command.__doc__ = (inspect.getdoc(command) or "").replace("\n" + 8 * " ", " ")
    return tyro.cli(command, prog=f"minillm {name}", args=arguments, config=STYLE)


def typed(parsed: object, arguments: Sequence[str]) -> dict[str, Any]:
    """The parsed settings whose flags were given, even with their default values."""
    flags, given = set(flags_in(arguments)), dict[str, Any]()
    for name, value in vars(parsed).items():
        if dataclasses.is_dataclass(value):
            given |= typed(value, arguments)
        elif flags & {name, f"no_{name}"}:
            given[name] = value
    return given


def flags_in(arguments: Sequence[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in arguments if word[:2] == "--"]


def use_compilation_cache() -> None:
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))


def show(values: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(values))
        return
    width = max(map(len, values))
    for name, value in values.items():
        if isinstance(value, Mapping):
            value = ", ".join(f"{key} {item}" for key, item in value.items())
        elif isinstance(value, float | int) and not isinstance(value, bool):
            value = f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
        echo(f"{name:<{width}}  {'none' if value is None else value}")
