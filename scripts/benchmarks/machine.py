"""What this machine is, and the most that it was seen to do."""

import functools
import itertools
import os
from typing import NamedTuple

from scripts.benchmarks.race import alone, timed

# Dense bfloat16 FLOP/s as their makers state it, by a part of the name that JAX reports.
STATED_PEAKS = {
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6": 918e12,
}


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
        return next((self.devices * x for key, x in STATED_PEAKS.items() if key in self.name), None)

    def __str__(self) -> str:
        rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {of}" for of, rate in self.flops.items())
        return f"{self.devices} x {self.name}: {rates}, {self.bandwidth / 1e9:,.0f} GB/s"


@functools.cache
def machine() -> Machine:
    return alone(_measure)


def _measure() -> Machine:
    import jax
    import jax.numpy as jnp

    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    size, rows = (1536, 2**18) if on_cpu else (8192, 2**20)
    multiply = jax.jit(
        lambda a, b: jnp.matmul(a, b, precision="highest", preferred_element_type=jnp.float32)
    )

    def best_seconds(left: jax.Array, right: jax.Array) -> float:
        times = timed(lambda: multiply(left, right).block_until_ready(), 20)()
        return min(after - before for before, after in itertools.pairwise(times))

    square = jax.random.normal(jax.random.key(0), (size, size))
    flops = {
        dtype: 2 * size**3 * jax.device_count() / best_seconds(*[square.astype(dtype)] * 2)
        for dtype in ("float32", "bfloat16")
    }
    matrix = jnp.ones((rows, 1024))  # Far larger than any cache.
    bandwidth = matrix.nbytes / best_seconds(matrix, matrix[0])
    name = f"CPU with {os.cpu_count()} cores" if on_cpu else device.device_kind
    return Machine(device.platform, name, jax.device_count(), flops, bandwidth)
