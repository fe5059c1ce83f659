"""NVIDIA's cards, with the figures that XLA's own descriptions of them hold."""

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
from jax._src import xla_bridge
from jax.experimental import topologies

from minillm_jax._base.errors import InputError, require
from minillm_jax._plan.cudnn import VERSION, cudnn_for

NODE = 8  # Cards.
MOST = 1024


class Card(NamedTuple):
    kind: str
    capability: str
    memory: int
    cores: int
    gigahertz: float
    gigabytes_per_s: int
    l2_mib: float
    shared_kib: int
    """For each core."""
    threads: int = 2048
    """For each core."""

    def description(self) -> str:
        """A `GpuTargetConfigProto` as text."""
        major, minor = map(int, self.capability.split("."))
        extension = "ACCELERATED_FEATURES" if major in (9, 10) else "NONE"
        fields = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "threads_per_core_limit": self.threads,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": (self.shared_kib - (major >= 8)) * 1024,
            "shared_memory_per_core": self.shared_kib * 1024,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "core_count": self.cores,
            "fpus_per_core": 64 if (major, minor) <= (8, 0) else 128,
            "clock_rate_ghz": self.gigahertz,
            "memory_bandwidth": self.gigabytes_per_s * 10**9,
            "l2_cache_size": int(self.l2_mib * 2**20),
            "device_memory_size": self.memory,
            "cuda_compute_capability": f"{{major: {major} minor: {minor} "
            f"feature_extension: {extension}}}",
        }
        device = " ".join(f"{name}: {value}" for name, value in fields.items())
        return (
            f'gpu_device_info {{{device}}} platform_name: "CUDA" '
            f"dnn_version_info {{major: {VERSION[0]} minor: {VERSION[1]}}} "
            f'device_description_str: "{self.kind}"'
        )


CARDS = {
    "v100": Card("Tesla V100-SXM2-16GB", "7.0", 16935682048, 80, 1.53, 898, 6, 96),
    "a100": Card("NVIDIA A100-SXM4-80GB", "8.0", 85100068864, 108, 1.41, 2039, 40, 164),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", "8.0", 42298834944, 108, 1.41, 1555, 40, 164),
    "a100-pcie": Card("NVIDIA A100 80GB PCIe", "8.0", 79050250240, 108, 1.1105, 2039, 40, 164),
    "a6000": Card("NVIDIA RTX A6000", "8.6", 51041271808, 84, 1.8, 768, 6, 100, 1536),
    "h100": Card("NVIDIA H100 80GB HBM3", "9.0", 84942979072, 132, 1.98, 3352, 50, 228),
    "h100-pcie": Card("NVIDIA H100 PCIe", "9.0", 84942979072, 114, 1.755, 2039, 50, 228),
    "h200": Card("NVIDIA H200", "9.0", 151397597184, 132, 1.98, 4800, 50, 228),
    "b200": Card("NVIDIA B200", "10.0", 191502876672, 148, 1.965, 7672, 126.5, 228),
    "b300": Card("NVIDIA B300", "10.3", 287416123392, 148, 2.032, 7672, 126.5, 228),
    "gb200": Card("NVIDIA GB200", "10.0", 197897617408, 152, 2.062, 7928, 129.25, 228),
    "gb300": Card("NVIDIA GB300", "10.3", 297020948480, 152, 2.07, 7928, 129.25, 228),
    "rtx6000pro": Card(
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
        "12.0",
        103079215104,
        188,
        2.6,
        1792,
        128,
        100,
        1536,
    ),
}


class Cards(NamedTuple):
    model: str
    chips: int

    @classmethod
    def parse(cls, name: str) -> "Cards | None":
        """None if it names no card."""
        match = re.fullmatch(r"(.*?)(?:-([0-9]{1,9}))?", name, re.DOTALL)
        if not match or match[1] not in CARDS:
            return None
        count = int(match[2] or 0)
        require(
            0 < count <= MOST and (count <= NODE or count % NODE == 0),
            f"There is no topology {name!r}; give the number of cards, from {match[1]}-1 to "
            f"{match[1]}-{NODE}, or a multiple of {NODE} up to {MOST:,}.",
        )
        return cls(match[1], count)

    @property
    def name(self) -> str:
        return f"{self.model}-{self.chips}"

    @property
    def nodes(self) -> int:
        return -(-self.chips // NODE)

    @property
    def kind(self) -> str:
        return CARDS[self.model].kind

    @property
    def memory(self) -> int:
        """The share that JAX takes of a card."""
        names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
        share = next(filter(None, map(os.environ.get, names)), "0.75")
        require(re.fullmatch(r"0?\.\d+|1\.?0*", share), f"{names[0]} is {share!r}; give 0.9, say.")
        return int(float(share) * CARDS[self.model].memory)

    def stand_ins(self, kernel: str) -> list[str]:
        """Where this compilation differs from one on the card."""
        untuned = "matmul kernels are not tuned, so a card may choose and fuse others"
        return [untuned] + ["cuDNN's workspace is calculated"] * (kernel == "cudnn")

    @contextlib.contextmanager
    def devices(self) -> Iterator[list[jax.Device]]:
        """Devices to compile for, on which nothing can run."""
        card, layout = CARDS[self.model], f"{self.nodes}x1x{min(self.chips, NODE)}"
        plugins = {x.name for x in importlib.metadata.entry_points(group="jax_plugins")}
        if not any("cuda" in name for name in plugins):
            raise InputError(
                "Compiling for a GPU needs XLA's CUDA plugin. Install minillm-jax with its "
                "`gpu-compiler` extra: pip install '.[gpu-compiler]' in its folder."
            )
        require(
            float(card.capability) >= 7.5 or "xla_cuda12" in plugins,
            f"CUDA 13 cannot compile for a {self.model}; install the `cuda12` extra in its place.",
        )
        found = topologies.get_topology_desc(
            "", "cuda", target_config=card.description(), topology=layout
        )
        usual = xla_bridge.canonicalize_platform  # It refuses "gpu" where no such backend runs.
        with (
            mock.patch.object(
                xla_bridge, "canonicalize_platform", lambda x: "cuda" if x == "gpu" else usual(x)
            ),
            cudnn_for(float(card.capability)),
        ):
            yield found.devices


def without_a_card(deterministic: bool) -> dict[str, bool]:
    """The compiler's options that keep it from asking a card about its libraries' kernels."""
    if deterministic and jax.__version_info__[:2] == (0, 11):  # It would list cuBLASLt's.
        return {"xla_gpu_enable_triton_gemm": False}
    return {"xla_gpu_experimental_disable_binary_libraries": True}  # cuDNN's calls stay.
