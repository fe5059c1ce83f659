import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minillm_jax._cli._common import parse, show, typed
from minillm_jax._cli.train import open_init, with_config_file
from minillm_jax._errors import CheckFailed, InputError, require
from minillm_jax._files import locate
from minillm_jax._train.settings import ShapeSettings, TrainSettings


@dataclass(frozen=True, kw_only=True)
class Plan(ShapeSettings):
    """Compile the training step for a TPU slice, with no TPU, and see whether it fits."""

    topology: str
    """The slice, such as v4-8, v5e-8, v5p-16 or v6e-32."""
    config: str | None = None
    """A TOML file of `train` settings."""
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


def main(arguments: Sequence[str]) -> None:
    flags = parse(Plan, "plan", arguments)
    require(0 < flags.mfu <= 1, f"mfu is {flags.mfu}; give a share such as 0.4.")
    own = ("topology", "packed", "mfu", "save_program", "json")
    passed_on = {name: value for name, value in typed(flags, arguments).items() if name not in own}
    os.environ["JAX_PLATFORMS"] = "cpu"  # Even on a TPU VM, the chips are left alone.
    from minillm_jax._model.weights import flops_per_token
    from minillm_jax._plan.search import search
    from minillm_jax._plan.topology import GIB, Topology
    from minillm_jax._train.resolve import Parts, resolve

    topology = Topology.parse(flags.topology)
    given = {"batch_size": max(TrainSettings.batch_size, topology.chips)}
    given |= with_config_file(dict(passed_on))
    resolved = resolve(given, Parts(open_init=lambda: open_init(given)))
    work, steps = resolved.workload, resolved.cadence.steps
    if work.config is None:
        raise InputError("plan estimates from a Decoder's config, and this module has none.")
    compiled = search(resolved, topology, flags.packed)
    if flags.save_program and compiled.program:
        locate(flags.save_program).write_text(compiled.program)
    batch_size, memory = work.batch_size, topology.chip.memory
    layout, fits = compiled.placement.settings(), compiled.peak_bytes <= memory
    flops = flags.mfu * topology.chip.flops * topology.chips
    speed = flops / flops_per_token(work.config, work.seq_len)
    seconds = batch_size * work.seq_len / speed
    command = _train_command(passed_on | {"batch_size": batch_size} | layout)
    facts = {
        "topology": topology.name,
        "chips": topology.chips,
        "fits": fits,
        "peak_bytes": compiled.peak_bytes,
        "chip_bytes": memory,
        "attention": compiled.attention,
        "collectives": compiled.collectives,
        **layout,
        "compile_seconds": round(compiled.seconds, 1),
        "estimate": {"mfu": flags.mfu, "tokens_per_s": speed, "step_seconds": seconds},
        "command": command if fits else None,
    }
    memory_use = f"{compiled.peak_bytes / GIB:.2f} GiB of {memory / GIB:.2f} GiB a chip"
    in_words = {
        "topology": f"{topology.name}, {topology.chips} chips",
        "memory": f"{memory_use}: {'fits' if fits else 'does not fit'}",
        "layout": layout,
        "attention": compiled.attention,
        "collectives": compiled.collectives or None,
        "estimate": f"{speed:,.0f} tokens/s, {seconds:.3g} s a step and "
        f"{seconds * steps / 3600:.3g} h for {steps:,} steps, "
        f"if MFU is {flags.mfu:.0%} (not measured)",
        "command": facts["command"],
    }
    show(facts if flags.json else in_words, flags.json)
    if not fits:
        raise CheckFailed(
            f"The step needs {memory_use}. Choose a larger slice, a shorter --seq-len or "
            "--precision bfloat16, and leave the mesh, microbatch and remat to be chosen."
        )


def _train_command(settings: Mapping[str, Any]) -> str:
    words = ["minillm", "train", "--data", "DATA", "--out", "RUN"]
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
    return shlex.join(words)
