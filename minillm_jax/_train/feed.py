"""Where a run's batches come from: the files that `--data` names, or the caller."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from minillm_jax._data.batches import Batch, BatchSource, Sequences, shuffled
from minillm_jax._data.files import digest, find_files
from minillm_jax._data.prepare import Preparation, open_prepared, prepare
from minillm_jax._data.store import HEADER, Store, open_store
from minillm_jax._data.tokenizer import CHAT_TEMPLATE, Companions, Tokenizer
from minillm_jax._errors import InputError, log, require
from minillm_jax._files import local_copy, read_json
from minillm_jax._model.tokens import checked_tokens
from minillm_jax._storage.run_folder import RunFolder
from minillm_jax._train import hosts
from minillm_jax._train.resolve import Resolved

OwnBatches = Callable[[int], Any] | Iterable[Any]

OTHER_DATA = "The data differs from what this run trained on; give the same, or another --out."


@dataclass(frozen=True)
class Feed:
    batches: BatchSource
    fingerprint: str
    companions: Companions
    validation: Sequences | None = None
    packed: bool = False


def from_files(
    resolved: Resolved,
    given: Iterable[str],
    run: RunFolder,
    companions: Companions,
    trained_on: str | None,
) -> Feed:
    """`companions` are those of the model, and `trained_on` the fingerprint of a run under way."""
    settings, config = resolved.settings, resolved.config
    tokenizer = _tokenizer(resolved, given, companions, resuming=trained_on is not None)
    chat_template = settings.chat_template if "chat_template" in given else None
    own = run.path / "tokens"
    with hosts.together():  # A start that was refused can have left other tokens there.
        kept = (own / HEADER).exists() and read_json(own / HEADER).get("fingerprint") == trained_on
    store = None if kept and "data" not in given else open_prepared(settings.data)
    if store is None:
        require(settings.data, "Give --data: a file, a folder or a prepared store.")
        with hosts.together():
            if hosts.is_first() and not kept:
                how = Preparation(
                    tokenizer=tokenizer,
                    vocab_size=config.vocab_size if settings.preset else None,
                    text_column=settings.text_column,
                    chat_template=chat_template,
                    validation_fraction=settings.validation_fraction,
                )
                prepare(settings.data, own, how, force=(own / HEADER).exists())
        store = open_store(local_copy(own))
        if trained_on and "data" in given:
            require(store.sources == digest(find_files(settings.data)), OTHER_DATA)
    elif unused := [name for name in ("validation_fraction", "text_column") if name in given]:
        log.warning("The data is tokens already, so %s can have no effect.", " and ".join(unused))
    require(trained_on in (None, store.fingerprint), OTHER_DATA)
    store.require_fits(config.vocab_size, tokenizer, chat_template)
    if tokenizer is None and store.tokenizer:
        tokenizer = store.tokenizer.with_chat_template(chat_template)
    return _feed(store, resolved, _companions(store, companions, tokenizer))


def from_caller(
    batches: OwnBatches, resolved: Resolved, given: Iterable[str], companions: Companions
) -> Feed:
    """A batch is ids of shape [batch, seq_len + 1], or (tokens, targets), or those and a mask."""
    shape = (resolved.settings.batch_size, resolved.seq_len)
    numbered = None if callable(batches) else enumerate(batches)
    current: dict[int, Batch] = {}

    def fetch(step: int) -> Any:
        if numbered is None:
            return batches(step)  # type: ignore[operator]
        # A resumed run passes over the batches that it has already trained on.
        for _, batch in itertools.dropwhile(lambda pair: pair[0] < step, numbered):
            return batch
        raise InputError(f"The batches ran out at step {step + 1}; give more, or fewer steps.")

    def check(batch: Any) -> Batch:
        if not isinstance(batch, tuple):
            ids = np.atleast_2d(batch)
            batch = ids[:, :-1], ids[:, 1:]
        tokens = checked_tokens(batch[0], resolved.config)
        targets = checked_tokens(batch[1], resolved.config, targets=True)
        mask = np.array(batch[2] if batch[2:] else np.ones(tokens.shape), np.float32)
        require(
            tokens.shape == targets.shape == mask.shape == shape,
            f"A batch has {tokens.shape} inputs, {targets.shape} targets and a mask of "
            f"{mask.shape}, but batch_size and seq_len are {shape}; make them agree.",
        )
        return Batch(tokens, targets, mask)

    def rows_of(step: int, rows: range) -> Batch:
        if step not in current:
            current.clear()
            current[step] = check(fetch(step))
        return jax.tree.map(lambda x: x[rows.start : rows.stop], current[step])

    tokenizer = _tokenizer(resolved, given, companions, resuming=False)
    return Feed(
        rows_of, "the caller's batches", companions | (tokenizer.files if tokenizer else {})
    )


def _tokenizer(
    resolved: Resolved, given: Iterable[str], companions: Companions, *, resuming: bool
) -> Tokenizer | None:
    settings = resolved.settings
    tokenizer = Tokenizer.of_model(companions, settings.tokenizer if "tokenizer" in given else None)
    if tokenizer and "chat_template" in given:
        before, tokenizer = tokenizer, tokenizer.with_chat_template(settings.chat_template)
        require(
            not resuming or tokenizer.chat_template == before.chat_template,
            "chat_template differs from the run's; leave it out to resume, or change --out.",
        )
    return tokenizer


def _companions(store: Store, models: Companions, tokenizer: Tokenizer | None) -> Companions:
    """The model keeps its own, unless examples teach it another chat template or EOS."""
    if tokenizer is None:
        return models
    companions, taught = models | tokenizer.files, store.tokenizer
    if taught is None or store.train.kind == "rows":
        return companions
    other_eos = taught.eos_ids[:1] != tokenizer.eos_ids[:1]
    if store.train.kind == "text":
        if other_eos:
            log.warning("The data's documents end with another EOS than the model's.")
    elif other_eos or taught.chat_template not in (None, tokenizer.chat_template):
        log.warning("The run takes the data's chat template and EOS, which are not the model's.")
        template = taught.chat_template or tokenizer.chat_template
        companions |= taught.files | ({CHAT_TEMPLATE: template.encode()} if template else {})
    return companions


def _feed(store: Store, resolved: Resolved, companions: Companions) -> Feed:
    settings = resolved.settings
    sequences = Sequences(store.train, resolved.seq_len)
    held_out = None
    if (split := store.validation) and (split.mask is None or split.mask.any()):
        held_out = Sequences(split, resolved.seq_len, whole=True) or None
    if held_out is None and settings.eval_every:
        log.info("None of the data is held out, so there will be no validation loss.")
    return Feed(
        shuffled(sequences, settings.batch_size, settings.seed),
        store.fingerprint,
        companions,
        held_out,
        sequences.packed,
    )
