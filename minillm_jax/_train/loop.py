"""The training loop. The host stays one step ahead of the devices, so they never wait for it."""

import contextlib
import math
import signal
import time
from typing import NamedTuple

import jax
import numpy as np

from minillm_jax._data.batches import on_devices
from minillm_jax._errors import CheckFailed, log
from minillm_jax._evaluate import score
from minillm_jax._progress import Advance, progress
from minillm_jax._storage.checkpoint import Writer
from minillm_jax._storage.run_folder import RunFolder, flatten
from minillm_jax._train import hosts
from minillm_jax._train.allocator import release_freed_memory
from minillm_jax._train.feed import Feed
from minillm_jax._train.metrics import MetricsLog, open_metrics
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.step import StepPlan, StepResult, TrainState, compile_step

PROFILED_STEPS = 3


class _Started(NamedTuple):
    step: int
    lr: float
    result: StepResult


class Loop:
    def __init__(self, run: RunFolder, resolved: Resolved, plan: StepPlan, feed: Feed) -> None:
        self.run, self.resolved, self.plan, self.feed = run, resolved, plan, feed
        self.settings = resolved.settings
        self.writer = Writer()
        self.metrics: MetricsLog | None = None
        self.clock = time.perf_counter()
        self.best_loss = math.inf

    def train(self, state: TrainState, done: int) -> TrainState:
        assert self.plan.run.mesh is not None
        stop = hosts.StopRequest(self.plan.run.mesh)
        if (best := self.run.best(until=done)) is not None:
            self.best_loss = best.val_loss
        with contextlib.ExitStack() as stack:
            stack.enter_context(stop.listening())
            if hosts.is_first():
                self.metrics = stack.enter_context(open_metrics(self.run.path, done))
            stack.callback(self.writer.wait)
            advance = stack.enter_context(progress("Training", self.resolved.steps, done))
            state, done, signalled = self._steps(state, done, stop, advance)
        if done < self.resolved.steps:
            log.warning("Stopped and saved at step %d; the same command resumes the run.", done)
            raise KeyboardInterrupt if signalled == signal.SIGINT else SystemExit(128 + signalled)
        log.info("Finished step %d; the run is in %s.", done, self.run.path)
        return state

    def _steps(
        self, state: TrainState, done: int, stop: hosts.StopRequest, advance: Advance
    ) -> tuple[TrainState, int, int]:
        settings, total, mesh = self.settings, self.resolved.steps, self.plan.run.mesh
        assert mesh is not None
        take_step = compile_step(self.plan)
        traced_from = min(done + 2, total - 1)  # Past the compilation, if the run is long enough.
        unread, signalled, self.clock = None, 0, time.perf_counter()
        with contextlib.ExitStack() as trace:
            while done < total and not signalled:
                if settings.profile and done == traced_from:
                    trace.enter_context(jax.profiler.trace(str(self.run.path / "profile")))
                batch = on_devices(self.feed.batches, done, settings.batch_size, mesh)
                lr = self.plan.recipe.learning_rate(done)
                state, result = take_step(state, batch, np.int32(done), np.float32(lr))
                done += 1
                if unread:
                    self._report(unread, advance)
                unread, signalled = _Started(done, lr, result), stop.agreed()
                validating = settings.eval_every and (
                    done % settings.eval_every == 0 or done == total
                )
                saving = done % settings.save_every == 0 or done == total or signalled
                # A CPU may have taken the step on this thread, and then there is no wait to hide.
                if validating or saving or (jax.process_count() == 1 and result.loss.is_ready()):
                    val_loss = self._report(unread, advance, state if validating else None)
                    unread = None
                    if saving or (val_loss is not None and val_loss < self.best_loss):
                        self._save(state, done, val_loss)
                    self.clock = time.perf_counter()
                if done == traced_from + PROFILED_STEPS:
                    trace.close()
        return state, done, signalled

    def _report(
        self, started: _Started, advance: Advance, validate: TrainState | None = None
    ) -> float | None:
        """Wait for a step and log it. Returns the validation loss, if it was asked for."""
        loss, grad_norm = map(float, jax.device_get(started.result))
        before, self.clock = self.clock, time.perf_counter()
        speed = self.settings.batch_size * self.resolved.seq_len / (self.clock - before)
        row = {"step": started.step, "loss": loss, "lr": started.lr, "grad_norm": grad_norm}
        row["tokens_per_s"] = round(speed, 1)
        if validate is not None and self.feed.validation is not None:
            row["val_loss"] = score(
                *(self.plan.config, validate.weights, self.feed.validation),
                self.settings.batch_size // self.plan.microbatches,
                self.plan.run,
                most_sequences=self.settings.eval_sequences,
            ).loss
        if not all(map(math.isfinite, row.values())):
            raise CheckFailed(
                f"Step {started.step} is not finite (loss {loss}, gradient norm {grad_norm}, "
                f"validation loss {row.get('val_loss')}), so training stopped and did not save it. "
                "Start a run with a lower --lr, using --init to keep the last checkpoint's weights."
            )
        if self.metrics:
            self.metrics.write(row)
        advance(1, f"step {started.step}  loss {loss:.4f}  {speed:,.0f} tokens/s")
        if "val_loss" in row:
            log.info("Step %d: validation loss %.4f.", started.step, row["val_loss"])
        return row.get("val_loss")

    def _save(self, state: TrainState, step: int, val_loss: float | None) -> None:
        self.writer.wait()
        release_freed_memory()
        with hosts.together():
            if self.metrics:
                self.metrics.make_durable()
                self.run.remove_checkpoint(step)  # What a kill or damage left of an earlier try.
        self.writer.save(
            *(self.run.checkpoint_path(step), flatten(*state), step, val_loss),
            on_commit=lambda: self.run.prune(step, self.settings.keep),
        )
        self.best_loss = min(self.best_loss, math.inf if val_loss is None else val_loss)
