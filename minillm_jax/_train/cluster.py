"""Finds out whether this process is one of several, and joins the others."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import jax

# JAX has no public way to ask either of these without starting the devices.
from jax._src import hardware_utils, xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from minillm_jax._base.errors import require

HEARTBEAT_SECONDS = 30
NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def join_hosts(
    *,
    multihost: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Join the other processes of a TPU slice or a Slurm step, if there are any.

    `train` does this itself, but JAX allows it only before the first array is made. So a script for
    several hosts calls it before it builds or loads a model. The arguments are those of `train`.
    """
    explicit = (coordinator, num_processes, process_id)
    is_explicit, under_srun = explicit != (None,) * 3, _slurm_tasks() > 1
    if jax.distributed.is_initialized():
        return
    if not (multihost or is_explicit or under_srun or _on_tpu_hosts()):
        return  # One host makes no look-up of any kind.
    require(
        not is_explicit or (None not in explicit and (process_id or 0) < (num_processes or 0)),
        "Give --coordinator HOST:PORT, --num-processes N and a --process-id below N together.",
    )
    if xla_bridge.backends_are_initialized():
        # A TPU's runtime finds its other hosts by itself, so it knows whether there are any.
        require(
            not (multihost or is_explicit or under_srun) and jax.process_count() == 1,
            "JAX has started on this host alone, so it cannot join the others now. Call "
            "minillm_jax.join_hosts() first, before any model or array is made.",
        )
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    on_loopback = (coordinator or "").startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            *explicit,
            local_device_ids=slurm_gpus(os.environ),
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=coordinator if on_loopback else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except ValueError as error:
        if "coordinator_address should be defined" not in str(error):
            raise
        require(  # A TPU of one host need not describe any cluster.
            not (multihost or under_srun) and jax.process_count() == 1,
            "JAX cannot tell where the other hosts are; give --coordinator HOST:PORT, "
            "--num-processes N and --process-id I.",
        )


def compile_alike() -> None:
    """Only the first host writes JAX's cache, so only it may find a program there.

    On GPUs the others would wait for its share of the tuning. On CPUs, a loaded program and a fresh
    one wait for each other in different collectives.
    """
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take one, by the task's number."""
    if "SLURM_STEP_TASKS_PER_NODE" not in environment or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if environment.get("JAX_PLATFORMS") == "cpu":
        return None
    if "CUDA_VISIBLE_DEVICES" in environment:
        visible = len(re.findall(r"[^,]+", environment["CUDA_VISIBLE_DEVICES"]))
    else:
        visible = len(list(NVIDIA_GPUS.glob("*")))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks = by_node[int(environment["SLURM_NODEID"])]
    asked = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    if visible <= 1 or visible * tasks <= on_node or asked == str(visible):
        return list(range(visible)) or None  # Slurm hides the others' GPUs.
    if visible < on_node == tasks:  # As with --gpu-bind=closest, where neighbours see the same.
        return [int(environment["SLURM_LOCALID"]) % visible]
    require(
        visible % tasks == 0,
        f"{tasks} tasks cannot share this node's {visible} GPUs equally; start one task for each "
        "GPU or for each node, or set JAX_LOCAL_DEVICE_IDS for each task.",
    )
    first = int(environment["SLURM_LOCALID"]) * visible // tasks
    return list(range(first, first + visible // tasks))


def _slurm_tasks() -> int:
    """The tasks of this step. A batch script that calls no srun is alone."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def _on_tpu_hosts() -> bool:
    """Whether there may be several. On a plain TPU VM, only its metadata server knows."""
    if "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return False
    if int(os.environ.get("MEGASCALE_NUM_SLICES", "1")) > 1:
        return True
    if listed := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in listed
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
