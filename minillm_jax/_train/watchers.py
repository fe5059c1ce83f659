"""The callbacks that settings ask for."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from minillm_jax._data.loading import batches_of
from minillm_jax._data.tokenizer import Tokenizer
from minillm_jax._errors import InputError, log, require
from minillm_jax._evaluate import evenly_spread
from minillm_jax._model.traits import vocab_size
from minillm_jax._train.dynamics import Dynamics, Rows, chosen_layers
from minillm_jax._train.events import Callback
from minillm_jax._train.feed import Feed
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.samples import Samples
from minillm_jax._train.step import StepPlan
from minillm_jax._train.tracker import Tracker, import_wandb

NEEDS = {
    **dict.fromkeys(("sample_tokens", "sample_chat"), "sample_prompts"),
    **{f"dynamics_{x}": "learning_dynamics" for x in ("layers", "position", "batch_size")},
}


def check_watchers(resolved: Resolved, given: Mapping[str, Any]) -> None:
    """What can be refused before the data is read."""
    settings, seq_len = resolved.settings, resolved.workload.seq_len
    for name, switch in NEEDS.items():
        is_turned_off = switch in given
        require(
            name not in given or is_turned_off or getattr(settings, switch),
            f"{name} needs --{switch.replace('_', '-')}.",
        )
    require(
        settings.eval_every or not settings.sample_prompts,
        "Samples are made every --eval-every steps, and that is 0.",
    )
    if settings.wandb:
        is_a_name = re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:,]{1,128}", settings.wandb)
        require(is_a_name, f"wandb is {settings.wandb!r}; give PROJECT or ENTITY/PROJECT.")
        import_wandb()
    if settings.learning_dynamics:
        require(not resolved.has_own_batches, "learning_dynamics reads batches twice; give data=.")
        chosen_layers(resolved.model.module, settings.dynamics_layers)
        require(
            -seq_len <= settings.dynamics_position < seq_len,
            f"dynamics_position is {settings.dynamics_position}, outside the {seq_len} tokens.",
        )


def watchers(resolved: Resolved, feed: Feed, plan: StepPlan, run: epath.Path) -> list[Callback]:
    settings, cadence, model = resolved.settings, resolved.cadence, resolved.model
    made: list[Callback] = []
    if settings.sample_prompts:
        if (words := Tokenizer.of_model(feed.companions, None)) is None:
            raise InputError("sample_prompts needs a tokenizer; name one with --tokenizer.")
        seq_len, is_due = (
            resolved.workload.seq_len,
            functools.partial(cadence.is_due, cadence.eval_every),
        )
        context = None if model.decoder_config else seq_len
        made.append(Samples(settings, words, vocab_size(model.module, seq_len), context, is_due))
    if settings.learning_dynamics:
        splits = functools.partial(_splits, feed, _fixed_rows(feed, settings.eval_sequences))
        how = plan.objective.run, feed.batch_size // plan.microbatches
        made.append(Dynamics(settings, model.module, *how, splits, run, cadence.saves))
    if settings.wandb:
        made.append(Tracker(settings.wandb, run, resolved.record))
    return made


def _fixed_rows(feed: Feed, most: int) -> Rows | None:
    """Those that validation scores, of its first set."""
    if not feed.validation:
        log.warning("Nothing is held out, so the learning dynamics have no fixed `val` batch.")
        return None
    sources = feed.validation[0].sequences
    pick, count = evenly_spread(sources, most)
    return batches_of(sources, pick, count, steps=1), count


def _splits(feed: Feed, fixed: Rows | None, step: int) -> dict[str, Rows]:
    """`train` is the batch that the run takes next."""
    train = (lambda _, rows: feed.batches(step, rows), feed.batch_size)
    return {"train": train} | ({"val": fixed} if fixed else {})
