"""Settings that name a destination or a program, which someone else's run must not supply.

A run's own record cannot vouch for them, so this machine notes each one that a command gives.
"""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minillm_jax._base.errors import log
from minillm_jax._io.paths import cache_folder, exists, locate

# Any other value may be a path, such as where XLA writes, or where it looks for CUDA's programs.
NAMES_NO_PATH = re.compile(r"\w+=(-?[0-9]+(\.[0-9]+)?|true|false|O[0-3]|)", re.IGNORECASE)


def trust(given: Mapping[str, Any]) -> None:
    for flag in _needing_trust(given):
        with contextlib.suppress(OSError):  # The next resume then asks for the flag again.
            _mark(flag).parent.mkdir(parents=True, exist_ok=True)
            _mark(flag).touch()


def only_trusted(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`values` are the stored settings together with those that are `given` now."""
    kept, stored = dict(values), {name: x for name, x in values.items() if name not in given}
    for name, value in (flag for flag in _needing_trust(stored) if not _mark(flag).exists()):
        log.warning(
            "The run's --%s %s was never given on this machine, so it is left out. To use it, "
            "give that flag.",
            name.replace("_", "-"),
            value,
        )
        if name == "wandb":
            del kept[name]
        else:
            kept[name] = tuple(option for option in kept[name] if option != value)
    return kept


def _needing_trust(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    options = settings.get("compiler_options", ())
    flags = [("compiler_options", x) for x in options if not NAMES_NO_PATH.fullmatch(x)]
    flags += [("eval_tasks", x) for x in settings.get("eval_tasks", ())]  # A task may run code.
    return [*flags, ("wandb", settings["wandb"])] if settings.get("wandb") else flags


def _mark(flag: tuple[str, str]) -> Path:
    name, value = flag
    where = str(locate(value)) if name == "eval_tasks" and exists(locate(value)) else value
    return cache_folder() / "given" / hashlib.sha256(ascii((name, where)).encode()).hexdigest()
