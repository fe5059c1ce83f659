"""Training's speed by default, with each lever, and with each plain form, in the real loop."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

from minillm_jax._model.sizes import flops_per_token
from minillm_jax._ops import chunked_loss, plain
from scripts.accelerator.report import Report
from scripts.benchmarks import peers, training
from scripts.benchmarks.machine import Machine, measure
from scripts.benchmarks.race import Lap, peak_bytes

NOISE = 1.02  # A choice must win by more than this.
GPU_FORMS: dict[str, tuple[str, Any]] = {
    "loss": ("minillm_jax._ops.gpu.LOSS", chunked_loss.Form()),
    "norm": ("minillm_jax._ops.gpu.rms_norm", plain.rms_norm),
    "gate": ("minillm_jax._ops.gpu.gated", plain.gated),
    "rounding of shared inputs": ("minillm_jax._ops.shared_input", lambda execution, x: x),
}
"""Each form that saves bytes, and the plain one to put in its place."""

Lever = Mapping[str, Any]
"""Settings of `train`, and in capitals variables of the environment."""


class Timing(NamedTuple):
    tokens_per_s: float
    first_step_seconds: float
    peak_bytes: int
    kernel: str = ""


def levers(platform: str, devices: int) -> list[Lever]:
    """Those that change nothing but the rounding. The likeliest to matter come first."""

    def option(*words: str) -> Lever:
        return {"compiler_options": words}

    half, quarter, xla = {"microbatch_size": 16}, {"microbatch_size": 8}, {"attention": "xla"}
    if platform == "tpu":
        larger = {"attention_block": 1024}
        fused = larger | {"fused_backward": True}
        roomy = {**fused, **option("xla_tpu_scoped_vmem_limit_kib=98304")}
        return [fused, larger, roomy, {"scan_layers": False}, {"attention_block": 256}, half, xla]
    if platform != "gpu":
        return [quarter]
    kinds = ("all_reduce", "all_gather", "reduce_scatter")
    between_devices: list[Lever] = [
        option(*(f"xla_gpu_{kind}_combine_threshold_bytes={2**28}" for kind in kinds)),
        option("optimization_level=O0"),
        {"CUDA_DEVICE_MAX_CONNECTIONS": "1"},
        {"JAX_ENABLE_PGLE": "true"},
    ]
    return [
        option("xla_gpu_enable_triton_gemm=false"),
        *between_devices * (devices > 1),
        half,
        option("xla_gpu_enable_command_buffer="),
        {"remat": "minimal"},
        {"scan_layers": True},
        xla,
        quarter,
    ]


def as_typed(lever: Lever) -> str:
    def typed(name: str, value: Any) -> str:
        flag = name.replace("_", "-")
        if name.isupper():
            return f"{name}={value}"
        if isinstance(value, bool):
            return f"--{flag}" if value else f"--no-{flag}"
        return f"--{flag} {' '.join(value) if isinstance(value, tuple) else value}"

    return " ".join(typed(*setting) for setting in lever.items())


class Stopwatch:
    """`speed`, `levers` and `forms` are parts of the check."""

    def __init__(self, report: Report, machine: Machine) -> None:
        self._report, self._machine, self._work = report, machine, _workload(machine)
        self._rates: dict[str, float] = {}

    def speed(self) -> None:
        machine, usual = self._machine, self._usual
        name = "torch.compile" + ", on one device" * (machine.devices > 1)
        theirs = self._rate(name, functools.partial(_pytorch, machine._replace(devices=1)), 1)
        if usual and theirs:
            ratio = f"{usual / machine.devices / theirs:.2f}x"
            self._report.row("ours over theirs, for each device", "", ratio, "", "", "")

    def levers(self) -> None:
        self._rates["the defaults"] = self._usual * NOISE
        for lever in levers(self._machine.platform, self._machine.devices):
            timed = functools.partial(_ours, self._work, lever)
            self._rates[as_typed(lever)] = self._rate(f"minillm-jax {as_typed(lever)}", timed)

    def forms(self) -> None:
        _ = self._usual
        if self._machine.platform == "cpu":
            timed = functools.partial(_ours, self._work, {"MINILLM_CPU_KERNELS": "0"})
            self._rate("minillm-jax with none of its kernels", timed)
        for names in [[*GPU_FORMS], *([x] for x in GPU_FORMS)] * (self._machine.platform == "gpu"):
            timed = functools.partial(_ours, self._work, {}, tuple(names))
            self._rate(f"minillm-jax with the plain {', '.join(names)}", timed)

    def conclude(self) -> None:
        if any(self._rates.values()):
            best = max(self._rates, key=self._rates.__getitem__)
            self._report.say(f"\nThe best flags of those that were timed: {best}")

    @functools.cached_property
    def _usual(self) -> float:
        rate = self._rate("minillm-jax", functools.partial(_ours, self._work, {}))
        self._report.failed |= not rate
        return rate

    def _rate(
        self, name: str, timed: Callable[[], Iterator[Timing | str]], devices: int = 0
    ) -> float:
        machine, work, report = self._machine, self._work, self._report
        peak = (
            machine.stated_peak
            or machine.flops["bfloat16" if work.precision == "mixed" else "float32"]
        )
        share = "MFU" if machine.stated_peak else "of the matmul rate"
        report.table(
            f"Training {work}", ["", "attention", "tokens/s", share, "start", "peak memory"]
        )
        found, *_ = report.each_of(timed)
        if isinstance(found, str):
            report.row(name, "", found, "", "", "")
            return 0
        flops = found.tokens_per_s * flops_per_token(work.config, work.seq_len)
        report.row(
            *(name, found.kernel, f"{found.tokens_per_s:,.0f}"),
            f"{flops / peak * machine.devices / (devices or machine.devices):.1%}",
            *(f"{found.first_step_seconds:.0f} s", f"{found.peak_bytes / 2**30:.2f} GiB"),
        )
        return found.tokens_per_s


@contextlib.contextmanager
def plain_forms(names: tuple[str, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name in names:
            patches.enter_context(mock.patch(*GPU_FORMS[name]))
        yield


def briefly_measured() -> Iterator[Machine]:
    yield measure(seconds=0.5)


def _workload(machine: Machine) -> training.Work:
    if machine.platform == "cpu":
        return training.Work("demo", 16, 128, "float32", steps=6)
    return training.Work("minillm-124m", 32 * machine.devices, 1024, "mixed", steps=30)


def _ours(work: training.Work, lever: Lever, plain: tuple[str, ...] = ()) -> Iterator[Timing]:
    import jax

    os.environ.update(variables := {name: x for name, x in lever.items() if name.isupper()})
    if "JAX_ENABLE_PGLE" in variables:  # JAX has read its own already.
        jax.config.update("jax_enable_pgle", True)
    settings = {name: x for name, x in lever.items() if name not in variables}
    with mock.patch("minillm_jax._train.announce.announce_placement") as said, plain_forms(plain):
        timing = _timed(training.loop(work, **settings), work)
    yield timing._replace(kernel=said.call_args.args[1].execution.kernel)


def _pytorch(machine: Machine) -> Iterator[Timing | str]:
    work, on_cpu = _workload(machine), machine.platform == "cpu"
    if not importlib.util.find_spec("torch") or machine.platform == "tpu":
        yield "not run: no PyTorch for this device"
    elif not on_cpu and peers.device() != "cuda":
        yield "not run: PyTorch sees no GPU"
    else:
        yield _timed(training.pytorch(work, None, compiled=True, tuned=on_cpu), work)


def _timed(lap: Lap, work: training.Work) -> Timing:
    start, *ends = lap()
    warm = ends[len(ends) // 4 :]
    rate = work.tokens * (len(warm) - 1) / (warm[-1] - warm[0])
    return Timing(rate, ends[0] - start, peak_bytes())
