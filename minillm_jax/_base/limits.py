"""Sizes that cannot fit are refused before anything is allocated."""

import contextlib
import os
import re
import resource
from pathlib import Path

from minillm_jax._base.errors import require

GIB = 2**30
MOST = {
    "n_layers": 4_096,
    "n_experts": 4_096,
    "batch_size": 2**20,
    "max_new_tokens": 2**24,
    "a new tokenizer's vocab_size": 2**22,
    "train_steps": 10_000,
}
"""Far above real use. Past these, Python alone would take hours."""


def require_within(name: str, value: int) -> None:
    require(
        value <= MOST[name], f"{name} is {value:,}, past the limit of {MOST[name]:,}; lower it."
    )


def host_memory() -> int:
    """With swap, but no more than a container or `ulimit -v` allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = ["memory.max", "memory/memory.limit_in_bytes"]
    swap = re.search(r"SwapTotal:\s+(\d+)", _text("/proc/meminfo"))
    if own := re.search(r"^0::/(.+)$", _text("/proc/self/cgroup"), re.MULTILINE):
        groups += [f"{group}/memory.max" for group in (Path(own[1]), *Path(own[1]).parents)]
    limits += [
        int(x) for name in groups if (x := _text(f"/sys/fs/cgroup/{name}").strip()).isdigit()
    ]
    total, allowed = (
        min(limits) + 1024 * int(swap[1] if swap else 0),
        resource.getrlimit(resource.RLIMIT_AS)[0],
    )
    return total if allowed == resource.RLIM_INFINITY else min(total, allowed)


def require_on_host(needed: float, what: str, remedy: str) -> None:
    _require(needed, host_memory(), "this machine has", what, remedy)


def require_on_devices(needed: float, what: str, remedy: str, devices: int = 1) -> None:
    """`needed` on each of so many devices of this host. Simulated ones share its memory."""
    import jax

    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit:
        _require(needed, limit, "each device has", what, remedy)
    elif jax.default_backend() == "cpu":
        require_on_host(needed * devices, what, remedy)


def free_on_device() -> int | None:
    """On this host's fullest one, within the share that JAX takes. A CPU does not say."""
    import jax

    each = [device.memory_stats() or {} for device in jax.local_devices()]
    return min(
        (x["bytes_limit"] - x["bytes_in_use"] for x in each if x.get("bytes_limit")), default=None
    )


def _require(needed: float, there: int, whose: str, what: str, remedy: str) -> None:
    require(
        needed <= there,
        f"{what} needs at least {needed // GIB + needed % GIB / GIB:,.1f} GiB of memory, and "
        f"{whose} {there / GIB:,.1f} GiB; {remedy}.",
    )


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
