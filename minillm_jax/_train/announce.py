"""What `train` says before its first step."""

import json
import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import jax

from minillm_jax._base.errors import log, some_of
from minillm_jax._checkpoint import migrations
from minillm_jax._data.batches.view import LEGEND, shown
from minillm_jax._data.read.records import MASKED
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._ops import cpu
from minillm_jax._train.devices.placement import placement_settings
from minillm_jax._train.feed.feed import Feed
from minillm_jax._train.settings.parse import in_words
from minillm_jax._train.settings.recipe import Recipe
from minillm_jax._train.setup.branch import FLAGS, Origin
from minillm_jax._train.setup.job import Job
from minillm_jax._train.setup.resume import PLACED
from minillm_jax._train.step import Step

MOST_SOURCES = 100
LONGEST_RUN = 300
TO_SCALE = "In a new run, --scale-schedule fits the whole schedule to its length."


def announce_step(job: Job, step: Step, done: int) -> None:
    stored = (job.before and job.before.settings) or {}  # Those of the run's last start.
    announce_placement(job, step, {} if job.origin else stored, 0 if job.origin else done)
    if job.origin:
        _announce_branch(job.origin, job.record.settings or {})
    _announce_optimizers(step)
    precision, record = step.execution.precision, job.record
    has_own_code = record.module or record.loss_fn
    if migrations.predates_corrections(job.before) and has_own_code and precision != "float32":
        log.warning(
            "The precision %s now reaches the matmuls of your own code too, so this run rounds "
            "differently from here on.",
            precision,
        )
    steps_before = job.steps if job.origin else stored.get("steps", job.steps)
    _announce_schedule(step.optimizer.schedule, job.steps, steps_before, job.given)


def _announce_branch(origin: Origin, settings: Mapping[str, Any]) -> None:
    before, now = origin.record.settings or {}, json.loads(json.dumps(settings))
    changes = [
        f"\n  {name}: {in_words(before[name])} -> {in_words(value)}"
        for name, value in now.items()
        if name not in (*FLAGS, *PLACED) and before.get(name, value) != value
    ]
    log.warning(
        "Branched from step %d of %s, with %s",
        origin.step,
        origin.run.path,
        f"these changes:{''.join(changes)}" if changes else "no setting changed.",
    )


def announce_data(feed: Feed, steps: int, is_fine_tuning: bool) -> None:
    steps -= feed.branch.step if feed.branch else 0
    for supply in feed.supplies[:MOST_SOURCES]:
        count, header = len(supply.sequences), supply.data.store.header
        epochs = steps * feed.batch_size * supply.share / count
        log.info(
            "Data: %s has %s tokens in %s sequences, and gets %.3g%% of %s steps: %.3g epochs.",
            supply.data.name,
            f"{len(supply.sequences.split.tokens):,}",
            f"{count:,}",
            100 * supply.share,
            f"{steps:,}",
            epochs,
        )
        if header and header.report.other_fields and supply.data.is_own:
            log.info("Its other fields are not used: %s.", some_of(header.report.other_fields))
    if len(feed.supplies) > MOST_SOURCES:
        log.info("Data: and %d more sources.", len(feed.supplies) - MOST_SOURCES)
    examples = [x for x in feed.supplies if x.sequences.split.kind in MASKED]
    for supply in (examples or feed.supplies)[: bool(examples or is_fine_tuning)]:
        tokenizer = supply.data.store.tokenizer or Tokenizer.of_model(feed.sidecars, None)
        first = [supply.sequences[row][0] for row in range(supply.sequences.group)]
        text = shown(first, tokenizer, LONGEST_RUN)
        log.info("The model will see this; %s:\n%s", LEGEND, text)


def announce_placement(job: Job, step: Step, stored: Mapping[str, Any], done: int) -> None:
    execution, layout = step.execution, placement_settings(job, step.execution)
    count = f"{step.objective.trainable_parameters:,}"
    count += f" of {job.model.skeleton.parameters:,}" if job.frozen else ""
    log.info(
        "Training %s parameters on %d x %s, %d x %d tokens a step (%s).",
        count,
        jax.device_count(),
        jax.devices()[0].device_kind,
        *job.batch_shape,
        ", ".join(f"{name} {value}" for name, value in layout.items()),
    )
    if job.model.has_attention:
        log.info("Attention: %s (%s).", execution.kernel, execution.why_this_kernel)
        if execution.forms == "cpu":
            log.info("Products and loss: our kernels for CPUs.")
        elif execution.platform == "cpu":
            why = cpu.obstacle(execution) or execution.why_this_kernel
            log.info("Products and loss: xla (our faster kernels are off, as %s).", why)
    if done:
        log.info("Resuming from step %d.", done)
    if moved := [name for name, now in layout.items() if stored.get(name) not in (None, now)]:
        log.warning(
            "With another %s, the run rounds differently from here, and may draw other dropout.",
            " and ".join(moved),
        )


def _announce_optimizers(step: Step) -> None:
    if not (matrices := step.optimizer.matrices):
        return
    weights = step.objective.skeleton.weights
    rest = [name for name in weights if name not in (*matrices, *step.objective.frozen)]
    for optimizer, names in (("Muon", matrices), ("AdamW", rest)):
        count = sum(math.prod(weights[name].shape) for name in names)
        kinds = dict.fromkeys(re.sub(r"\.[0-9]+\.", ".*.", name) for name in names)
        log.info(
            "%s trains %s parameters: %s.", optimizer, f"{count:,}", some_of(kinds, 40) or "none"
        )


def _announce_schedule(
    recipe: Recipe | None, steps: int, steps_before: int, given: Mapping[str, Any]
) -> None:
    if recipe is None:
        return
    if steps > steps_before:
        first, last = map(recipe.learning_rate, (steps_before, steps - 1))
        log.warning(
            "Extending the run from %d to %d steps. Its schedule stays as it was, so the new steps "
            "get a learning rate from %.3g to %.3g.",
            steps_before,
            steps,
            first,
            last,
        )
    elif steps < recipe.warmup_steps:
        log.warning(
            "The run ends inside its warmup of %d steps, at %.3g%% of the peak learning rate. %s",
            recipe.warmup_steps,
            100 * steps / recipe.warmup_steps,
            TO_SCALE if steps < recipe.schedule_steps else "See --warmup-steps.",
        )
    elif steps < recipe.schedule_steps and recipe.schedule != "constant":
        log.log(
            logging.INFO if "schedule_steps" in given else logging.WARNING,
            "The run ends at step %d of a schedule of %d, with a learning rate of %.3g. %s",
            steps,
            recipe.schedule_steps,
            recipe.learning_rate(steps),
            TO_SCALE,
        )
