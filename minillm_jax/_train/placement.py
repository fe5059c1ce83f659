"""How a step is laid out on the devices at hand: mesh, microbatches, precision and kernel."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from minillm_jax._hardware import lacks_bfloat16
from minillm_jax._limits import require_within
from minillm_jax._ops import with_fast_forms
from minillm_jax._ops.execution import Execution, Tuning
from minillm_jax._sharding import MeshShape, make_mesh
from minillm_jax._train.choose_kernel import with_kernel
from minillm_jax._train.workload import Workload

CPU_MICROBATCH_VALUES = 2**19  # Of the residual stream. More than this falls out of the cache.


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

    def without_kernel(self, why: str, **changes: Any) -> "Placement":
        tuning = self.run.tuning if self.run.kernel == "xla" else Tuning()
        run = dataclasses.replace(self.run, kernel="xla", tuning=tuning, **changes)
        return dataclasses.replace(self, run=run, why_this_kernel=why)


def place(work: Workload, devices: Sequence[jax.Device], *, packed: bool = False) -> Placement:
    """What is left open gets the fastest choice. Whether that fits is for `fit.py` to find."""
    require_within("batch_size", work.batch_size)
    device, shape = devices[0], work.mesh_shape(devices)
    smallest, *sizes = work.microbatch_sizes(shape)
    if device.platform == "cpu" and work.config:
        in_cache = CPU_MICROBATCH_VALUES / (work.seq_len * work.config.d_model)
        sizes = [size for size in sizes if size <= in_cache]
    microbatch = max([smallest, *sizes])
    run = Execution(
        work.precision or ("float32" if lacks_bfloat16(device) else "mixed"),
        mesh=make_mesh(shape, devices),
        remat=work.remat or "none",
        scan=device.platform == "tpu" if work.scan_layers is None else work.scan_layers,
        shortcuts=True,
    )
    run, why = with_kernel(with_fast_forms(run), work, device, packed)
    rows = work.batch_size // shape.batch_shards
    return Placement(run, shape, microbatch, rows // microbatch, why)
