"""The fastest attention kernel that computes the right thing for a run, on the device at hand."""

import dataclasses
from typing import Any

import numpy as np

from minillm_jax._errors import require
from minillm_jax._hardware import compute_capability
from minillm_jax._ops.execution import Execution, Kernel, Tuning
from minillm_jax._ops.fused import obstacle
from minillm_jax._ops.visibility import Visibility
from minillm_jax._train.workload import Workload

FUSED: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
USUAL_REASONS = {
    "xla": "no fused kernel is at hand",
    "cpu": "our fused kernel for CPUs",
    "cudnn": "the fused kernel for NVIDIA GPUs",
    "splash": "the fused kernel for TPUs",
}


def with_kernel(run: Execution, work: Workload, device: Any, packed: bool) -> tuple[Execution, str]:
    """Also says why this one. One that was named and cannot serve the run is refused."""
    usual = FUSED.get(device.platform, "xla" if work.attention_block else run.kernel)
    kernel = usual if work.attention == "auto" else work.attention
    # cuDNN's dropout counts its calls, so each backward call must follow its own forward call.
    in_step = work.is_stock and not (work.deterministic or run.scan or run.remat != "none")
    tuning = Tuning(
        block=work.attention_block,
        fused_backward=work.fused_backward,
        largest_head=256 if (compute_capability(device) or 0) >= 9 else 128,
        dropout_seed=work.seed if in_step and kernel == "cudnn" else None,
    )
    run = dataclasses.replace(run, kernel=kernel, tuning=tuning)
    why, reason = USUAL_REASONS[kernel], _obstacle(run, work, device, packed)
    if kernel == "xla" and work.attention_block:
        why = "which has the blocks that --attention-block sets"
    if work.attention != "auto":
        require(not reason, f"--attention {kernel} cannot be used, as {reason}; give auto.")
        why = "as --attention asks"
    if reason:
        run, why = dataclasses.replace(run, kernel="xla"), reason
    uses = f"this run's attention is {run.kernel} ({why})"
    require(
        run.kernel == "splash" or not work.fused_backward,
        f"--fused-backward is for splash, and {uses}; give --no-fused-backward.",
    )
    require(
        (work.config and run.kernel != "cudnn") or not work.attention_block,
        f"--attention-block is for our layers with splash or xla, and {uses}; give 0.",
    )
    return run, why


def _obstacle(run: Execution, work: Workload, device: Any, packed: bool) -> str | None:
    if run.kernel == "xla":
        return None
    if work.config is None:
        return "the module has none of our attention"
    if run.kernel == "cudnn" and (compute_capability(device) or 0) < 8:
        return "cudnn needs an NVIDIA GPU of compute capability 8.0 or later"
    if run.kernel == "splash" and device.platform == "gpu":
        return "splash needs a TPU"
    segments: Any = np.zeros((1, work.seq_len), np.int32) if packed else None
    sizes = work.seq_len, work.config.head_dim
    visible = Visibility(segments=segments, cap=work.config.attention_cap)
    return obstacle(run, visible, *sizes, dropout=work.config.dropout > 0)
