"""TPU slices by the names that they are rented under."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental import topologies

from minillm_jax._base.errors import import_extra
from minillm_jax._base.limits import GIB

FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
CUBES = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4"),
    *("4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16"),
)


class Chip(NamedTuple):
    memory: int
    """What the compiler lets a program use, which is a little less than the chip has."""
    kind: str
    cores: int
    """How many of the number in a slice's name each chip accounts for."""
    grids: tuple[str, ...]
    devices: int = 1
    """How many devices JAX makes of it. The memory is that of one."""


CHIPS = {
    "v4": Chip(int(30.75 * GIB), "TPU v4", 2, CUBES),
    "v5e": Chip(int(15.75 * GIB), "TPU v5 lite", 1, FLAT),
    "v5p": Chip(int(95.74 * GIB), "TPU v5", 2, CUBES),
    "v6e": Chip(int(31.25 * GIB), "TPU v6 lite", 1, FLAT),
    "tpu7x": Chip(int(94.75 * GIB), "TPU7x", 2, CUBES, devices=2),
}


class Slice(NamedTuple):
    generation: str
    grid: str

    @property
    def chip(self) -> Chip:
        return CHIPS[self.generation]

    @property
    def chips(self) -> int:
        """As JAX counts them."""
        return math.prod(map(int, self.grid.split("x"))) * self.chip.devices

    @property
    def name(self) -> str:
        return f"{self.generation}-{self.chips * self.chip.cores // self.chip.devices}"

    @property
    def nodes(self) -> int:
        """Its own links join all its chips."""
        return 1

    @property
    def kind(self) -> str:
        return self.chip.kind

    @property
    def memory(self) -> int:
        return self.chip.memory

    def stand_ins(self, kernel: str) -> list[str]:
        return []

    @contextlib.contextmanager
    def devices(self) -> Iterator[list[jax.Device]]:
        """Devices to compile for, on which nothing can run."""
        # Without these, libtpu asks the cloud's metadata server where it is.
        os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost")
        os.environ["TPU_ACCELERATOR_TYPE"] = self.name.replace("v5e", "v5litepod")
        os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # Its lock guards chips, and we take none.
        import_extra("libtpu", "tpu", "Compiling for a TPU")
        options: dict[str, object] = {"chips_per_host_bounds": (1, 1, 1)} if self.chips == 1 else {}
        if self.chip.cores > self.chip.devices:
            options["chip_config_name"] = "megacore"
        name = f"{self.generation}:{self.grid}"
        yield topologies.get_topology_desc(name, "tpu", **options).devices


SLICES = {
    one.name: one
    for one in (Slice(generation, grid) for generation, x in CHIPS.items() for grid in x.grids)
}
