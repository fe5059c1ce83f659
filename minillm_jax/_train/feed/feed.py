"""Where a run's batches come from: the files that `--data` names, or the caller."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._checkpoint import migrations
from minillm_jax._checkpoint.run_record import Branch
from minillm_jax._data.batches.batch import BatchSource
from minillm_jax._data.batches.loading import batches_of
from minillm_jax._data.batches.sequences import Sequences, bounds_of, document_end, first_answers
from minillm_jax._data.read.records import DESCRIPTIONS, MASKED
from minillm_jax._data.store.store import Split, Store
from minillm_jax._data.text.tokenizer import CHAT_TEMPLATE, Sidecars, Tokenizer
from minillm_jax._io.paths import locate
from minillm_jax._model import traits
from minillm_jax._train.feed.overlap import refuse_leaks_from
from minillm_jax._train.feed.position import branch_of, note_restarts, order_of
from minillm_jax._train.feed.sources import DataSet, Sets, open_sets
from minillm_jax._train.feed.untrained import tokens_to_learn
from minillm_jax._train.methods.dpo import USUAL_BETA
from minillm_jax._train.objective import mean_of
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.scoring import HeldOut
from minillm_jax._train.setup.job import Job
from minillm_jax._train.trainee import Trainee

CALLERS = "the caller's batches"
FOR_RAW_FILES = ("validation_fraction", "text_column", "columns")
OF_OTHER_DATA = ("validation_data", "columns")


class Supply(NamedTuple):
    data: DataSet
    sequences: Sequences
    share: float
    """Its share of the sequences that the run reads."""


@dataclass(frozen=True)
class Feed:
    batches: BatchSource
    batch_size: int
    fingerprint: str
    sidecars: Sidecars
    supplies: Sequence[Supply] = ()
    validation: Sequence[HeldOut] = ()
    packed: bool = False
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that follow from the data."""
    branch: Branch | None = None


def open_feed(job: Job, run_dir: epath.Path) -> Feed:
    if job.own_batches:
        return _from_caller(job, job.own_batches)
    taken_over = [x for x in OF_OTHER_DATA if job.settings.get(x) and x not in job.given]
    try:
        return _from_files(job, run_dir)
    except InputError as error:
        if not (job.origin and "data" in job.given and taken_over):
            raise
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in taken_over)
        raise InputError(
            f"{error} The branch has {flags} from its source; give a flag with no value to drop it."
        ) from error


def _from_files(job: Job, run_dir: epath.Path) -> Feed:
    model = job.model
    own, vocab_size = _tokenizer(job, model), traits.vocab_size(model.module, job.seq_len)
    sets = open_sets(job, run_dir, own, vocab_size, model.is_fresh)
    if job.origin and not job.trained_on and "held-out" not in job.config.run.allow:
        refuse_leaks_from(job.origin, job, sets)
    everything = [*sets.training, *sets.validation]
    if not any(data.is_own for data in everything):
        is_split_here = any(x.store.header is None and x.store.validation for x in sets.training)
        _note_unused(job, FOR_RAW_FILES[is_split_here:])
    tokenizer = own
    for data in everything:
        store = data.store
        if not job.trained_on:  # A run under way keeps the data that it has.
            require(
                data.is_own or _has_special_tokens(store, job),
                f"{data.name} was prepared without the --special-tokens, so it lacks their ids; "
                "give the raw files as --data.",
            )
            store.require_tokenizer(tokenizer, model.sidecars, is_trained=not model.is_fresh)
        store.require_fits(vocab_size, tokenizer, job.given.get("chat_template"), data.name)
        if tokenizer is None and store.tokenizer:
            tokenizer = store.tokenizer.with_chat_template(job.given.get("chat_template"))
            if data.is_own and model.config is None:
                log.warning(
                    "The module came with no tokenizer, so one was trained on %s. If its weights "
                    "have learnt another, start again with tokenizer=.",
                    data.name,
                )
    sidecars = model.sidecars | (tokenizer.files if tokenizer else {})
    for data in sets.training:
        sidecars = _as_taught(data.store, sidecars, tokenizer)
    pack = any(x.store.train.kind == "examples" for x in everything) and model.can_pack
    eos = None
    # A branch keeps the setting through examples, which are always apart, for text that may follow.
    has_text = any(x.store.train.kind not in MASKED for x in sets.training)
    if job.config.data.separate_documents and (has_text or not job.before):
        eos, pack = document_end([x.store for x in sets.training], tokenizer, model.can_pack), True
    settled = _for_pairs(everything, job) | tokens_to_learn(job, tokenizer, sets.training)
    job = job.with_settings(settled) if settled else job
    supplies = _supplies(sets, job, vocab_size, pack, eos)
    group = supplies[0].sequences.group
    branch = branch_of(job, sets.fingerprint, group)
    start, sequences = branch or Branch(), [supply.sequences for supply in supplies]
    pick = order_of(job, start, sets.fingerprint, list(map(len, sequences)), group)
    note_restarts(job, start, sets.fingerprint)
    batch_size = job.config.batch.batch_size
    if epochs := job.config.run.epochs:
        count = sum(len(supply.sequences) for supply in supplies if supply.share)
        settled["steps"] = start.step + math.ceil(Fraction(str(epochs)) * count / batch_size)
    return Feed(
        batches=batches_of(sequences, pick, batch_size),
        batch_size=batch_size,
        fingerprint=sets.fingerprint,
        sidecars=sidecars,
        supplies=supplies,
        validation=_held_out(sets, job, vocab_size, pack, eos),
        packed=pack,
        settings=settled,
        branch=branch,
    )


def _for_pairs(sets: Sequence[DataSet], job: Job) -> dict[str, Any]:
    """The settings for preference pairs: DPO, and rows as short as can be, since none is packed."""
    others = [data for data in sets if data.store.train.kind != "pairs"]
    if others and (job.config.method.dpo_beta or len(others) < len(sets)):
        raise InputError(
            f"{others[0].name} holds {DESCRIPTIONS[others[0].store.train.kind]}, and DPO takes "
            "only records with chosen and rejected; see --columns."
        )
    if others or job.trained_on:
        return {}
    require(
        job.config.batch.batch_size % 2 == 0, "A pair is two sequences; give an even --batch-size."
    )
    settled: dict[str, Any] = (
        {} if job.loss_name else {"dpo_beta": job.config.method.dpo_beta or USUAL_BETA}
    )
    if "seq_len" not in job.given:
        splits = (x for data in sets for x in (data.store.train, data.store.validation) if x)
        longest = max(int(np.diff(bounds_of(split)).max()) - 1 for split in splits)
        settled["seq_len"] = min(job.seq_len, longest + -longest % 64)
    return settled


def _from_caller(job: Job, batches: OwnBatches) -> Feed:
    model = job.model
    batches.counted_ignored_targets = migrations.predates_corrections(job.before)
    require(job.trained_on in (None, CALLERS), "This run trains on files; give data=.")
    _note_unused(job, FOR_RAW_FILES)
    tokenizer = _tokenizer(job, model)
    source = batches.source(
        job.batch_shape,
        traits.vocab_size(model.module, job.seq_len),
        lambda: model.can_pack,
        can_fill=not mean_of(job.loss_fn).counts_rows,
    )
    sidecars = model.sidecars | (tokenizer.files if tokenizer else {})
    settled, branch = tokens_to_learn(job, tokenizer, []), branch_of(job, CALLERS)
    size = job.config.batch.batch_size
    return Feed(source, size, CALLERS, sidecars, settings=settled, branch=branch)


def _has_special_tokens(store: Store, job: Job) -> bool:
    words, added = store.tokenizer, job.config.model.special_tokens
    return words is None or None not in map(words.backend.token_to_id, added)


def _note_unused(job: Job, names: Sequence[str]) -> None:
    if unused := " and ".join(name for name in names if name in job.given):
        log.warning("The data is tokens already, so %s can have no effect.", unused)


def _tokenizer(job: Job, model: Trainee) -> Tokenizer | None:
    rows = 0 if model.is_fresh or job.trained_on or not model.config else model.config.vocab_size
    # With special tokens, the one that is named has been checked and extended already.
    named = None if job.config.model.special_tokens else job.given.get("tokenizer")
    tokenizer = Tokenizer.of_model(model.sidecars, named, rows=rows)
    if tokenizer and job.given.get("chat_template"):
        before, tokenizer = tokenizer, tokenizer.with_chat_template(job.given.get("chat_template"))
        require(
            job.trained_on in (None, CALLERS) or tokenizer.chat_templates == before.chat_templates,
            "chat_template differs from the run's; leave it out to resume, or change --out.",
        )
    return tokenizer


def _as_taught(store: Store, sidecars: Sidecars, tokenizer: Tokenizer | None) -> Sidecars:
    """The model keeps its own files, unless examples teach it another chat template or EOS."""
    taught = store.tokenizer
    if tokenizer is None or taught is None or store.train.kind == "rows":
        return sidecars
    other_eos = taught.eos_ids[:1] != tokenizer.eos_ids[:1]
    if store.train.kind == "text":
        if other_eos:
            log.warning("The data's documents end with another EOS than the model's.")
    elif other_eos or taught.chat_templates not in ({}, tokenizer.chat_templates):
        log.warning("The run takes the data's chat template and EOS, which are not the model's.")
        templates = taught.chat_templates or tokenizer.chat_templates
        sidecars = {x: file for x, file in sidecars.items() if x != CHAT_TEMPLATE} | taught.files
        if list(templates) == ["default"]:
            sidecars[CHAT_TEMPLATE] = templates["default"].encode()
    return sidecars


def _supplies(sets: Sets, job: Job, vocab_size: int, pack: bool, eos: int | None) -> list[Supply]:
    made, is_cut_as_before = [], job.trained_on and not (job.origin and "seq_len" in job.given)
    for data in sets.training:
        name, split = data.name, data.store.train.embedded_in(vocab_size, data.name)
        in_order = not job.config.data.shuffle
        made.append(Sequences(split, job.seq_len, pack=pack, in_order=in_order, eos=eos))
        require(
            len(made[-1]),
            f"{name} has {len(split.tokens):,} tokens to train on, which make no sequence of "
            f"{job.seq_len} with something to learn; give more data, or another --seq-len.",
        )
        require(
            made[-1].lost_share < 1 or is_cut_as_before,
            f"In their first {job.seq_len} tokens, both answers of every pair in {name} are "
            "the same. Give a longer --seq-len, or other pairs.",
        )
        require(
            made[-1].lost_share <= 0.5 or is_cut_as_before or "truncation" in job.config.run.allow,
            f"Cut to {job.seq_len} tokens, {made[-1].lost_share:.0%} of the {split.kind} in "
            f"{name} have nothing left to {'compare' if split.kind == 'pairs' else 'learn'}. Give "
            "a longer --seq-len, or --allow truncation to train on the rest.",
        )
    weights = job.config.data.data_weights or list(map(len, made))
    shares = [weight / sum(weights) for weight in weights]
    return list(map(Supply, sets.training, made, shares))


def _held_out(sets: Sets, job: Job, vocab_size: int, pack: bool, eos: int | None) -> list[HeldOut]:
    names = some_of(job.config.data.validation_data or job.config.data.data)

    def sequences(splits: Sequence[Split | None]) -> list[Sequences]:
        usable = [x for x in splits if x and (x.mask is None or first_answers(x).any())]
        made = (
            Sequences(
                split.embedded_in(vocab_size, names), job.seq_len, whole=True, pack=pack, eos=eos
            )
            for split in usable
        )
        return list(filter(None, made))

    if sets.validation:
        held_out = []
        trained = [data.store.fingerprint for data in sets.training]
        for data, short in zip(sets.validation, _short(sets.validation), strict=True):
            name, store = data.name, data.store
            if store.validation and store.fingerprint not in trained:
                log.warning("Only the validation split of %s is scored.", name)
            held_out.append(HeldOut(short, sequences([store.validation or store.train])))
            require(held_out[-1].sequences, f"{name} has nothing to score: no answer to learn.")
        return held_out
    splits = [data.store.validation for data in sets.training]
    held_out = [HeldOut("", sequences(splits))]
    if job.config.data.data_weights:
        each = [sequences([split]) for split in splits]
        held_out = list(map(HeldOut, _short(sets.training), each, job.config.data.data_weights))
    if job.config.checkpoint.eval_every and not any(x.sequences for x in held_out):
        log.info("None of the data is held out, so there will be no validation loss.")
    elif job.config.checkpoint.eval_every:
        for data in (x for x in sets.training if x.store.validation is None):
            log.warning(
                "Nothing of %s is held out, so the validation loss leaves it out.", data.name
            )
    return [x for x in held_out if x.sequences]


def _short(sets: Sequence[DataSet]) -> list[str]:
    """As few of the last parts of their paths as tell them apart."""
    paths = [PurePosixPath(str(locate(data.names[0]))).parts for data in sets]
    for length in range(1, max(map(len, paths)) + 1):
        if len(set(names := ["/".join(parts[-length:]) for parts in paths])) == len(names):
            return names
    return [f"{parts[-1]}-{number}" for number, parts in enumerate(paths, 1)]
