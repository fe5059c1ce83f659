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

from minillm_jax._data.batches import BatchSource
from minillm_jax._data.loading import batches_of
from minillm_jax._data.mixture import in_groups, picker
from minillm_jax._data.records import DESCRIPTIONS
from minillm_jax._data.sequences import Sequences, bounds_of, first_answers
from minillm_jax._data.store import Split, Store
from minillm_jax._data.tokenizer import CHAT_TEMPLATE, Companions, Tokenizer
from minillm_jax._errors import InputError, log, require, some_of
from minillm_jax._files import locate
from minillm_jax._model import traits
from minillm_jax._train.dpo import USUAL_BETA
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.sets import DataSet, DataSettings, Sets, open_sets
from minillm_jax._train.trainee import Trainee

CALLERS = "the caller's batches"
FOR_RAW_FILES = ("validation_fraction", "text_column", "columns")


class Supply(NamedTuple):
    data: DataSet
    sequences: Sequences
    share: float
    """Of the sequences that the run reads."""


class HeldOut(NamedTuple):
    name: str
    sequences: list[Sequences]
    weight: float = 1
    """In the run's one validation loss."""


@dataclass(frozen=True)
class Feed:
    batches: BatchSource
    batch_size: int
    fingerprint: str
    companions: Companions
    supplies: Sequence[Supply] = ()
    validation: Sequence[HeldOut] = ()
    packed: bool = False
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those that follow from the data."""

    def steps_for(self, epochs: float) -> int:
        sequences = sum(len(supply.sequences) for supply in self.supplies if supply.share)
        return math.ceil(Fraction(str(epochs)) * sequences / self.batch_size)


def from_files(settings: DataSettings, model: Trainee, run: epath.Path) -> Feed:
    own, vocab_size = _tokenizer(settings, model), traits.vocab_size(model.module, settings.seq_len)
    sets = open_sets(settings, run, own, vocab_size, model.is_fresh)
    everything = [*sets.training, *sets.validation]
    if not any(data.is_own for data in everything):
        is_split_here = any(x.store.header is None and x.store.validation for x in sets.training)
        _note_unused(settings, FOR_RAW_FILES[is_split_here:])
    tokenizer = own
    for data in everything:
        store = data.store
        if not settings.trained_on:  # A run under way keeps the data that it has.
            store.require_tokenizer(tokenizer, model.companions, is_trained=not model.is_fresh)
        store.require_fits(vocab_size, tokenizer, settings.chat_template, data.name)
        if tokenizer is None and store.tokenizer:
            tokenizer = store.tokenizer.with_chat_template(settings.chat_template)
            if data.is_own and model.config is None:
                log.warning(
                    "The module came with no tokenizer, so one was trained on %s. If its weights "
                    "have learnt another, start again with tokenizer=.",
                    data.name,
                )
    companions = model.companions | (tokenizer.files if tokenizer else {})
    for data in sets.training:
        companions = _as_taught(data.store, companions, tokenizer)
    pack = any(x.store.train.kind == "examples" for x in everything) and model.can_pack
    settled = _for_pairs(everything, settings)
    settings = dataclasses.replace(settings, **settled)
    supplies = _supplies(sets, settings, vocab_size, pack)
    group = supplies[0].sequences.group
    pick = picker(
        [len(supply.sequences) // group for supply in supplies],
        settings.data_weights,
        settings.seed if settings.shuffle else None,
        settings.shuffle_version,
    )
    return Feed(
        batches_of(
            [supply.sequences for supply in supplies], in_groups(pick, group), settings.batch_size
        ),
        *(settings.batch_size, sets.fingerprint, companions, supplies),
        validation=_held_out(sets, settings, vocab_size, pack),
        packed=pack,
        settings=settled,
    )


def _for_pairs(sets: Sequence[DataSet], settings: DataSettings) -> dict[str, Any]:
    """They train with DPO. They are not packed, so by default the rows are as short as can be."""
    others = [data for data in sets if data.store.train.kind != "pairs"]
    if others and (settings.dpo_beta or len(others) < len(sets)):
        raise InputError(
            f"{others[0].name} holds {DESCRIPTIONS[others[0].store.train.kind]}, and DPO takes "
            "only records with chosen and rejected; see --columns."
        )
    if others or settings.trained_on:
        return {}
    require(settings.batch_size % 2 == 0, "A pair is two sequences; give an even --batch-size.")
    settled: dict[str, Any] = (
        {} if settings.has_own_loss else {"dpo_beta": settings.dpo_beta or USUAL_BETA}
    )
    if "seq_len" not in settings.named_now:
        splits = (x for data in sets for x in (data.store.train, data.store.validation) if x)
        longest = max(int(np.diff(bounds_of(split)).max()) - 1 for split in splits)
        settled["seq_len"] = min(settings.seq_len, longest + -longest % 64)
    return settled


def from_caller(settings: DataSettings, model: Trainee, batches: OwnBatches) -> Feed:
    require(settings.trained_on in (None, CALLERS), "This run trains on files; give data=.")
    _note_unused(settings, FOR_RAW_FILES)
    tokenizer, shape = _tokenizer(settings, model), (settings.batch_size, settings.seq_len)
    source = batches.source(
        shape,
        traits.vocab_size(model.module, settings.seq_len),
        lambda: model.can_pack,
        can_fill=not settings.counts_rows,
    )
    companions = model.companions | (tokenizer.files if tokenizer else {})
    return Feed(source, settings.batch_size, CALLERS, companions)


def _note_unused(settings: DataSettings, names: Sequence[str]) -> None:
    if unused := " and ".join(name for name in names if name in settings.named_now):
        log.warning("The data is tokens already, so %s can have no effect.", unused)


def _tokenizer(settings: DataSettings, model: Trainee) -> Tokenizer | None:
    rows = (
        0 if model.is_fresh or settings.trained_on or not model.config else model.config.vocab_size
    )
    tokenizer = Tokenizer.of_model(model.companions, settings.tokenizer, rows=rows)
    if tokenizer and settings.chat_template:
        before, tokenizer = tokenizer, tokenizer.with_chat_template(settings.chat_template)
        require(
            settings.trained_on in (None, CALLERS)
            or tokenizer.chat_templates == before.chat_templates,
            "chat_template differs from the run's; leave it out to resume, or change --out.",
        )
    return tokenizer


def _as_taught(store: Store, companions: Companions, tokenizer: Tokenizer | None) -> Companions:
    """The model keeps its own files, unless examples teach it another chat template or EOS."""
    taught = store.tokenizer
    if tokenizer is None or taught is None or store.train.kind == "rows":
        return companions
    other_eos = taught.eos_ids[:1] != tokenizer.eos_ids[:1]
    if store.train.kind == "text":
        if other_eos:
            log.warning("The data's documents end with another EOS than the model's.")
    elif other_eos or taught.chat_templates not in ({}, tokenizer.chat_templates):
        log.warning("The run takes the data's chat template and EOS, which are not the model's.")
        templates = taught.chat_templates or tokenizer.chat_templates
        companions = {
            x: file for x, file in companions.items() if x != CHAT_TEMPLATE
        } | taught.files
        if list(templates) == ["default"]:
            companions[CHAT_TEMPLATE] = templates["default"].encode()
    return companions


def _supplies(sets: Sets, settings: DataSettings, vocab_size: int, pack: bool) -> list[Supply]:
    made = []
    for data in sets.training:
        name, split = data.name, data.store.train.embedded_in(vocab_size, data.name)
        made.append(Sequences(split, settings.seq_len, pack=pack, in_order=not settings.shuffle))
        require(
            len(made[-1]),
            f"{name} has {len(split.tokens):,} tokens to train on, which make no sequence of "
            f"{settings.seq_len} with something to learn; give more data, or another --seq-len.",
        )
        require(
            made[-1].lost_share < 1 or settings.trained_on,
            f"In their first {settings.seq_len} tokens, both answers of every pair in {name} are "
            "the same. Give a longer --seq-len, or other pairs.",
        )
        require(
            made[-1].lost_share <= 0.5 or settings.trained_on or "truncation" in settings.allow,
            f"Cut to {settings.seq_len} tokens, {made[-1].lost_share:.0%} of the {split.kind} in "
            f"{name} have nothing left to {'compare' if split.kind == 'pairs' else 'learn'}. Give "
            "a longer --seq-len, or --allow truncation to train on the rest.",
        )
    weights = settings.data_weights or list(map(len, made))
    shares = [weight / sum(weights) for weight in weights]
    return list(map(Supply, sets.training, made, shares))


def _held_out(sets: Sets, settings: DataSettings, vocab_size: int, pack: bool) -> list[HeldOut]:
    names = some_of(settings.validation_data or settings.data)

    def sequences(splits: Sequence[Split | None]) -> list[Sequences]:
        usable = [x for x in splits if x and (x.mask is None or first_answers(x).any())]
        made = (
            Sequences(split.embedded_in(vocab_size, names), settings.seq_len, whole=True, pack=pack)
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
    if settings.data_weights:
        each = [sequences([split]) for split in splits]
        held_out = list(map(HeldOut, _short(sets.training), each, settings.data_weights))
    if settings.validating and not any(x.sequences for x in held_out):
        log.info("None of the data is held out, so there will be no validation loss.")
    elif settings.validating:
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
