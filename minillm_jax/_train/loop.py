"""The training loop. The host stays one step ahead of the devices, so they never wait for it."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from minillm_jax._data.batches import on_devices
from minillm_jax._errors import CheckFailed, log, some_of, writing
from minillm_jax._evaluate import Scorer
from minillm_jax._progress import Advance, progress
from minillm_jax._storage.checkpoint_writer import Writer
from minillm_jax._storage.companions import with_companions
from minillm_jax._storage.run_folder import BASE, RunFolder
from minillm_jax._train import hosts
from minillm_jax._train.allocator import release_freed_memory
from minillm_jax._train.events import Callback, Event, Listener
from minillm_jax._train.feed import Feed
from minillm_jax._train.metrics import MetricsLog, open_metrics
from minillm_jax._train.own_batches import OutOfBatches
from minillm_jax._train.state import TrainState
from minillm_jax._train.step import StepPlan, StepResult
from minillm_jax._train.trainee import Trainee
from minillm_jax._train.validation import validation_metrics

PROFILED_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Cadence:
    steps: int
    save_every: int
    keep: int
    eval_every: int
    eval_sequences: int
    profile: bool
    peak_tflops: float | None
    save_at: tuple[str, ...]
    learning_dynamics: bool

    def is_due(self, every: int, done: int) -> bool:
        return every > 0 and (done % every == 0 or done == self.steps)

    def keeps(self, done: int) -> bool:
        is_in_log = "log" in self.save_at and done & (done - 1) == 0
        return is_in_log or done in self.named_steps

    def saves(self, done: int) -> bool:
        is_due = self.is_due(self.save_every, done) if done else self.learning_dynamics
        return is_due or self.keeps(done)

    @functools.cached_property
    def named_steps(self) -> set[int]:
        return {int(step) for step in self.save_at if step != "log"}


class Loop:
    def __init__(
        self,
        run: RunFolder,
        cadence: Cadence,
        plan: StepPlan,
        feed: Feed,
        model: Trainee,
        callbacks: Sequence[Listener] = (),
        tokens_at_peak: float | None = None,
    ) -> None:
        assert plan.objective.run.mesh is not None
        self.run, self.cadence, self.plan, self.feed = run, cadence, plan, feed
        self.model, self.callbacks, self.mesh = model, callbacks, plan.objective.run.mesh
        self.scorer = Scorer(plan.objective, feed.batch_size // plan.microbatches)
        self.writer, self.tokens_at_peak = Writer(), tokens_at_peak
        self.metrics: MetricsLog | None = None
        self.clock = time.perf_counter()
        self.saved, self.best_loss = 0, math.inf

    def train(self, state: TrainState, done: int) -> TrainState:
        stop, self.saved = hosts.StopRequest(self.mesh), done
        if (best := self.run.best(until=done)) is not None:
            self.best_loss = best.val_loss
        with contextlib.ExitStack() as stack:
            stack.enter_context(stop.listening())
            if hosts.is_first():
                self.metrics = stack.enter_context(open_metrics(self.run.path, done))
            stack.callback(self.writer.wait)
            self._begin(state, done)
            for callback in (x for x in self.callbacks if isinstance(x, Callback)):
                callback.on_start(done, functools.partial(self._copy_of_model, state))
                stack.callback(callback.on_end)
            advance = stack.enter_context(progress("Training", self.cadence.steps, done))
            state, done, signalled = self._steps(state, done, stop, advance)
            self.writer.wait()
            hosts.gather(0)  # No host may return before the first has committed.
        if done < self.cadence.steps:
            log.warning("Stopped and saved at step %d; the same command resumes the run.", done)
            raise KeyboardInterrupt if signalled == signal.SIGINT else SystemExit(128 + signalled)
        log.info("Finished step %d; the run is in %s.", done, self.run.path)
        return state

    def _begin(self, state: TrainState, done: int) -> None:
        with hosts.together():
            steps = self.run.steps()
            for step in filter(self.cadence.keeps, steps if hosts.is_first() else ()):
                self.run.keep(step)
        cadence = self.cadence
        missed = {x for x in cadence.named_steps if not done <= x <= cadence.steps} - {*steps}
        if missed:
            log.warning(
                "This launch does not reach --save-at %s.", some_of([*map(str, sorted(missed))])
            )
        if not steps and self.model.constants:
            folder, base = self.run.path / BASE, state.parted(self.model.constants)[0]
            with hosts.together(), writing(folder):
                if hosts.is_first():
                    self.run.begin_base()
            self.writer.save(folder, base.stored(), 0, None, on_commit=lambda: None)
            self.writer.wait()
        if not steps and cadence.saves(0):
            self._save(state, 0, None)

    def _steps(
        self, state: TrainState, done: int, stop: hosts.StopRequest, advance: Advance
    ) -> tuple[TrainState, int, int]:
        cadence, schedule = self.cadence, self.plan.optimizer.schedule
        take_step = self.plan.step
        traced_from = min(done + 2, cadence.steps - 1)  # Past the compilation, if there is room.
        unwritten, signalled, self.clock = None, 0, time.perf_counter()
        with contextlib.ExitStack() as trace:
            while done < cadence.steps and not signalled:
                if cadence.profile and done == traced_from:
                    trace.enter_context(_profiled(self.run.path / "profile"))
                try:
                    batch = on_devices(self.feed.batches, done, self.feed.batch_size, self.mesh)
                except OutOfBatches:
                    if unwritten:
                        self._write(unwritten, advance)
                    if done > self.saved:
                        self._save(state, done, None)
                    raise
                lr = schedule.learning_rate(done) if schedule else None
                state, result = take_step(state, batch, np.int32(done), np.float32(lr or 0))
                done += 1
                self.writer.raise_if_failed()
                if unwritten:
                    self._write(unwritten, advance)
                validating = self.feed.validation and cadence.is_due(cadence.eval_every, done)
                row = functools.partial(
                    self._row, done, lr, result, batch.tokens.size, state if validating else None
                )
                unwritten = Event(done, row, functools.partial(self._copy_of_model, state))
                # Every host must validate, whatever its callbacks ask for.
                val_loss = unwritten.metrics["val_loss"] if validating else None
                self._call_back(unwritten)
                signalled = stop.agreed()
                saving = cadence.saves(done) or signalled
                # A CPU may have taken the step on this thread, and then there is no wait to hide.
                if validating or saving or (jax.process_count() == 1 and result.loss.is_ready()):
                    self._write(unwritten, advance)
                    unwritten = None
                    if saving or (val_loss is not None and val_loss < self.best_loss):
                        self._save(state, done, val_loss)
                    self.clock = time.perf_counter()
                if done == traced_from + PROFILED_STEPS:
                    trace.close()
        return state, done, signalled

    def _row(
        self,
        step: int,
        lr: float | None,
        result: StepResult,
        tokens: int,
        validate: TrainState | None,
    ) -> dict[str, float]:
        """Waits for a step, and validates the state if there is one."""
        loss, grad_norm, own = jax.tree.map(float, jax.device_get(result))
        before, self.clock = self.clock, time.perf_counter()
        row = {"step": step, "loss": loss} | ({} if lr is None else {"lr": lr})
        row |= {"grad_norm": grad_norm, "tokens_per_s": round(tokens / (self.clock - before), 1)}
        if self.tokens_at_peak:
            row["mfu"] = tokens / (self.clock - before) / self.tokens_at_peak
        if validate is not None:
            sets, most = self.feed.validation, self.cadence.eval_sequences
            own |= validation_metrics(self.scorer, sets, validate.of_module, most)
        if not all(map(math.isfinite, (loss, grad_norm, own.get("val_loss", 0)))):
            raise CheckFailed(
                f"Step {step} is not finite (loss {loss}, gradient norm {grad_norm}, "
                f"validation loss {own.get('val_loss')}), so training stopped and did not save it. "
                "Start a run with a lower --lr, using --init to keep the last checkpoint's weights."
            )
        return row | own

    def _call_back(self, event: Event) -> None:
        try:
            for callback in self.callbacks:
                callback(event)
        finally:
            event._close()

    def _copy_of_model(self, state: TrainState) -> Any:
        model = self.model.holding(jax.tree.map(jnp.copy, state.of_module))
        return with_companions(model, self.feed.companions)

    def _write(self, event: Event, advance: Advance) -> None:
        row = event.metrics
        if self.metrics:
            self.metrics.write(row)
            if event.samples:
                self.metrics.write_samples(event.step, event.samples)
        line = "step {step}  loss {loss:.4f}  {tokens_per_s:,.0f} tokens/s"
        advance(1, (line + "  MFU {mfu:.1%}" * bool(self.tokens_at_peak)).format(**row))
        if "val_loss" in row:
            each = [
                f"{x.name} {row[f'val_loss/{x.name}']:.4f}" for x in self.feed.validation if x.name
            ]
            sets = f" ({', '.join(each)})" if len(each) > 1 else ""
            log.info("Step %d: validation loss %.4f%s.", event.step, row["val_loss"], sets)

    def _save(self, state: TrainState, step: int, val_loss: float | None) -> None:
        self.writer.wait()
        release_freed_memory()
        with hosts.together(), writing(f"The checkpoint {self.run.checkpoint_path(step)}"):
            if self.metrics:
                self.metrics.make_durable()
                self.run.begin_checkpoint(step, self.cadence.keeps(step))
        changing = state.parted(self.model.constants)[1]
        self.writer.save(
            *(self.run.checkpoint_path(step), changing.stored(), step, val_loss),
            on_commit=lambda: self.run.prune(step, self.cadence.keep),
        )
        self.saved = step
        self.best_loss = min(self.best_loss, math.inf if val_loss is None else val_loss)


@contextlib.contextmanager
def _profiled(folder: epath.Path) -> Iterator[None]:
    """Like the rest of what TensorBoard shows, a trace is not worth stopping a run for."""
    jax.profiler.start_trace(str(folder))
    try:
        yield
    finally:
        try:
            jax.profiler.stop_trace()
        except (RuntimeError, OSError) as error:
            log.warning("The profile could not be written (%s).", error)
