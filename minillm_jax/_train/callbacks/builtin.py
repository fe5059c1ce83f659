"""The callbacks that settings ask for."""

import functools
import re

from etils import epath

from minillm_jax._base.errors import InputError, import_extra, log, require
from minillm_jax._data.batches.loading import batches_of
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._inference.tasks import Tasks, harness_model
from minillm_jax._model.traits import vocab_size
from minillm_jax._ops.execution import Execution
from minillm_jax._train.callbacks.dynamics import Dynamics, Rows, chosen_layers
from minillm_jax._train.callbacks.samples import Samples
from minillm_jax._train.callbacks.tasks import TaskScores
from minillm_jax._train.callbacks.wandb import Tracker, import_wandb
from minillm_jax._train.events import Callback
from minillm_jax._train.feed.feed import Feed
from minillm_jax._train.scoring import evenly_spread
from minillm_jax._train.setup.job import Job

NEEDS = {
    **dict.fromkeys(("sample_tokens", "sample_chat"), "sample_prompts"),
    **dict.fromkeys(("eval_limit", "eval_fewshot", "eval_chat"), "eval_tasks"),
    **{
        f"dynamics_{x}": "learning_dynamics"
        for x in ("layers", "position", "batch_size", "sequences")
    },
}


def check_callbacks(job: Job) -> None:
    """Refuses what can be refused before the data is read."""
    settings, seq_len, given = job.config.monitoring, job.seq_len, job.given
    for name, switch in NEEDS.items():
        is_turned_off = switch in given
        require(
            name not in given or is_turned_off or getattr(settings, switch),
            f"{name} needs --{switch.replace('_', '-')}.",
        )
    require(
        job.config.checkpoint.eval_every or not (settings.sample_prompts or settings.eval_tasks),
        "Samples and tasks come every --eval-every steps, and that is 0.",
    )
    if settings.eval_tasks:
        import_extra("lm_eval", "eval", "--eval-tasks")
    if settings.wandb:
        is_a_name = re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:,]{1,128}", settings.wandb)
        require(is_a_name, f"wandb is {settings.wandb!r}; give PROJECT or ENTITY/PROJECT.")
        import_wandb()
    if settings.learning_dynamics:
        require(not job.own_batches, "learning_dynamics reads batches twice; give data=.")
        chosen_layers(job.model.module, settings.dynamics_layers)
        require(
            -seq_len <= settings.dynamics_position < seq_len,
            f"dynamics_position is {settings.dynamics_position}, outside the {seq_len} tokens.",
        )


def builtin_callbacks(
    job: Job, feed: Feed, execution: Execution, run_dir: epath.Path
) -> list[Callback]:
    settings, model, seq_len = job.config.monitoring, job.model, job.seq_len
    made: list[Callback] = []
    context = None if model.decoder_config else seq_len
    if settings.sample_prompts:
        words, rows = _tokenizer(feed, "sample_prompts"), vocab_size(model.module, seq_len)
        made.append(Samples(settings, words, rows, context, job.validates_at))
    if settings.eval_tasks:
        words = _tokenizer(feed, "eval_tasks")
        require(not settings.eval_chat or words.chat_templates, "eval_chat needs a chat template.")
        tasks = Tasks(
            settings.eval_tasks, settings.eval_limit, settings.eval_fewshot, settings.eval_chat
        )
        harnessed = functools.partial(
            harness_model, precision=execution.precision, context_len=context
        )
        made.append(TaskScores(tasks, harnessed, job.validates_at))
    if settings.learning_dynamics:
        splits = functools.partial(_splits, feed, _fixed_rows(job, feed))
        rows = feed.batch_size // execution.microbatches
        made.append(
            Dynamics(settings, model.module, execution, rows, splits, run_dir, job.saves_at)
        )
    if settings.wandb:
        made.append(Tracker(settings.wandb, run_dir, job.record))
    return made


def _tokenizer(feed: Feed, setting: str) -> Tokenizer:
    if (words := Tokenizer.of_model(feed.sidecars, None)) is None:
        raise InputError(f"{setting} needs a tokenizer; name one with --tokenizer.")
    return words


def _fixed_rows(job: Job, feed: Feed) -> Rows | None:
    """Of the first validation set. PWCCA needs more rows than the OV circuit has outputs."""
    if not feed.validation:
        log.warning("Nothing is held out, so the learning dynamics have no fixed `val` batch.")
        return None
    sources, config = feed.validation[0].sequences, job.model.decoder_config
    needed = config.n_heads * config.d_model + 1 if config else 0
    usual = max(job.config.checkpoint.eval_sequences, needed)
    pick, count = evenly_spread(sources, job.config.monitoring.dynamics_sequences or usual)
    if count < needed:
        log.warning(
            "The learning dynamics have %d validation sequences, and pico-analyze's PWCCA needs "
            "%d. For that, hold out more with --validation-fraction, and see --dynamics-sequences.",
            count,
            needed,
        )
    return batches_of(sources, pick, count, steps=1), count


def _splits(feed: Feed, fixed: Rows | None, step: int) -> dict[str, Rows]:
    """`train` is the batch that the run takes next."""
    train = (lambda _, rows: feed.batches(step, rows), feed.batch_size)
    return {"train": train} | ({"val": fixed} if fixed else {})
