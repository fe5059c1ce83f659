"""The real `train` loop against PyTorch's, and against its own bare step."""

import dataclasses
import functools
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from minillm_jax._model.config import ModelConfig
from minillm_jax._train.settings.config import CheckpointConfig
from scripts.benchmarks import peers
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import (
    OURS,
    Contender,
    Lap,
    alone,
    our_versions,
    race,
    report,
    table,
    timed,
)

SAVING_STEPS = 4


@dataclass(frozen=True)
class Work:
    preset: str
    batch_size: int
    seq_len: int
    precision: str
    steps: int
    """In one lap."""

    def __str__(self) -> str:
        return f"{self.preset}, {self.batch_size} x {self.seq_len:,} tokens, {self.precision}"

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.preset(self.preset, context_len=self.seq_len)

    @property
    def settings(self) -> dict[str, Any]:
        schedule = {"warmup_steps": 0, "schedule_steps": self.steps}
        return dataclasses.asdict(self) | {"context_len": self.seq_len} | schedule

    def ids(self) -> np.ndarray:
        shape = (self.batch_size, self.seq_len + 1)
        return np.random.default_rng(0).integers(self.config.vocab_size, size=shape, dtype=np.int32)


def loop(work: Work, **settings: Any) -> Lap:
    """What `minillm train` runs, with these settings as its flags."""
    from minillm_jax import train

    # `--against` runs this on other commits, which may keep the log in another module.
    ours = (code for name, code in sys.modules.items() if name.startswith("minillm_jax._train"))
    log_class = next(code.MetricsLog for code in ours if "MetricsLog" in vars(code))
    start: Callable[..., Any] = _from_a_checkpoint if "init" in settings else train
    unwanted = ["preset"] * ("init" in settings) + ["context_len"] * ("module" in settings)
    usual = {name: value for name, value in work.settings.items() if name not in unwanted}

    def lap() -> list[float]:
        times, write = [time.perf_counter()], log_class.write

        def write_and_note(log: Any, row: Any) -> None:
            write(log, row)
            times.append(time.perf_counter())

        with tempfile.TemporaryDirectory() as folder:
            np.tile(work.ids(), 2).astype(np.uint16).tofile(f"{folder}/train.bin")
            with mock.patch.object(log_class, "write", write_and_note):
                start(**usual | settings | {"data": folder, "out": f"{folder}/run"})
        return times

    return lap


def _from_a_checkpoint(**settings: Any) -> None:
    from minillm_jax._cli.train import open_init
    from minillm_jax._train.settings.parse import checked
    from minillm_jax._train.train import launch

    given = checked(settings, "The benchmark")
    launch(given, open_init=lambda: open_init(given))


def bare_step(work: Work) -> Lap:
    import jax

    from minillm_jax._data.batches.batch import Batch, on_devices
    from minillm_jax._train.devices.allocator import allocate_on_this_thread, keep_freed_memory
    from minillm_jax._train.devices.placement import place
    from minillm_jax._train.setup.job import resolve
    from minillm_jax._train.state import first_state

    allocate_on_this_thread()
    keep_freed_memory()
    job, ids = resolve(work.settings), work.ids()
    plan = job.step(place(job, jax.devices()))
    mesh, step = plan.execution.mesh, plan.compiled
    assert mesh is not None
    arrays = job.model.first_arrays(plan.blank.of_module)
    state = first_state(arrays, plan.blank, job.optimizer, job.frozen)
    whole = Batch(ids[:, :-1], ids[:, 1:], np.ones(ids[:, 1:].shape, np.float32))
    batch = on_devices(lambda _, rows: jax.tree.map(lambda x: x[rows], whole), 0, len(ids), mesh)

    def take() -> None:
        nonlocal state
        state, result = step(state, batch, np.int32(0), np.float32(1e-4))
        jax.block_until_ready(result)

    return timed(take, work.steps)


def pytorch(work: Work, originals: Path | None, compiled: bool = False, tuned: bool = False) -> Lap:
    if tuned:
        peers.tune()
    import torch

    device = peers.device()
    module = peers.module(work.preset, originals, work.seq_len).to(device)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    ids = torch.tensor(work.ids(), device=device).long()

    def loss_of(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=work.precision != "float32"):
            logits = module(tokens)[0]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def take() -> None:
        loss = forward(ids[:, :-1], ids[:, 1:])
        loss.backward()
        if work.config.init != "pico":
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return timed(take, work.steps)


def compare(
    work: Work, originals: Path | None, rounds: int, against: Path | None = None, **more: Contender
) -> None:
    """Our twins are the peers: the same models in PyTorch, with SDPA's flash attention."""
    contenders = our_versions(functools.partial(loop, work), against, machine().platform == "cpu")
    contenders |= {f"{OURS} in {name}": other for name, other in more.items()}
    platform = machine().platform
    has_torch = importlib.util.find_spec("torch")
    if has_torch and alone(peers.device) == {"gpu": "cuda"}.get(platform, platform):
        theirs = functools.partial(pytorch, work, None, tuned=(on_cpu := platform == "cpu"))
        compiled = functools.partial(theirs, compiled=True)
        contenders[peers.tuned_name("PyTorch, compiled", on_cpu)] = compiled
        contenders[peers.tuned_name("PyTorch, eager", on_cpu)] = theirs
        if originals:
            contenders["the original, as published"] = functools.partial(pytorch, work, originals)
    _race(f"Training {work}", work, contenders, rounds)


def overhead(work: Work, save_every: int, rounds: int) -> None:
    contenders: dict[str, Contender] = {
        f"{OURS}, the bare step": functools.partial(bare_step, work),
        f"{OURS}, between checkpoints": functools.partial(loop, work),
        f"{OURS}, saving every {save_every} steps": functools.partial(
            loop, work, save_every=save_every
        ),
    }
    _race(f"Training {work}", work, contenders, rounds)


def profile_loop(work: Work, save_every: int) -> None:
    """Within one run, since two processes on a shared machine can differ by more than 3%."""
    starts, ends = alone(_step_times, work, save_every)
    whole, inside = np.diff(starts)[1:], (ends - starts)[1:-1]  # The first step compiles.
    steps = np.arange(2, work.steps)
    # A save is written while the next steps run, and on a CPU it takes its time from them.
    saving = (steps >= save_every) & (steps % save_every < SAVING_STEPS)
    step, between = inside[~saving].mean(), (whole - inside)[~saving].mean()
    save = (whole[saving].mean() - step - between) * SAVING_STEPS
    rows = [
        ["the jitted step", f"{step * 1e3:,.0f} ms", ""],
        [
            "the batch, the log and the progress bar",
            f"{between * 1e3:.1f} ms",
            f"{between / step:.2%}",
        ],
        *(
            [f"a save every {every} steps", f"{save * 1e3:,.0f} ms", f"{save / every / step:.2%}"]
            for every in (save_every, CheckpointConfig.save_every)
        ),
    ]
    table(f"Where the loop's time goes in {work}", ["", "each takes", "adds to a step"], rows)


def _step_times(work: Work, save_every: int) -> np.ndarray:
    """When each step started and ended. Waiting for it leaves the loop no way to hide its work."""
    import jax

    from minillm_jax._train.step import Step, compile_step

    times = []

    def compile_timed_step(plan: Step) -> Callable[..., Any]:
        step = compile_step(plan)

        def take(*arguments: Any) -> Any:
            start, result = time.perf_counter(), jax.block_until_ready(step(*arguments))
            times.append((start, time.perf_counter()))
            return result

        return take

    with mock.patch("minillm_jax._train.step.compile_step", compile_timed_step):
        loop(work, save_every=save_every)()
    return np.transpose(times)


def growth(work: Work, rounds: int) -> None:
    rows = []
    for seq_len in (work.seq_len, 10 * work.seq_len):
        longer = dataclasses.replace(work, seq_len=seq_len)
        [result] = race({"": functools.partial(loop, longer)}, longer.tokens, rounds).values()
        sizes = (alone(_temporary_bytes, longer), result.peak_bytes)
        seconds = longer.tokens / result.rate
        rows.append([f"{seq_len:,}", f"{seconds:.2f} s", *(f"{x / 2**20:,.0f} MiB" for x in sizes)])
    header = ["tokens", "a step", "the step's temporaries", "peak memory"]
    table(f"Training {work.preset} on one ever longer sequence", header, rows)


def _temporary_bytes(work: Work) -> int:
    import jax

    from minillm_jax._train.devices.placement import place
    from minillm_jax._train.setup.job import resolve

    job = resolve(work.settings)
    step = job.step(place(job, jax.devices())).trace(job.batch_shape, packed=False)
    memory = step.lower().compile().memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes


def _race(title: str, work: Work, contenders: dict[str, Contender], rounds: int) -> None:
    from minillm_jax._model.sizes import flops_per_token

    stated = machine().stated_peak if work.precision != "float32" else None
    peak = stated or machine().flops["float32" if work.precision == "float32" else "bfloat16"]
    results = race(contenders, work.tokens, rounds)
    ceiling = peak / flops_per_token(work.config, work.seq_len)
    report(title, results, ceiling, "MFU" if stated else "of the matmul rate")
