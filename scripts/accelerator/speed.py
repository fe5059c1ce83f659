"""The few choices that decide a run's speed, each timed with the real `train` loop."""

from typing import Any, NamedTuple
from unittest import mock

from scripts.benchmarks import training
from scripts.benchmarks.machine import Machine
from scripts.benchmarks.race import Lap, peak_bytes


class Timing(NamedTuple):
    tokens_per_s: float
    first_step_seconds: float
    peak_bytes: int
    kernel: str = ""


def workload(machine: Machine) -> training.Work:
    if machine.platform == "cpu":
        return training.Work("demo", 16, 128, "float32", steps=6)
    return training.Work("minillm-124m", 32 * machine.devices, 1024, "mixed", steps=30)


def choices(platform: str) -> list[dict[str, Any]]:
    """Beside the defaults, the likeliest to matter first."""
    smaller = [{"microbatch_size": 16}, {"microbatch_size": 8}]
    if platform == "tpu":
        larger = {"attention_block": 1024}
        blocks = [larger | {"fused_backward": True}, larger, {"attention_block": 256}]
        return [*blocks, *smaller, {"attention": "xla"}]
    if platform == "gpu":  # cuDNN chooses its own blocks.
        plain = {"attention": "xla"}
        return [smaller[0], plain, plain | {"attention_block": 256}, smaller[1]]
    return smaller[1:]


def as_flags(settings: dict[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')} {value}" for name, value in settings.items())
    return " ".join(flag.removesuffix(" True") for flag in flags)


def ours(work: training.Work, settings: dict[str, Any]) -> Timing:
    with mock.patch("minillm_jax._train.announce.announce_placement") as announced:
        timing = _timed(training.loop(work, **settings), work)
    return timing._replace(kernel=announced.call_args.args[1].execution.kernel)


def pytorch(work: training.Work, compiled: bool, on_cpu: bool) -> Timing:
    return _timed(training.pytorch(work, None, compiled, tuned=on_cpu), work)


def _timed(lap: Lap, work: training.Work) -> Timing:
    start, *ends = lap()
    warm = ends[len(ends) // 4 :]
    rate = work.tokens * (len(warm) - 1) / (warm[-1] - warm[0])
    return Timing(rate, ends[0] - start, peak_bytes())
