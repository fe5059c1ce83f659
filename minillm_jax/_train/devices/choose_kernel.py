"""The fastest attention kernel that computes the right thing for a run, on the device at hand."""

import dataclasses
from typing import Any

import numpy as np

from minillm_jax._base.errors import require
from minillm_jax._base.hardware import compute_capability
from minillm_jax._ops.execution import Execution, Kernel, Tuning
from minillm_jax._ops.fused import obstacle
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._ops.visibility import Visibility
from minillm_jax._train.setup.job import Job

FUSED: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
USUAL_HEAD = 64
USUAL_REASONS = {
    "xla": "no fused kernel is at hand",
    "cpu": "our fused kernel for CPUs",
    "cudnn": "the fused kernel for NVIDIA GPUs",
    "splash": "the fused kernel for TPUs",
}


def with_kernel(execution: Execution, job: Job, device: Any, packed: bool) -> Execution:
    """Chooses the kernel, and notes why. One that was named and cannot serve is refused."""
    asked = job.config.device
    usual = FUSED.get(device.platform, "xla" if asked.attention_block else execution.kernel)
    kernel = usual if asked.attention == "auto" else asked.attention
    # cuDNN's dropout counts its calls, so each backward call must follow its own forward call.
    # On several GPUs the compiler unrolls loops, and each copy of a call counts from 0.
    is_unrolled = execution.microbatches > 1 and (
        execution.mesh_shape != MeshShape() or asked.compiler_options
    )
    in_step = job.is_stock and not (
        asked.deterministic or execution.scan or execution.remat != "none" or is_unrolled
    )
    tuning = Tuning(
        block=asked.attention_block,
        fused_backward=asked.fused_backward,
        largest_head=256 if compute_capability(device) == 9 else 128,  # Later cards lack them.
        dropout_seed=job.config.run.seed if in_step and kernel == "cudnn" else None,
    )
    execution = dataclasses.replace(execution, kernel=kernel, tuning=tuning)
    why, reason = USUAL_REASONS[kernel], _obstacle(execution, job, device, packed)
    if kernel == "xla" and asked.attention_block:
        why = "which has the blocks that --attention-block sets"
    if asked.attention != "auto":
        require(not reason, f"--attention {kernel} cannot be used, as {reason}; give auto.")
        why = "as --attention asks"
    if reason:
        execution, why = dataclasses.replace(execution, kernel="xla"), reason
    uses = f"this run's attention is {execution.kernel} ({why})"
    require(
        execution.kernel == "splash" or not asked.fused_backward,
        f"--fused-backward is for splash, and {uses}; give --no-fused-backward.",
    )
    require(
        (job.model.has_attention and execution.kernel != "cudnn") or not asked.attention_block,
        f"--attention-block is for our layers with splash or xla, and {uses}; give 0.",
    )
    return dataclasses.replace(execution, why_this_kernel=why)


def _obstacle(execution: Execution, job: Job, device: Any, packed: bool) -> str | None:
    model, seq_len = job.model.decoder_config, job.seq_len
    if execution.kernel == "xla":
        return None
    if not job.model.has_attention:
        return "the module has none of our attention"
    if execution.kernel == "cudnn" and (compute_capability(device) or 0) < 8:
        return "cudnn needs an NVIDIA GPU of compute capability 8.0 or later"
    if execution.kernel == "splash" and device.platform == "gpu":
        return "splash needs a TPU"
    if model is None:  # A layer whose heads the kernel cannot take finds that out for itself.
        return obstacle(execution, Visibility(), seq_len, USUAL_HEAD, dropout=False)
    segments: Any = np.zeros((1, seq_len), np.int32) if packed else None
    sizes = seq_len, model.head_dim
    visible = Visibility(segments=segments, cap=model.attention_cap)
    return obstacle(execution, visible, *sizes, dropout=model.dropout > 0)
