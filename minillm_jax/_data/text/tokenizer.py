"""Tokenizers, and the small files that travel with them from one checkpoint to the next."""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from etils import epath

from minillm_jax._base.errors import InputError, require, some_of
from minillm_jax._base.limits import require_within
from minillm_jax._data.text.added_tokens import add_stated_tokens
from minillm_jax._data.text.same_ids import difference, difference_from_files
from minillm_jax._io.documents import parse_json
from minillm_jax._io.hub import fetch, is_hub_id
from minillm_jax._io.paths import (
    children,
    exists,
    kind_of,
    locate,
    read_bytes,
    read_text,
    refuse_lfs_pointer,
    to_json,
    write_whole,
)
from minillm_jax._io.transfer import require_complete

Sidecars = dict[str, bytes]
"""The files that travel with weights, by name."""

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SOURCE_CONFIG = "source_config.json"  # A Hugging Face config, for the fields that we do not use.
SOURCE_TRAINER = "source_trainer.json"  # Likewise, of the Trainer that a run came from.
SIDECAR_NAMES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    SOURCE_CONFIG,
    SOURCE_TRAINER,
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
OF_THE_MODEL = (GENERATION_CONFIG, SOURCE_CONFIG, SOURCE_TRAINER)
SETTINGS = (*OF_THE_MODEL, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
NAMED_TEMPLATES = "additional_chat_templates"
HUB_PATTERNS = (*SIDECAR_NAMES, f"{NAMED_TEMPLATES}/*.jinja")
USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[EOS]", "<EOS>")
OF_A_TRAINED_ONE = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": USUAL_EOS[0],
    "model_input_names": ["input_ids", "attention_mask"],
}
BYTES_AND_EOS = 257
SURROGATE = re.compile(r"[\ud800-\udfff]")


def read_sidecars(folder: epath.Path | Path, prefix: str = "") -> Sidecars:
    paths = {name: folder / (prefix + name) for name in SIDECAR_NAMES}
    files = {name: read_bytes(path) for name, path in paths.items() if exists(path)}
    for name in files.keys() & SETTINGS:  # While it is known where they lie.
        parse_json(files[name], paths[name])
    named = folder / (prefix + NAMED_TEMPLATES)
    templates = {
        name.removesuffix(".jinja"): read_text(named / name, "chat template")
        for name in (children(named) if files else ())
        if name.endswith(".jinja")
    }
    if templates:  # transformers reads them from its config too, and so no folder has to travel.
        if CHAT_TEMPLATE in files:
            templates["default"] = read_text(paths[CHAT_TEMPLATE], "chat template")
            del files[CHAT_TEMPLATE]
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        config = sidecar_json(files, TOKENIZER_CONFIG) | {"chat_template": listed}
        files[TOKENIZER_CONFIG] = to_json(config)
    return files


def write_sidecars(folder: epath.Path | Path, sidecars: Sidecars, prefix: str = "") -> None:
    for name, content in sidecars.items():
        write_whole(epath.Path(folder / (prefix + name)), content)


def sidecar_json(sidecars: Sidecars, name: str) -> dict[str, Any]:
    return parse_json(sidecars.get(name, b"{}"), name)


class Tokenizer:
    def __init__(self, files: Sidecars, where: object = "the model") -> None:
        require(TOKENIZER in files, f"There is no {TOKENIZER} in {where}; give --tokenizer.")
        refuse_lfs_pointer(files[TOKENIZER], f"{where}'s {TOKENIZER}")
        self.files, self.where = files, str(where)
        try:
            self.backend = tokenizers.Tokenizer.from_str(files[TOKENIZER].decode("utf-8-sig"))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"There is no usable {TOKENIZER} in {where} ({error}).") from None
        # A file saved after use can carry these, and would then silently cut every document.
        self.backend.no_truncation()
        self.backend.no_padding()
        self.config = sidecar_json(files, "special_tokens_map.json")
        self.config |= sidecar_json(files, TOKENIZER_CONFIG)
        add_stated_tokens(self.backend, self.config, sidecar_json(files, "added_tokens.json"))
        self.backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.where)

    @classmethod
    def open(cls, source: str) -> "Tokenizer":
        """From a tokenizer.json, a folder that has one, or a Hub id."""
        path = locate(source)
        if not exists(path):
            require(is_hub_id(source), f"There is no tokenizer at {source}; check the path.")
            return cls(read_sidecars(fetch(source, None, HUB_PATTERNS)), source)
        require_complete(path)
        if kind_of(path) == "folder":
            return cls(read_sidecars(path), source)
        named = path.name.endswith(TOKENIZER)
        beside = read_sidecars(path.parent, path.name.removesuffix(TOKENIZER)) if named else {}
        return cls(beside | {TOKENIZER: path.read_bytes()}, source)

    @classmethod
    def of_model(
        cls, sidecars: Sidecars, named: str | None, where: object = "the model", rows: int = 0
    ) -> "Tokenizer | None":
        """The model's own, or else the one that `--tokenizer` names."""
        own = cls(sidecars, where) if TOKENIZER in sidecars else None
        other = cls.open(named).for_model(sidecars, rows) if named else None
        return own or other

    def for_model(self, sidecars: Sidecars, rows: int = 0) -> "Tokenizer":
        """It may bring another template and EOS, but no other ids.

        `rows` are those of the model's embedding, if it has been trained.
        """
        joined, refusal = self.with_side_files(sidecars), f"{self.where} is not the model's"
        if TOKENIZER in sidecars and (part := difference(Tokenizer(sidecars), joined)):
            raise InputError(f"The tokenizer {refusal}, by its {part}; leave out --tokenizer.")
        if TOKENIZER not in sidecars and (part := difference_from_files(self, sidecars)):
            raise InputError(f"The tokenizer {refusal}, by its {part}; name the model's.")
        size = self.backend.get_vocab_size(with_added_tokens=False)
        require(
            TOKENIZER in sidecars or size <= (rows or size),
            f"The tokenizer {refusal}: it has {size:,} tokens, and the model {rows:,}.",
        )
        return joined

    def with_side_files(self, sidecars: Sidecars) -> "Tokenizer":
        """Takes on a model's sidecars, where it has none to replace them."""
        own = {x: file for x, file in self.files.items() if x not in OF_THE_MODEL[1:]}
        kept = {x: file for x, file in sidecars.items() if x in OF_THE_MODEL}
        if own.keys() == {TOKENIZER}:  # The model's config still says how to use it.
            kept = {x: file for x, file in sidecars.items() if x != TOKENIZER}
        elif not self.chat_templates and CHAT_TEMPLATE in sidecars:
            kept[CHAT_TEMPLATE] = sidecars[CHAT_TEMPLATE]
        elif not self.chat_templates and (
            stated := sidecar_json(sidecars, TOKENIZER_CONFIG).get("chat_template")
        ):
            config = sidecar_json(own, TOKENIZER_CONFIG) | {"chat_template": stated}
            kept[TOKENIZER_CONFIG] = to_json(config)
        return Tokenizer(own | kept, self.where)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE, which can spell any text."""
        require(
            vocab_size >= BYTES_AND_EOS,
            f"A byte-level tokenizer needs a vocabulary of at least {BYTES_AND_EOS}, not "
            f"{vocab_size}; raise --vocab-size.",
        )
        require_within("a new tokenizer's vocab_size", vocab_size)
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[USUAL_EOS[0]],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        config = to_json(OF_A_TRAINED_ONE)
        return cls({TOKENIZER: backend.to_str().encode(), TOKENIZER_CONFIG: config}, "the data")

    def with_chat_template(self, path: str | None) -> "Tokenizer":
        if path is None:
            return self
        config = sidecar_json(self.files, TOKENIZER_CONFIG)
        config.pop("chat_template", None)
        template = read_text(path, "chat template").encode()
        files = {CHAT_TEMPLATE: template, TOKENIZER_CONFIG: to_json(config)}
        return Tokenizer(self.files | files, path)

    def with_special_tokens(self, tokens: Iterable[str]) -> "Tokenizer":
        """Those that it lacks get the next ids, and every other token keeps its own."""
        known = {token.content for token in self.added.values()}
        if not (new := [token for token in tokens if token not in known]):
            return self
        require(not SURROGATE.search("".join(new)), "A special token is not UTF-8 text.")
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(new)
        files = {TOKENIZER: backend.to_str().encode()}
        if "added_tokens_decoder" in (config := sidecar_json(self.files, TOKENIZER_CONFIG)):
            added = backend.get_added_tokens_decoder().items()
            config["added_tokens_decoder"] = {str(id_): x.__getstate__() for id_, x in added}
            files[TOKENIZER_CONFIG] = to_json(config)
        return Tokenizer(self.files | files, self.where)

    @property
    def was_trained_here(self) -> bool:
        return self.config == OF_A_TRAINED_ONE and self.backend.id_to_token(0) == USUAL_EOS[0]

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as chat templates know them."""
        named = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        usual = [token for token in USUAL_EOS if self.backend.token_to_id(token) is not None]
        return ({"eos_token": usual[0]} if usual else {}) | named

    @functools.cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @functools.cached_property
    def special_tokens(self) -> re.Pattern[str]:
        return _any_of(token.content for token in self.added.values() if token.special)

    @functools.cached_property
    def added_tokens(self) -> re.Pattern[str]:
        """Special or not, but for runs of spaces."""
        return _any_of(token.content for token in self.added.values() if token.content.strip())

    @functools.cached_property
    def bos_ids(self) -> list[int]:
        """What the tokenizer itself puts before a text, which may be nothing."""
        known = next(filter(self._can_encode, ("a", self.backend.id_to_token(0) or "")), "")
        encoding = self.backend.encode(known)
        added = encoding.special_tokens_mask
        return encoding.ids[: added.index(0)] if 0 in added else []

    @functools.cached_property
    def eos_ids(self) -> list[int]:
        """The tokenizer's own EOS, then the others at which the model's makers stop."""
        found = [self.backend.token_to_id(self.named_tokens.get("eos_token", ""))]
        for name in (GENERATION_CONFIG, SOURCE_CONFIG):
            stated = sidecar_json(self.files, name).get("eos_token_id")
            if stated is not None:
                found += stated if isinstance(stated, list) else [stated]
                break
        return [id_ for id_ in dict.fromkeys(found) if id_ is not None]

    @functools.cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. A lone one is the default."""
        if CHAT_TEMPLATE in self.files:
            return {"default": self.files[CHAT_TEMPLATE].decode("utf-8-sig")}
        stated = self.config.get("chat_template") or {}
        if isinstance(stated, list):
            return {entry["name"]: entry["template"] for entry in stated}
        return {"default": stated} if isinstance(stated, str) else stated

    def encode(self, text: str) -> list[int]:
        """With neither BOS nor EOS."""
        return self.encoding(text).ids

    def encoding(self, text: str) -> tokenizers.Encoding:
        if SURROGATE.search(text):
            raise InputError(f"{text!a:.60} is not UTF-8 text; give it as UTF-8.")
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            odd = [x for x in dict.fromkeys(text) if not self._can_encode(x)]
            raise InputError(
                f"The tokenizer cannot encode {''.join(odd) or text!r:.60} ({error}); remove that "
                "from the text, or use another tokenizer."
            ) from None

    def _can_encode(self, text: str) -> bool:
        try:
            self.backend.encode(text)
        except Exception:
            return False
        return True

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        return [id_ for id_ in map(self.backend.token_to_id, tokens) if id_ is not None]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Unless the text has spelt it out."""
        return ids if ids[: len(self.bos_ids)] == self.bos_ids else self.bos_ids + ids

    def require_embedded(self, ids: Iterable[int], rows: int, what: str) -> None:
        """`rows` is the size of the model's vocabulary."""
        outside = Counter(int(id_) for id_ in ids if id_ >= rows)
        named = [
            f"the token id {id_} ({self.backend.id_to_token(id_)!r}) x {times:,}"
            for id_, times in outside.most_common()
        ]
        require(
            not outside,
            f"{what} has {some_of(named)}, outside the model's vocabulary of {rows:,}. The "
            f"tokenizer has {self.vocab_size:,} tokens; resize the model's embedding to match, or "
            "for a new model raise --vocab-size.",
        )

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=not special)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
