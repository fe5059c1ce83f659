"""Tries a run's step out on the devices at hand, before it is trusted with the run.

Every host goes through the same trials, and takes the worst result that any of them had.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from minillm_jax._errors import InputError, cause_of, log, require
from minillm_jax._limits import GIB, free_on_device
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.fused import ACCELERATORS, Use, noting_uses
from minillm_jax._train import hosts
from minillm_jax._train.compiled import Compiled, compile_ahead, is_out_of_memory
from minillm_jax._train.kernel_check import check_kernel
from minillm_jax._train.placement import Placement, place
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.search import gibibytes, search
from minillm_jax._train.step import StepPlan, trace_step
from minillm_jax._train.workload import Workload

T = TypeVar("T")
MIB, UNKNOWN = 2**20, 2**32 - 1
FALLING_BACK = "The %s kernel %s. XLA's attention, which is slower, takes its place."


def shared_memory_limit() -> int | None:
    """What the fullest device has free. None where the devices do not say, as on a CPU."""
    free = free_on_device()
    least = min(hosts.gather(UNKNOWN if free is None else free // MIB))
    return None if least == UNKNOWN else least * MIB


def fit(resolved: Resolved, packed: bool, memory: int | None) -> tuple[Placement, StepPlan]:
    work, trials = resolved.workload, Trials(resolved, packed)
    if memory is None:
        placement = place(work, jax.devices(), packed=packed)
        if placement.run.kernel not in ACCELERATORS and work.is_stock:
            return placement, resolved.plan(placement)
        found = trials.compiled(work)
        return found.placement, found.plan
    found = search(work, [work.mesh_shape(jax.devices())], memory, trials.compiled)
    require(
        found.fits(memory),
        f"By the compiler's figure the step needs {gibibytes(found.peak_bytes)} of the "
        f"{memory / GIB:.2f} GiB that a device has free. {remedies(found.placement)}",
    )
    return found.placement, found.plan


class Trials:
    def __init__(self, resolved: Resolved, packed: bool) -> None:
        self._resolved, self._packed = resolved, packed
        self._passed: set[Use] = set()
        self._fall_back: Callable[[Placement], Placement] = lambda same: same

    def compiled(self, work: Workload) -> Compiled:
        placement = self._fall_back(place(work, jax.devices(), packed=self._packed))
        plan, kernel = self._resolved.plan(placement), placement.run.kernel
        with noting_uses() as uses:
            step, error = _caught(trace_step, plan, (work.batch_size, work.seq_len), self._packed)
        if isinstance(error, InputError):
            raise error
        if self._resolved.has_own_batches:  # Any of them may be packed, or padded on the left.
            uses += [use._replace(packed=True) for use in uses]
        new_uses = [use for use in uses if use not in self._passed]
        if fault := kernel_fault(placement.run, new_uses, plan.options):
            return self._again_without_kernel(work, kernel, fault)
        self._passed.update(uses)
        is_barred = isinstance(error, TypeError | ValueError | NotImplementedError)
        if is_barred and placement.run.shortcuts and not work.is_stock:
            why = "the loss takes derivatives of its own"  # Which our own backward passes bar.
            self._fall_back = lambda placed: placed.without_kernel(
                why, shortcuts=False, forms="xla"
            )
            return self.compiled(work)
        found = None
        if step is not None:
            found, error = _caught(compile_ahead, placement, plan, step)
        fault = f"did not compile: {_briefly(error)}" if error else None
        if uses and (fault := _on_any_host(fault)):
            return self._again_without_kernel(work, kernel, fault)
        with hosts.together():
            if found is None:
                raise error or AssertionError
        peak = max(hosts.gather(math.ceil(min(found.peak_bytes / MIB, UNKNOWN))))
        return dataclasses.replace(found, peak_bytes=math.inf if peak == UNKNOWN else peak * MIB)

    def _again_without_kernel(self, work: Workload, kernel: str, fault: str) -> Compiled:
        self._fall_back = lambda placed: placed.without_kernel(f"{kernel} failed its check")
        found = self.compiled(work)  # If this fails too, the kernel was not to blame.
        log.warning(FALLING_BACK, kernel, fault)
        return found


def kernel_fault(run: Execution, uses: list[Use], options: Mapping[str, Any]) -> str | None:
    """In words that follow the kernel's name."""
    for use in dict.fromkeys(uses):
        findings, error = _caught(check_kernel, run, use, options)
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


def with_checked_kernel(placement: Placement, trace: Callable[[], object]) -> Placement:
    """For work other than a step, which `trace` traces."""
    if placement.run.kernel not in ACCELERATORS:
        return placement
    with noting_uses() as uses:
        _caught(trace)  # A fault of the module's own is raised when it runs.
    if fault := kernel_fault(placement.run, uses, {}):
        log.warning(FALLING_BACK, placement.run.kernel, fault)
        return placement.without_kernel(fault)
    return placement


def remedies(placement: Placement) -> str:
    """The flags that would still save memory."""
    run, shape, size = placement.run, placement.shape, placement.microbatch_size
    open_to_it = {
        f"a --microbatch-size below {size}": size > 1,
        "--remat full": run.remat != "full",
        f"--mesh data=1,fsdp={shape.batch_shards},tensor={shape.tensor}": shape.data > 1,
        "XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 in the environment, as JAX otherwise takes 75% of "
        "a GPU": run.platform == "gpu",
        "in a new run, --precision bfloat16": run.precision != "bfloat16",
        "a shorter --seq-len or a smaller model": True,
    }
    return f"These save memory: {'; '.join(x for x, helps in open_to_it.items() if helps)}."


@contextlib.contextmanager
def naming_remedies(placement: Placement) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if is_out_of_memory(error) or str(error).startswith("RESOURCE_EXHAUSTED"):
            error.add_note(remedies(placement))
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
