import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minillm_jax._base.errors import CheckFailed, require
from minillm_jax._base.limits import GIB
from minillm_jax._cli._common import parse, show, typed
from minillm_jax._cli.train import open_init, with_config_file
from minillm_jax._io.paths import locate
from minillm_jax._train.settings.architecture import Architecture
from minillm_jax._train.settings.config import BatchConfig, DeviceConfig, MethodConfig, ModelSource
from minillm_jax._train.settings.recipe import OurOptimizer


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Compile the training step for GPUs or a TPU slice, with neither, and see whether it fits."""

    topology: str
    """A slice, such as v5e-8 or v6e-32, or a card and a number, such as h100-1 or a100-8."""
    config: str | None = None
    """A TOML file of `train` settings, or a YAML file of pico-train's."""
    steps: int | None = None
    """The run's total of optimizer steps, for the estimate of its time."""
    packed: bool = False
    """The data is packed examples, as in fine-tuning on chats."""
    mfu: float = 0.4
    """The share of the chips' peak FLOP rate that the estimate assumes."""
    save_program: str | None = None
    """Write the compiled program's text to this file."""
    json: bool = False
    """Print one JSON object."""
    optimizer: OurOptimizer = "adamw"
    """The optimizer, whose state takes memory."""
    model: ModelSource = ModelSource()
    architecture: Architecture = Architecture()
    method: MethodConfig = MethodConfig()
    batch: BatchConfig = BatchConfig()
    device: DeviceConfig = DeviceConfig()


command = Plan


def main(arguments: Sequence[str]) -> None:
    flags = parse(Plan, "plan", arguments)
    require(0 < flags.mfu <= 1, f"mfu is {flags.mfu}; give a share such as 0.4.")
    own = ("topology", "packed", "mfu", "save_program", "json")
    passed_on = {name: value for name, value in typed(flags, arguments).items() if name not in own}
    os.environ["JAX_PLATFORMS"] = "cpu"  # Even on a TPU VM, the chips are left alone.
    from minillm_jax._plan.forecast import best_layout, forecast
    from minillm_jax._plan.topology import parse_topology
    from minillm_jax._train.devices.placement import placement_settings
    from minillm_jax._train.setup.job import resolve

    topology = parse_topology(flags.topology)
    given = {"batch_size": topology.chips * -(-BatchConfig.batch_size // topology.chips)}
    given |= with_config_file(dict(passed_on))
    job = resolve(given, open_init=lambda: open_init(given))
    require(
        job.model.decoder_config,
        "plan estimates from a Decoder's config, and this module has none.",
    )
    compiled = best_layout(job, topology, flags.packed)
    program = compiled.program and compiled.program.as_text()
    if flags.save_program and program:
        locate(flags.save_program).write_text(program)
    facts = forecast(compiled, job, topology, flags.mfu)
    layout = placement_settings(job, compiled.step.execution)
    line = _train_command(passed_on | {"batch_size": job.config.batch.batch_size} | layout)
    facts["command"] = line if facts["fits"] else None
    show(facts if flags.json else _in_words(facts, layout, job.steps), flags.json)
    if not facts["fits"]:
        raise CheckFailed(
            f"The step needs {_memory_use(facts)}. Choose more or larger devices, a shorter "
            "--seq-len or --precision bfloat16, and leave the mesh, microbatch and remat to be "
            "chosen."
        )


def _memory_use(facts: Mapping[str, Any]) -> str:
    peak = f"{facts['peak_bytes'] / GIB:.2f} GiB" if facts["peak_bytes"] else "more than all"
    return f"{peak} of {facts['chip_bytes'] / GIB:.2f} GiB a chip"


def _in_words(facts: Mapping[str, Any], layout: Mapping[str, Any], steps: int) -> dict[str, Any]:
    estimate, moved, roofline = facts["estimate"], facts["bytes_outside_matmuls"], facts["roofline"]
    words: dict[str, Any] = {
        "topology": f"{facts['topology']}, {facts['chips']} chip{'s' * (facts['chips'] > 1)}",
        "memory": f"{_memory_use(facts)}: {'fits' if facts['fits'] else 'does not fit'}",
        "layout": layout,
        "attention": f"{facts['attention']} ({facts['why_this_attention']})",
        "collectives": facts["collectives"] or None,
    }
    if sent := facts["bytes_sent"]:
        words["  sent"] = f"{_in_gigabytes(sent)} GB a step from each chip"
    if moved:
        words["traffic"] = f"{_gigabytes(moved['total'])} GB a step on each chip, outside matmuls"
        words["  by scope"] = _in_gigabytes(moved["by_scope"])
        words["  in matmuls"] = _in_gigabytes(facts["bytes_in_matmuls"])
        words["roofline"] = (
            f"at most {roofline['tokens_per_s']:,.0f} tokens/s, with "
            f"{1e3 * roofline['matmul_seconds']:,.1f} ms of matmuls at the peak rate and "
            f"{1e3 * roofline['memory_seconds']:,.1f} ms of that traffic"
        )
        for part, seconds in roofline["waiting_seconds"].items():
            if seconds >= 5e-5:
                words["roofline"] += (
                    f"; matmuls in the {part} wait {1e3 * seconds:,.1f} ms for memory"
                )
    words["estimate"] = (
        f"{estimate['tokens_per_s']:,.0f} tokens/s, {estimate['step_seconds']:.3g} s a step and "
        f"{estimate['step_seconds'] * steps / 3600:.3g} h for {steps:,} steps, "
        f"if MFU is {estimate['mfu']:.0%} (not measured)"
    )
    if facts["stand_ins"]:
        words["stand-ins"] = "; ".join(facts["stand_ins"])
    return words | {"command": facts["command"]}


def _in_gigabytes(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {_gigabytes(count)}" for name, count in counts.items())


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f}" if count >= 1e8 else f"{count / 1e9:.2g}"


def _train_command(settings: Mapping[str, Any]) -> str:
    words = ["minillm", "train", "--data", "DATA", "--out", "RUN"]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)
