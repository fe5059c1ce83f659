"""What this machine is, and the most that it was seen to do."""

import functools
import itertools
import re
import time
from pathlib import Path
from typing import NamedTuple

from minillm_jax._base.hardware import cores, stated_rates
from scripts.benchmarks.race import alone, timed


class Machine(NamedTuple):
    platform: str
    name: str
    devices: int
    flops: dict[str, float]
    """Of large matmuls on all devices, by their inputs' dtype."""
    bandwidth: float
    """Bytes a second that one device reads."""

    @property
    def stated_peak(self) -> float | None:
        return self.devices * rates.flops if (rates := stated_rates(self.name)) else None

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {of}" for of, rate in self.flops.items())
        return f"{self.devices} x {self.name}: {rates}, {self.bandwidth / 1e9:,.0f} GB/s"


@functools.cache
def machine() -> Machine:
    return alone(measure)


def cpu_name() -> str:
    """With the family and the model, since a virtual machine may give only the maker's name."""
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    flags = facts.get("flags", "").split()
    vectors = ", ".join(x for x in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if x in flags)
    model = f"family {facts.get('cpu family')}, model {facts.get('model')}; {vectors}"
    return f"{facts.get('model name', 'CPU')} ({model}) with {cores()} cores"


def measure(seconds: float = 4) -> Machine:
    import jax
    import jax.numpy as jnp

    from minillm_jax._train.cluster import require_one_host

    require_one_host("This script")
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    size, rows = (1536, 2**18) if on_cpu else (8192, 2**20)
    multiply = jax.jit(
        lambda a, b: jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
    )

    def best_seconds(left: jax.Array, right: jax.Array) -> float:
        """Over several seconds, since a shared host can run at half its speed for a moment."""
        lap, times = timed(lambda: multiply(left, right).block_until_ready(), 20), []
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            times += [after - before for before, after in itertools.pairwise(lap())]
        return min(times)

    square = jax.random.normal(jax.random.key(0), (size, size))
    flops = {
        dtype: 2 * size**3 * jax.device_count() / best_seconds(*[square.astype(dtype)] * 2)
        for dtype in ("float32", "bfloat16")
    }
    matrix = jnp.ones((rows, 1024))  # Far larger than any cache.
    bandwidth = matrix.nbytes / best_seconds(matrix, matrix[0])
    name = cpu_name() if on_cpu else device.device_kind
    return Machine(device.platform, name, jax.device_count(), flops, bandwidth)
