"""The training loop. The host stays one step ahead of the devices, so they never wait for it."""

import contextlib
import dataclasses
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from minillm_jax._base.errors import CheckFailed, HostFault, InputError, log, some_of, writing
from minillm_jax._base.progress import Advance, progress
from minillm_jax._checkpoint.checkpoint_writer import Writer
from minillm_jax._checkpoint.retention import Retention
from minillm_jax._checkpoint.run_folder import BASE, RunFolder
from minillm_jax._checkpoint.sidecars import with_sidecars
from minillm_jax._data.batches.batch import on_devices
from minillm_jax._train import hosts
from minillm_jax._train.devices.allocator import release_freed_memory
from minillm_jax._train.devices.mfu import tokens_at_peak
from minillm_jax._train.events import Callback, Event, Listener
from minillm_jax._train.feed.feed import Feed
from minillm_jax._train.logs.metrics import MetricsLog, open_metrics
from minillm_jax._train.scoring import Scorer, validation_metrics
from minillm_jax._train.setup.job import Job
from minillm_jax._train.state import TrainState
from minillm_jax._train.step import Step, StepResult

PROFILED_STEPS = 3
STOPPED = "Stopped and saved at step %d; the same command resumes the run."
ENDS_WORSE = (
    "The run ends worse than it began: its validation loss is %.4f, and was %.4f before training. "
    "Its best checkpoint has %.4f. Try a lower --lr, or fewer --steps."
)


class Loop:
    """Takes a job's steps, and logs, validates and saves between them."""

    def __init__(
        self, run_dir: RunFolder, job: Job, step: Step, feed: Feed, callbacks: Sequence[Listener]
    ) -> None:
        assert step.execution.mesh is not None
        self.run_dir, self.job, self.step, self.feed = run_dir, job, step, feed
        self.model, self.callbacks, self.mesh = job.model, callbacks, step.execution.mesh
        self.config = job.config.checkpoint
        self.scorer = Scorer(step.objective, feed.batch_size // step.execution.microbatches)
        self.writer, self.tokens_at_peak = Writer(), tokens_at_peak(job)
        self.metrics: MetricsLog | None = None
        self.clock = time.perf_counter()
        self.saved, self.best_loss, self.has_a_fallback = 0, math.inf, False
        self.last_val_loss: float | None = None

    def train(self, state: TrainState, done: int, is_fine_tuning: bool = False) -> TrainState:
        stop, self.saved = hosts.StopRequest(self.mesh), done
        self.retention, self.record = Retention(self.run_dir, done), self.run_dir.record()
        self.best_loss = self.retention.best_loss
        with contextlib.ExitStack() as stack:
            stack.enter_context(stop.listening())
            if hosts.is_first():
                self.metrics = stack.enter_context(open_metrics(self.run_dir.path, done))
            stack.callback(self.writer.wait)
            if is_fine_tuning and self.feed.validation and self.config.eval_every:
                self._validate_the_start(state, done)
            self._begin(state, done)
            for callback in (x for x in self.callbacks if isinstance(x, Callback)):
                callback.on_start(done, functools.partial(self._copy_of_model, state))
                stack.callback(callback.on_end)
            advance = stack.enter_context(progress("Training", self.job.steps, done))
            state, done, signalled = self._steps(state, done, stop, advance)
            is_over_keep = self.config.keep == 1 and self.has_a_fallback
            if is_over_keep and not signalled and self._gives_a_finite_loss(state, done):
                self._prune_the_fallback()
            self.writer.wait()
            hosts.gather(0)  # No host may return before the first has committed.
            if done < self.job.steps or stop.failure:  # Here, so that `on_end` can see the cause.
                log.warning(STOPPED, done)
                if stop.failure or signalled == signal.SIGINT:
                    raise stop.failure or KeyboardInterrupt
                raise SystemExit(128 + signalled)
        first, last = self.record.first_val_loss, self.last_val_loss
        if first is not None and last is not None and last > first:
            log.warning(ENDS_WORSE, last, first, min(self.best_loss, last))
        log.info("Finished step %d; the run is in %s.", done, self.run_dir.path)
        return state

    def _validate_the_start(self, state: TrainState, done: int) -> None:
        loss = self._validation(state)["val_loss"]
        log.info("Step %d: validation loss %.4f.", done, loss)
        if math.isfinite(loss):
            self.record = dataclasses.replace(self.record, first_val_loss=loss)
        with hosts.all_or_fail(), writing(self.run_dir.path):
            if hosts.is_first():
                self.run_dir.amend(first_val_loss=self.record.first_val_loss)

    def _validation(self, state: TrainState) -> dict[str, float]:
        sets, most = self.feed.validation, self.config.eval_sequences
        return validation_metrics(self.scorer, sets, state.of_module, most)

    def _begin(self, state: TrainState, done: int) -> None:
        with hosts.all_or_fail():
            steps = self.run_dir.steps()
            for step in filter(self.config.keeps, steps if hosts.is_first() else ()):
                self.run_dir.keep(step)
        missed = {x for x in self.config.named_steps if not done <= x <= self.job.steps} - {*steps}
        if missed:
            log.warning(
                "This launch does not reach --save-at %s.", some_of([*map(str, sorted(missed))])
            )
        if not steps and self.model.constants:
            folder, base = self.run_dir.path / BASE, state.parted(self.model.constants)[0]
            with hosts.all_or_fail(), writing(folder):
                if hosts.is_first():
                    self.run_dir.begin_base()
            self.writer.save(folder, base.stored(), 0, None, on_commit=lambda: None)
            self.writer.wait()
        if not steps and (self.job.origin or self.job.saves_at(0)):  # Its source may be pruned.
            self._save(state, done, self.record.first_val_loss)

    def _steps(
        self, state: TrainState, done: int, stop: hosts.StopRequest, advance: Advance
    ) -> tuple[TrainState, int, int]:
        job, schedule = self.job, self.step.optimizer.schedule
        take_step = self.step.compiled
        traced_from = min(done + 2, job.steps - 1)  # Past the compilation, if there is room.
        unwritten, signalled, self.clock = None, 0, time.perf_counter()
        with contextlib.ExitStack() as trace:
            while done < job.steps and not signalled:
                if job.config.monitoring.profile and done == traced_from:
                    trace.enter_context(_profiled(self.run_dir.path / "profile"))
                lr = schedule.learning_rate(done) if schedule else None
                try:
                    batch = on_devices(self.feed.batches, done, self.feed.batch_size, self.mesh)
                    state, result = take_step(state, batch, np.int32(done), np.float32(lr or 0))
                except BaseException as error:
                    stop.fail(error)
                    if done > self.saved and _can_save_after(error, state):
                        if unwritten:
                            self._write(unwritten, advance)
                        self._save(state, done, None)
                        self.writer.wait()
                        log.warning(STOPPED, done)
                    raise
                done += 1
                self.writer.raise_if_failed()
                if unwritten:
                    self._write(unwritten, advance)
                validating = self.feed.validation and job.validates_at(done)
                row = functools.partial(self._row, done, lr, result, batch.tokens.size)
                unwritten, val_loss = self._called_back(done, row, state, bool(validating), stop)
                signalled = stop.agreed()
                saving = job.saves_at(done) or signalled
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
            own |= self._validation(validate)
        if not all(map(math.isfinite, (loss, grad_norm, own.get("val_loss", 0)))):
            raise CheckFailed(
                f"Step {step} is not finite (loss {loss}, gradient norm {grad_norm}, "
                f"validation loss {own.get('val_loss')}), so training stopped and did not save it. "
                "Start a run with a lower --lr, and --init to keep an earlier checkpoint's weights."
            )
        return row | own

    def _called_back(
        self,
        step: int,
        row: Callable[[TrainState | None], dict[str, float]],
        state: TrainState,
        validating: bool,
        stop: hosts.StopRequest,
    ) -> tuple[Event, float | None]:
        """The step's event once the callbacks have had it, and its validation loss."""
        copy = functools.partial(self._copy_of_model, state)
        event, val_loss = Event(step, functools.partial(row, None), copy), None
        if validating:  # Every host must, whatever its callbacks ask for.
            validated = Event(step, functools.partial(row, state), copy)
            try:
                val_loss, event = validated.metrics["val_loss"], validated
            except Exception as error:
                if not _can_save_after(error, state):
                    raise
                stop.fail(error)
        try:
            for callback in () if stop.failure else self.callbacks:
                callback(event)
        except BaseException as error:
            stop.fail(error)
        finally:
            event._close()
        return event, val_loss

    def _copy_of_model(self, state: TrainState) -> Any:
        model = self.model.holding(jax.tree.map(jnp.copy, state.of_module))
        return with_sidecars(model, self.feed.sidecars)

    def _write(self, event: Event, advance: Advance) -> None:
        row = event.metrics
        if self.config.keep == 1 and event.step == self.saved + 1:
            self._prune_the_fallback()
        if self.metrics:
            self.metrics.write(row)
            if event.samples:
                self.metrics.write_samples(event.step, event.samples)
        line = "step {step}  loss {loss:.4f}  {tokens_per_s:,.0f} tokens/s"
        advance(1, (line + ("  MFU {mfu:.1%}" if self.tokens_at_peak else "")).format(**row))
        if "val_loss" in row:
            self.last_val_loss = row["val_loss"]
            each = [
                f"{x.name} {row[f'val_loss/{x.name}']:.4f}" for x in self.feed.validation if x.name
            ]
            sets = f" ({', '.join(each)})" if len(each) > 1 else ""
            log.info("Step %d: validation loss %.4f%s.", event.step, row["val_loss"], sets)

    def _save(self, state: TrainState, step: int, val_loss: float | None) -> None:
        self.writer.wait()
        release_freed_memory()
        with hosts.all_or_fail(), writing(f"The checkpoint {self.run_dir.checkpoint_path(step)}"):
            if self.metrics:
                self.metrics.make_durable()
                self.run_dir.begin_checkpoint(step, self.config.keeps(step))

        def after_the_commit() -> None:
            if not self.record.has_saved:
                self.run_dir.amend(has_saved=True)
                self.record = dataclasses.replace(self.record, has_saved=True)
            self.retention.add(step, val_loss)
            self.retention.prune(max(self.config.keep, 2))  # This one has yet to give a step.

        arrays = state.parted(self.model.constants)[1].stored()
        folder = self.run_dir.checkpoint_path(step)
        self.writer.save(folder, arrays, step, val_loss, after_the_commit, self._base_digest)
        self.saved, self.has_a_fallback = step, bool(self.saved) or self.job.saves_at(0)
        self.best_loss = min(self.best_loss, math.inf if val_loss is None else val_loss)

    @functools.cached_property
    def _base_digest(self) -> str | None:
        return self.run_dir.base().digest if self.model.constants and hosts.is_first() else None

    def _gives_a_finite_loss(self, state: TrainState, done: int) -> bool:
        """The last checkpoint takes no further step, so it is scored on its own batch."""
        if self.last_val_loss is not None:
            return True
        rows = self.feed.batch_size // self.step.execution.microbatches
        batch = on_devices(self.feed.batches, done - 1, rows, self.mesh)
        return math.isfinite(self.scorer.loss_of(state.of_module, batch))

    def _prune_the_fallback(self) -> None:
        def prune() -> None:
            with writing(self.run_dir.checkpoints):
                self.retention.prune(1)

        if hosts.is_first():
            self.writer.then(prune)


def _can_save_after(error: BaseException, state: TrainState) -> bool:
    """Hosts save together, so each must have met the error."""
    is_shared = isinstance(error, InputError) and not isinstance(error, HostFault)
    is_whole = not any(array.is_deleted() for array in jax.tree.leaves(state))
    is_alone = jax.process_count() == 1
    return is_whole and (is_shared or is_alone) and not isinstance(error, CheckFailed)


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
