"""Where a run's batches come from: the files that `--data` names, or the caller."""

from dataclasses import dataclass

from etils import epath

from minillm_jax._copies import INCOMPLETE, local_copy
from minillm_jax._data.batches import BatchSource, Sequences, shuffled
from minillm_jax._data.files import digest, find_files
from minillm_jax._data.prepare import Preparation, open_prepared, prepare
from minillm_jax._data.store import HEADER, Header, Store, open_store, read_header
from minillm_jax._data.tokenizer import CHAT_TEMPLATE, TOKENIZER, Companions, Tokenizer
from minillm_jax._errors import log, require
from minillm_jax._files import exists, holds
from minillm_jax._model import traits
from minillm_jax._train import hosts
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.trainee import Trainee

CALLERS = "the caller's batches"
OTHER_DATA = "The data differs from what this run trained on; give the same, or another --out."


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    data: tuple[str, ...]
    named_now: bool
    """Whether `data` was given at this start, and is not just remembered."""
    trained_on: str | None
    """The fingerprint of the data of a run under way."""
    tokenizer: str | None
    chat_template: str | None
    text_column: str | None
    validation_fraction: float
    for_raw_files: tuple[str, ...]
    """The settings given that have no effect on tokens."""
    validating: bool
    batch_size: int
    seq_len: int
    seed: int
    shuffle: int
    counts_rows: bool
    """Whether the loss is a mean over rows, and so would count a row of padding."""


@dataclass(frozen=True)
class Feed:
    batches: BatchSource
    batch_size: int
    fingerprint: str
    companions: Companions
    validation: Sequences | None = None
    packed: bool = False


def from_files(settings: DataSettings, model: Trainee, own: epath.Path) -> Feed:
    """`own` is where the run keeps the tokens of raw files."""
    tokenizer, vocab_size = (
        _tokenizer(settings, model),
        traits.vocab_size(model.module, settings.seq_len),
    )
    trained_on = settings.trained_on
    with hosts.together():  # A start that was refused can have left other tokens there.
        header = (
            read_header(own)[0] if exists(own / HEADER) and not exists(own / INCOMPLETE) else None
        )
        kept = header is not None and header.fingerprint == trained_on
    store = None if kept and not settings.named_now else open_prepared(settings.data)
    if store is None:
        require(settings.data, "Give --data: a file, a folder or a prepared store.")
        with hosts.together():
            if hosts.is_first() and not kept:
                how = Preparation(
                    tokenizer=tokenizer,
                    vocab_size=vocab_size if model.is_fresh else None,
                    text_column=settings.text_column,
                    chat_template=settings.chat_template,
                    validation_fraction=settings.validation_fraction,
                )
                _prepare_own(settings, own, how, header)
                if tokenizer is None and model.config is None and exists(own / TOKENIZER):
                    log.warning(
                        "The module came with no tokenizer, so one was trained on the data. If its "
                        "weights have learnt another, start again with tokenizer=."
                    )
        store = open_store(local_copy(own))
        if trained_on and settings.named_now:
            require(store.sources == digest(find_files(settings.data)), OTHER_DATA)
    else:
        _note_unused(settings)
    require(trained_on in (None, store.fingerprint), OTHER_DATA)
    store.require_fits(vocab_size, tokenizer, settings.chat_template)
    if tokenizer is None and store.tokenizer:
        tokenizer = store.tokenizer.with_chat_template(settings.chat_template)
    pack = store.train.kind == "examples" and model.can_pack
    return _feed(store, settings, _companions(store, model.companions, tokenizer), pack)


def _prepare_own(
    settings: DataSettings, own: epath.Path, how: Preparation, there: Header | None
) -> None:
    require(
        not any(holds(path, own.parent) and holds(own.parent, path) for path in settings.data),
        f"{own.parent} is the folder of the data, which would then change; choose another --out.",
    )
    # The first release did not mark its stores, but one of these very files can be made again.
    require(
        there is None
        or there.made_by_a_run
        or (read_header(own)[1] == 1 and there.sources == digest(find_files(settings.data))),
        f"{own} is a store that train did not write; give it as --data, or choose another --out.",
    )
    prepare(
        settings.data,
        own,
        how,
        force=bool(there),
        also_reads=[settings.tokenizer],
        for_its_run=True,
    )


def from_caller(settings: DataSettings, model: Trainee, batches: OwnBatches) -> Feed:
    require(settings.trained_on in (None, CALLERS), "This run trains on files; give data=.")
    _note_unused(settings)
    tokenizer, shape = _tokenizer(settings, model), (settings.batch_size, settings.seq_len)
    source = batches.source(
        shape,
        traits.vocab_size(model.module, settings.seq_len),
        lambda: model.can_pack,
        can_fill=not settings.counts_rows,
    )
    companions = model.companions | (tokenizer.files if tokenizer else {})
    return Feed(source, settings.batch_size, CALLERS, companions)


def _note_unused(settings: DataSettings) -> None:
    if unused := " and ".join(settings.for_raw_files):
        log.warning("The data is tokens already, so %s can have no effect.", unused)


def _tokenizer(settings: DataSettings, model: Trainee) -> Tokenizer | None:
    tokenizer = Tokenizer.of_model(model.companions, settings.tokenizer)
    if tokenizer and settings.chat_template:
        before, tokenizer = tokenizer, tokenizer.with_chat_template(settings.chat_template)
        require(
            settings.trained_on in (None, CALLERS)
            or tokenizer.chat_template == before.chat_template,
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


def _feed(store: Store, settings: DataSettings, companions: Companions, pack: bool) -> Feed:
    sequences = Sequences(store.train, settings.seq_len, pack=pack)
    held_out = None
    if (split := store.validation) and (split.mask is None or split.mask.any()):
        held_out = Sequences(split, settings.seq_len, whole=True, pack=pack) or None
    if held_out is None and settings.validating:
        log.info("None of the data is held out, so there will be no validation loss.")
    batches = shuffled(sequences, settings.batch_size, settings.seed, settings.shuffle)
    return Feed(batches, settings.batch_size, store.fingerprint, companions, held_out, pack)
