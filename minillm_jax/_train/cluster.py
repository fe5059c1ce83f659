"""Finds out whether this process is one of several, and joins the others."""

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax

# JAX has no public way to ask any of these without starting the devices.
from jax._src import hardware_utils, xla_bridge
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster
from jax.experimental.compilation_cache import compilation_cache

from minillm_jax._base.errors import CheckFailed, HostFault, InputError, explained, log, require
from minillm_jax._base.terminal import tell

HEARTBEAT_SECONDS = 30
LISTS_OF_HOSTS = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")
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
    log.info("Joining the other hosts, on each of which the same command must be started.")
    on_loopback = (coordinator or "").startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            *explicit,
            local_device_ids=own_gpus(os.environ),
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


def _is_shared(error: Exception) -> bool:
    return isinstance(error, InputError | CheckFailed) and not isinstance(error, HostFault)


@contextlib.contextmanager
def leaving_together(is_shared: Callable[[Exception], bool] = _is_shared) -> Iterator[None]:
    """Around a whole program. After an error that only this host has met, it ends at once.

    An orderly exit would wait for the other hosts, which are gone or waiting for this one.
    """
    try:
        yield
    except Exception as error:
        if is_shared(error) or not jax.distributed.is_initialized():
            raise
        sentence = explained(error)
        try:
            tell(f"error: {sentence}" if sentence else traceback.format_exc())
            tell("This host has stopped. Start every host again; a run then resumes.")
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(2 if sentence else 1)


def is_part_of_a_slice() -> bool:
    """Whether starting JAX here would wait for a TPU's other hosts."""
    if not _on_tpu_hosts():
        return False
    is_stated = any(map(os.environ.get, (*LISTS_OF_HOSTS, "MEGASCALE_NUM_SLICES")))
    return is_stated or (GceTpuCluster.is_env_present() and GceTpuCluster.get_process_count() > 1)


def require_one_host(what: str) -> None:
    require(
        not is_part_of_a_slice(),
        f"{what} runs on one host, and this TPU would wait for its others forever. Use a slice "
        "with a single VM, such as a v5e-8, or set JAX_PLATFORMS=cpu.",
    )


def compile_alike() -> None:
    """Only the first host writes JAX's cache, so only it may find a program there.

    On GPUs the others would wait for its share of the tuning. On CPUs, a loaded program and a fresh
    one wait for each other in different collectives.
    """
    if jax.process_count() > 1 and jax.default_backend() != "tpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would take one, by the task's number."""
    if environment.get("JAX_LOCAL_DEVICE_IDS") or environment.get("JAX_PLATFORMS") == "cpu":
        return None
    if "CUDA_VISIBLE_DEVICES" in environment:
        visible = len(re.findall(r"[^,]+", environment["CUDA_VISIBLE_DEVICES"]))
    else:
        visible = len(list(NVIDIA_GPUS.glob("*")))
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:  # Also where mpirun runs inside a Slurm job.
        task, tasks = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{x}"]) for x in ("RANK", "SIZE"))
        return _share_of(visible, task, tasks)
    if "SLURM_STEP_TASKS_PER_NODE" not in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    task, tasks = int(environment["SLURM_LOCALID"]), by_node[int(environment["SLURM_NODEID"])]
    asked = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    if visible * tasks <= on_node or asked == str(visible):
        return _share_of(visible, 0, 1)  # Slurm hides the others' GPUs.
    if 0 < visible < on_node == tasks:  # As with --gpu-bind=closest: neighbours see the same.
        return [task % visible]
    return _share_of(visible, task, tasks)


def _share_of(visible: int, task: int, tasks: int) -> list[int] | None:
    if visible <= 1:
        return [0] if visible else None
    require(
        visible % tasks == 0,
        f"{tasks} tasks cannot share this node's {visible} GPUs equally; start one task for each "
        "GPU or for each node, or set JAX_LOCAL_DEVICE_IDS for each task.",
    )
    return list(range(task * visible // tasks, (task + 1) * visible // tasks))


def _slurm_tasks() -> int:
    """The tasks of this step. A batch script that calls no srun is alone."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def _on_tpu_hosts() -> bool:
    """Whether there may be several. On a plain TPU VM, only its metadata server knows."""
    if "tpu" not in (jax.config.values["jax_platforms"] or "tpu"):
        return False
    if int(os.environ.get("MEGASCALE_NUM_SLICES", "1")) > 1:
        return True
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # It is told to use this host alone.
        return False
    if listed := next(filter(None, map(os.environ.get, LISTS_OF_HOSTS)), None):
        return "," in listed
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0
