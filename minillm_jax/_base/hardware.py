"""What the hardware has, and what the makers of accelerators state about them."""

import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple


class Rates(NamedTuple):
    flops: float
    """A second, in dense matmuls of 16-bit numbers."""
    bandwidth: float
    """Bytes a second, to and from the device's memory."""


# By a pattern for the name that JAX reports. The first that matches counts.
RATES = {
    "H100 PCIe": Rates(756e12, 2.04e12),
    "H100 NVL": Rates(835e12, 3.9e12),
    "H100": Rates(989e12, 3.35e12),
    "H200 NVL": Rates(835e12, 4.8e12),
    "H200": Rates(989e12, 4.8e12),
    "A100.*40GB": Rates(312e12, 1.555e12),
    "A100.*PCIe": Rates(312e12, 1.935e12),
    "A100": Rates(312e12, 2.039e12),
    "GB[23]00": Rates(2500e12, 8e12),
    "B[23]00": Rates(2250e12, 7.7e12),
    "RTX A6000": Rates(155e12, 0.768e12),
    "RTX PRO 6000 Blackwell (Server|Workstation)": Rates(500e12, 1.6e12),
    "V100-SXM2": Rates(125e12, 0.9e12),
    "P100-SXM2": Rates(21.2e12, 0.732e12),
    "TPU v4$": Rates(275e12, 1.2e12),
    "TPU v5( lite|e)": Rates(197e12, 0.819e12),
    "TPU v5p?": Rates(459e12, 2.765e12),
    "TPU v6( lite|e)": Rates(918e12, 1.64e12),
    "TPU7x": Rates(1155e12, 3.7e12),  # Each of a chip's two cores is a device.
}


def cores() -> int:
    """The cores that this process may use, as under Slurm."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def has_amx() -> bool:
    """Whether the CPU has Intel's unit for bfloat16 matrices."""
    facts = Path("/proc/cpuinfo")
    return facts.exists() and "amx_bf16" in facts.read_text()


def stated_rates(device_kind: str) -> Rates | None:
    if "MIG" in device_kind:  # A part of a card.
        return None
    return next((x for name, x in RATES.items() if re.search(rf"\b{name}\b", device_kind)), None)


def compute_capability(device: Any) -> float | None:
    """An NVIDIA GPU's compute capability. Other makers' GPUs answer with a name, such as gfx942."""
    number = re.match(r"\d+\.\d+", str(getattr(device, "compute_capability", "")))
    return float(number[0]) if number else None


def lacks_bfloat16(device: Any) -> bool:
    """Whether it would round to bfloat16 and still compute at float32's speed."""
    return device.platform == "cpu" or (compute_capability(device) or 8) < 8
