"""What is to be placed on the devices, and those choices that are made already."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from minillm_jax._errors import require
from minillm_jax._model.config import ModelConfig, Precision, Remat
from minillm_jax._ops.execution import Kernel
from minillm_jax._sharding import MeshShape, choose_mesh, count_slices, divisors

LARGE_MODEL = 300_000_000  # Parameters. With gradients and AdamW, a third of the smallest TPU.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """None leaves a choice open."""

    config: ModelConfig | None
    """None for a module with no `Decoder` in it."""
    parameters: int
    batch_size: int
    seq_len: int
    together: int = 1
    """How many neighbouring rows the loss needs in one microbatch."""
    is_stock: bool = False
    """Whether the module and the loss are both ours, unchanged."""
    freeze: tuple[str, ...] = ()
    lora_rank: int | None = None
    seed: int = 0
    deterministic: bool = False
    precision: Precision | None = None
    mesh: str | None = None
    microbatch_size: int | None = None
    remat: Remat | None = None
    scan_layers: bool | None = None
    attention: Kernel | Literal["auto"] = "auto"
    attention_block: int = 0
    fused_backward: bool = False

    def mesh_shape(self, devices: Sequence[jax.Device]) -> MeshShape:
        return choose_mesh(
            *(self.mesh, len(devices), self.config, self.batch_size),
            large=self.parameters > LARGE_MODEL,
            slices=count_slices(devices),
        )

    def microbatch_sizes(self, shape: MeshShape) -> list[int]:
        """Those that are open on this mesh, the smallest first."""
        rows, asked = self.batch_size // shape.batch_shards, self.microbatch_size
        sizes = [size for size in divisors(rows) if size % self.together == 0]
        require(
            sizes and (asked or 0) % self.together == 0,
            f"The loss keeps {self.together} rows together, so each device's share of the batch, "
            "and --microbatch-size, must be multiples of that.",
        )
        require(
            asked is None or asked in sizes,
            f"--microbatch-size {asked} does not divide the {rows} sequences that each device "
            f"gets of a step; choose one of {sizes}.",
        )
        return [asked] if asked else sizes
