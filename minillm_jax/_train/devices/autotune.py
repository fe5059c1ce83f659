"""Tries a run's step out on the devices at hand, before it is trusted with the run.

Every host goes through the same trials, and takes the worst result that any of them had.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from minillm_jax._base.errors import InputError, cause_of, log, require
from minillm_jax._base.limits import GIB, free_on_device
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.fused import ACCELERATORS, Use, noting_uses
from minillm_jax._train import hosts
from minillm_jax._train.devices.compiled import Compiled, compile_ahead, is_out_of_memory
from minillm_jax._train.devices.kernel_check import check_kernel
from minillm_jax._train.devices.placement import mesh_shape, place, placement_settings
from minillm_jax._train.devices.search import gibibytes, search
from minillm_jax._train.settings.config import DeviceConfig
from minillm_jax._train.setup.job import Job
from minillm_jax._train.step import Step

T = TypeVar("T")
MIB, UNKNOWN = 2**20, 2**32 - 1
FALLING_BACK = "The %s kernel %s. XLA's attention, which is slower, takes its place."


def shared_memory_limit() -> int | None:
    """What the fullest device has free. None where the devices do not say, as on a CPU."""
    free = free_on_device()
    least = min(hosts.gather(UNKNOWN if free is None else free // MIB))
    return None if least == UNKNOWN else least * MIB


def autotune(job: Job, packed: bool, memory: int | None) -> Step:
    """The fastest step that fits the memory, with a kernel that has passed its check."""
    trials, asked = Trials(job, packed), job.config.device
    if memory is None:
        execution = place(job, jax.devices(), packed=packed)
        if execution.kernel not in ACCELERATORS and job.is_stock:
            return job.step(execution)
        return trials.compiled(asked).step
    found = search(job, [mesh_shape(job, jax.devices(), asked.mesh)], memory, trials.compiled)
    require(
        found.fits(memory),
        f"By the compiler's figure the step needs {gibibytes(found.peak_bytes)} of the "
        f"{memory / GIB:.2f} GiB that a device has free. {remedies(job, found.step.execution)}",
    )
    return found.step


class Trials:
    """Compiles the step for one choice after another, and remembers what had to be given up."""

    def __init__(self, job: Job, packed: bool) -> None:
        self._job, self._packed = job, packed
        self._passed: set[Use] = set()
        self._fall_back: Callable[[Execution], Execution] = lambda same: same

    def compiled(self, choices: DeviceConfig) -> Compiled:
        job = self._job
        execution = self._fall_back(place(job, jax.devices(), packed=self._packed, choices=choices))
        step = job.step(execution)
        with noting_uses() as uses:
            traced, error = _caught(step.trace, job.batch_shape, self._packed)
        if isinstance(error, InputError):
            raise error
        if job.own_batches:  # Any of them may be packed, or padded on the left.
            uses += [use._replace(packed=True) for use in uses]
        uses = [use._replace(rows=1) for use in uses]  # The check is the same for any number.
        new_uses = [use for use in uses if use not in self._passed]
        if fault := kernel_fault(execution, new_uses, step.compiler_options):
            return self._again_without_kernel(choices, execution.kernel, fault)
        self._passed.update(uses)
        is_barred = isinstance(error, TypeError | ValueError | NotImplementedError)
        if is_barred and execution.custom_vjp and not job.is_stock:
            why = "the loss takes derivatives of its own"  # Which our own backward passes bar.
            self._fall_back = lambda placed: dataclasses.replace(
                placed.without_kernel(why), custom_vjp=False, forms="xla"
            )
            return self.compiled(choices)
        found = None
        if traced is not None:
            found, error = _caught(compile_ahead, step, traced)
        fault = f"did not compile: {_briefly(error)}" if error else None
        if uses and (fault := _on_any_host(fault)):
            return self._again_without_kernel(choices, execution.kernel, fault)
        with hosts.all_or_fail():
            if found is None:
                raise error or AssertionError
        peak = max(hosts.gather(math.ceil(min(found.peak_bytes / MIB, UNKNOWN))))
        return dataclasses.replace(found, peak_bytes=math.inf if peak == UNKNOWN else peak * MIB)

    def _again_without_kernel(self, choices: DeviceConfig, kernel: str, fault: str) -> Compiled:
        self._fall_back = lambda placed: placed.without_kernel(f"{kernel} failed its check")
        found = self.compiled(choices)  # If this fails too, the kernel was not to blame.
        log.warning(FALLING_BACK, kernel, fault)
        return found


def kernel_fault(execution: Execution, uses: list[Use], options: Mapping[str, Any]) -> str | None:
    """What is wrong with the kernel, in words that follow its name."""
    for use in dict.fromkeys(uses):
        findings, error = _caught(check_kernel, execution, use, options)
        faults = [f"did not run: {_briefly(error)}"] if error else []
        faults += [
            f"differs from plain attention in its {x.what}, by {x.error:.2g} where "
            f"{x.limit:.2g} is allowed"
            for x in findings or ()
            if not x.passes
        ]
        if fault := _on_any_host(next(iter(faults), None)):
            return fault
    return None


def with_checked_kernel(execution: Execution, trace: Callable[[], object]) -> Execution:
    """Checks the kernel for work other than a step, which `trace` traces."""
    if execution.kernel not in ACCELERATORS:
        return execution
    with noting_uses() as uses:
        _caught(trace)  # A fault of the module's own is raised when it runs.
    if fault := kernel_fault(execution, uses, {}):
        log.warning(FALLING_BACK, execution.kernel, fault)
        return execution.without_kernel(fault)
    return execution


def remedies(job: Job, execution: Execution) -> str:
    """The flags that would still save memory."""
    shape, size = execution.mesh_shape, placement_settings(job, execution)["microbatch_size"]
    open_to_it = {
        f"a --microbatch-size below {size}": size > 1,
        "--attention xla or --no-deterministic, as cuDNN then takes memory for every score": (
            execution.kernel == "cudnn" and job.config.device.deterministic
        ),
        "--remat full": execution.remat != "full",
        f"--mesh data=1,fsdp={shape.batch_shards},tensor={shape.tensor}": shape.data > 1,
        "XLA_CLIENT_MEM_FRACTION=0.9 in the environment, as JAX otherwise takes 75% of "
        "a GPU": execution.platform == "gpu",
        "in a new run, --precision bfloat16": execution.precision != "bfloat16",
        "a shorter --seq-len or a smaller model": True,
    }
    return f"These save memory: {'; '.join(x for x, helps in open_to_it.items() if helps)}."


@contextlib.contextmanager
def naming_remedies(job: Job, execution: Execution) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error) or str(error).startswith("RESOURCE_EXHAUSTED"):
            error.add_note(remedies(job, execution))
        raise


def _caught(function: Callable[..., T], *arguments: object) -> tuple[T | None, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:  # A kernel on a new device can fail in any way at all.
        return None, error


def _on_any_host(fault: str | None) -> str | None:
    failed = hosts.gather(bool(fault))
    return fault or (f"failed on host {failed.index(1)}" if any(failed) else None)


def _briefly(error: Exception) -> str:
    return cause_of(error)[:300].rstrip(".")
