"""What the commands share: parsing, the compilation cache and output."""

import contextlib
import dataclasses
import functools
import inspect
import io
import itertools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from bridge._hints import Hints
from minillm_jax._base.errors import require
from minillm_jax._base.terminal import echo
from minillm_jax._io.paths import cache_folder
from minillm_jax._train.settings.config import HostConfig
from minillm_jax._train.settings.parse import LISTS as TRAINS_LISTS

T = TypeVar("T")

HintFlags = Annotated[Hints, tyro.conf.arg(name="")]
NO_HINTS = Hints()
HostFlags = Annotated[HostConfig, tyro.conf.arg(name="")]
ONE_HOST = HostConfig()
STYLE = (
    tyro.conf.DisallowNone,
    tyro.conf.OmitArgPrefixes,
    tyro.conf.PositionalMetavarFromFieldName,
)
LISTS = (*TRAINS_LISTS, "rope_scaling", "eos_id", "stop", "ignore_keys", "tasks", "metrics")


def parse(command: Callable[..., T], name: str, arguments: Sequence[str]) -> T:
    """Call `command` with the flags that its signature and docstring describe."""
    own = list(itertools.takewhile("--".__ne__, arguments))
    for flag in LISTS:  # Of a list given twice, the parser would keep the last.
        require(
            flags_in(own).count(flag) < 2,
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


def on_every_host(command: Callable[..., None]) -> Callable[..., None]:
    """For a command with `HostFlags` as `host`. It joins the other hosts, and one prints."""

    @functools.wraps(command)
    def joined(*arguments: Any, host: HostConfig = ONE_HOST, **flags: Any) -> None:
        from minillm_jax._train import cluster, hosts

        use_compilation_cache()
        # Opening a model or some data may fail on one host alone.
        with cluster.leaving_together(is_shared=lambda error: False):
            cluster.join_hosts(**vars(host))
            cluster.compile_alike()
            hosts.require_same(repr((arguments, flags)), "arguments")
            with contextlib.redirect_stdout(sys.stdout if hosts.is_first() else io.StringIO()):
                command(*arguments, **flags)

    return joined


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
