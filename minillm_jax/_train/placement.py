"""How a step is laid out on the devices at hand: mesh, microbatches, precision and kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from minillm_jax._errors import require
from minillm_jax._limits import require_within
from minillm_jax._model.config import ModelConfig, Precision, Remat
from minillm_jax._model.execution import Execution, Kernel
from minillm_jax._model.kernels import choose_kernel
from minillm_jax._sharding import MeshShape, choose_mesh, divisors, make_mesh

LARGE_MODEL = 300_000_000  # Parameters. With gradients and AdamW, a third of the smallest TPU.
BYTES_PER_PARAMETER = 20  # Weights, two moments, the gradient and its running sum.
CPU_MICROBATCH_VALUES = 2**19  # Of the residual stream. More than this falls out of the cache.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is to be placed, and those choices that are made already. None leaves one open."""

    config: ModelConfig | None
    """None for a module with no `Decoder` in it."""
    parameters: int
    batch_size: int
    seq_len: int
    together: int = 1
    """How many neighbouring rows the loss needs in one microbatch."""
    precision: Precision | None = None
    mesh: str | None = None
    microbatch_size: int | None = None
    remat: Remat | None = None
    scan_layers: bool | None = None

    def mesh_shape(self, devices: int) -> MeshShape:
        large = self.parameters > LARGE_MODEL
        return choose_mesh(self.mesh, devices, self.config, self.batch_size, large=large)


@dataclass(frozen=True)
class Placement:
    run: Execution
    shape: MeshShape
    microbatch_size: int
    microbatches: int
    why_this_kernel: str

    def settings(self) -> dict[str, Any]:
        """Those that give this placement again."""
        return {
            "precision": self.run.precision,
            "mesh": str(self.shape),
            "microbatch_size": self.microbatch_size,
            "remat": self.run.remat,
            "scan_layers": self.run.scan,
        }


def place(work: Workload, devices: Sequence[jax.Device], *, packed: bool = False) -> Placement:
    require_within("batch_size", work.batch_size)
    device, shape = devices[0], work.mesh_shape(len(devices))
    rows = work.batch_size // shape.batch_shards
    sizes = [size for size in divisors(rows) if size % work.together == 0]
    require(
        sizes and (work.microbatch_size or 0) % work.together == 0,
        f"The loss keeps {work.together} rows together, so each device's share of the batch, and "
        "--microbatch-size, must be multiples of that.",
    )
    microbatch, remat = work.microbatch_size, work.remat
    if microbatch is None or remat is None:
        room = _sequences_that_fit(work, shape, device)
        remat = remat or ("full" if room < 1 and device.platform != "cpu" else "none")
        microbatch = microbatch or max(size for size in sizes if size <= max(room, sizes[0]))
    require(
        rows % microbatch == 0,
        f"--microbatch-size {microbatch} does not divide the {rows} sequences that each device "
        f"gets of a step; choose one of {sizes}.",
    )
    precision = work.precision or ("float32" if device.platform == "cpu" else "mixed")
    kernel: tuple[Kernel, str] = ("xla", "")
    if work.config:
        kernel = choose_kernel(device, work.config, precision, packed=packed)
    scan = device.platform == "tpu" if work.scan_layers is None else work.scan_layers
    run = Execution(precision, kernel[0], make_mesh(shape, devices), remat, scan, shortcuts=True)
    return Placement(run, shape, microbatch, rows // microbatch, kernel[1])


def _sequences_that_fit(work: Workload, shape: MeshShape, device: jax.Device) -> float:
    """A cautious guess, without rematerialisation. `minillm plan` asks the compiler instead."""
    if (config := work.config) is None:
        return math.inf  # Nothing is known of its activations.
    if device.platform == "cpu":
        return CPU_MICROBATCH_VALUES / (work.seq_len * config.d_model)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**34)
    state = BYTES_PER_PARAMETER * work.parameters / (shape.fsdp * shape.tensor)
    per_token = config.n_layers * (40 * config.d_model + 12 * config.ffn_dim / shape.tensor)
    return (0.75 * memory - state) / (per_token * work.seq_len)
