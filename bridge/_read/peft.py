"""A peft adapter, merged into the model that it was trained on."""

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridge._files.safetensors import read_metadata
from bridge._layouts.layout import Layout
from bridge._layouts.reading import matches, unknown_keys
from bridge._layouts.reshape import widened
from bridge._layouts.table import Table
from bridge._read.peft_base import KEY, difference_from
from bridge._read.sources import ADAPTER, ADAPTER_WEIGHTS, read_tensors
from minillm_jax._base.errors import InputError, log, require, some_of
from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.adapter import Factors, merged
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.text.tokenizer import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    Sidecars,
    Tokenizer,
    read_sidecars,
)
from minillm_jax._io.documents import read_json
from minillm_jax._model.skeleton import check_shapes, shapes_of

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
WHOLE = re.compile(
    r"(.*?)((?:\.token_adapter)?\.base_layer|\.original_module)?(?:\.modules_to_save(?:\.default)?)?\.(weight|bias)"
)
HUGGING_FACES = re.compile(r"\.(self_attn|mlp\.(gate|up|down)_proj)\.")
USED = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "modules_to_tie"),
)
HARMLESS = (
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config"),
)
"""Which modules are changed shows in the tensors."""
NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""The other ways to begin change the base's weights."""


def read_adapter_config(folder: Path, ignored: Collection[str]) -> dict[str, Any]:
    config, where = read_json(folder / ADAPTER), folder / ADAPTER
    kind = config.get("peft_type")
    require(kind == "LORA", f"{where} has peft_type {kind!r:.40}, and only LORA is read.")
    unknown = {
        key: value
        for key, value in config.items()
        if value and key not in (*USED, *HARMLESS, *ignored) and value not in NEUTRAL.get(key, ())
    }
    if unknown:
        raise InputError(
            f"{unknown_keys(unknown, where)} Or merge it with peft's merge_and_unload."
        )
    return config


def named_base(config: Mapping[str, Any], folder: Path) -> str:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    require(name and isinstance(name, str), f"{folder} names no base model; give it as --base.")
    return f"{name}@{revision}" if revision else str(name)


def require_its_base(folder: Path, base: Snapshot, name: object) -> None:
    """Only an adapter that we wrote says which model it was trained on."""
    file = _weights_file(folder)
    if file.suffix != ".safetensors":
        return
    read_tensors(file)  # It explains a damaged one.
    if difference := difference_from(read_metadata(file), base, file):
        raise InputError(
            f"The adapter in {folder} was trained on {difference} than {name} has; give its own "
            f"model as --base. To merge it into this one anyway, give --ignore-keys {KEY}."
        )


def names_hugging_faces_layers(folder: Path) -> bool:
    return any(HUGGING_FACES.search(key) for key in read_tensors(_weights_file(folder)))


def with_adapter(
    base: Snapshot, layout: Layout, folder: Path, config: Mapping[str, Any]
) -> Snapshot:
    """What peft computes. Its changes to a tied embedding or head reach only that one."""
    file, untied = _weights_file(folder), widened(base, untie=True)
    stored = {key.removeprefix(PREFIX): x for key, x in read_tensors(file).items()}
    if unread := [key for key in stored if matches(key, layout.buffers)]:
        log.warning("Only the text model in %s is read, and not %s.", file, some_of(unread, 1))
        stored = {key: tensor for key, tensor in stored.items() if key not in unread}
    require(stored, f"{file} holds no tensors.")
    tensors = Table(layout, untied.config).to_theirs(untied.weights)
    name_of = functools.partial(_name_in, layout, tensors, file)
    ends = {layout.embed, layout.head}
    changed: set[str] = set()
    token_rows: Lazy = {}
    factors: dict[str, dict[str, LazyArray]] = defaultdict(dict)
    for key, tensor in stored.items():
        if key.endswith(TOKEN_ROWS):
            token_rows[name_of(key.replace(TOKEN_ROWS, ".weight"))] = tensor
        elif found := FACTOR.fullmatch(key):
            factors[found[1]][found[3]] = tensor
        elif found := WHOLE.fullmatch(key):
            name = name_of(f"{found[1]}.{found[3]}")
            copies = () if found[2] else config.get("modules_to_save") or ()
            if any(f".{x}." in f".{key}" for x in copies):
                tensors[name] = tensor
                changed.add(name)
            else:  # The base's own, as it was resized.
                same = ends if base.config.tie_embeddings and name in ends else {name}
                tensors |= dict.fromkeys(same - changed, tensor)
        else:
            raise InputError(f"{file} has {key}, which plain LoRA does not; merge it with peft.")
    for name, rows in token_rows.items():  # In a tied model, one set of them serves both ends.
        is_shared = base.config.tie_embeddings and name == layout.embed and len(token_rows) == 1
        for end in ends - changed if is_shared else {name}:
            tensors[end] = _with_rows(tensors[end], rows, _token_ids(config, name), file)
        changed |= set() if is_shared else {name}
    if base.config.tie_embeddings and config.get("ensure_weight_tying") and changed & ends:
        tensors[layout.head], changed = tensors[layout.embed], changed - ends
    whole = dataclasses.replace(untied.config, vocab_size=tensors[layout.embed].shape[0])
    check_shapes(shapes_of(tensors), (table := Table(layout, whole)).shapes, file)
    require(
        not (
            config.get("ensure_weight_tying") and ends & {name_of(f"{x}.weight") for x in factors}
        ),
        f"{file} ties LoRA's factors of the embedding and the head; merge it with peft.",
    )
    changes = {}
    for module, pair in factors.items():
        name = name_of(f"{module}.weight")
        changes[name] = _factors(
            pair, module, tensors[name].shape, name == layout.embed, config, file
        )
    weights = table.to_ours(merged(tensors, changes))
    if base.config.tie_embeddings and not ends & {*changed, *changes}:
        whole = dataclasses.replace(whole, tie_embeddings=True)
        del weights["head"]
    return Snapshot(whole, weights, base.sidecars)


def _token_ids(config: Mapping[str, Any], name: str) -> list[int]:
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((x for key, x in ids.items() if name.endswith(f"{key}.weight")), None)
    is_a_list = isinstance(ids, list) and all(type(id_) is int and id_ >= 0 for id_ in ids)
    require(is_a_list, f"The adapter's trainable_token_indices lists no tokens for {name}.")
    return list(ids or ())


def _with_rows(table: LazyArray, rows: LazyArray, ids: list[int], file: Path) -> LazyArray:
    """They replace the base's. Those past its end are new tokens, and must leave no gap."""
    new, (known, width) = {id_ for id_ in ids if id_ >= table.shape[0]}, table.shape
    require(
        rows.shape == (len(ids), width) and max(new, default=0) < known + len(new),
        f"{file} has rows of {rows.shape} for the tokens {ids!r:.80}, which do not fit the base's "
        f"{table.shape}; check the base.",
    )

    def put(values: np.ndarray) -> np.ndarray:
        values = np.pad(values, ((0, len(new)), (0, 0)))
        values[ids] = rows.read()
        return values

    return table.astype(np.float32).map(put, (known + len(new), width))


def side_files(folder: Path, config: Mapping[str, Any], of_the_base: Sidecars) -> Sidecars:
    """An adapter's tokenizer may have more tokens, and other ones only with its own embedding."""
    own = read_sidecars(folder)
    replaced = {x: own[x] for x in (CHAT_TEMPLATE, GENERATION_CONFIG) if x in own}
    if TOKENIZER not in own:
        return of_the_base | replaced
    words = Tokenizer(own, folder)
    if TOKENIZER in of_the_base and "embed" not in str(config.get("modules_to_save")):
        before = Tokenizer(of_the_base).backend.get_vocab(with_added_tokens=False)
        require(
            before.items() <= words.backend.get_vocab().items(),
            f"The tokenizer in {folder} has other ids than the base's; check the base, or move the "
            "tokenizer's files away.",
        )
    return words.with_side_files(of_the_base).files | replaced


def _weights_file(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"{folder} has {ADAPTER}, but no {ADAPTER_WEIGHTS[0]}; copy that too.")


def _name_in(layout: Layout, tensors: Lazy, file: Path, key: str) -> str:
    """The layout's name for a tensor, whichever class peft wrapped."""
    parts = key.replace("language_model.", "").split(".")
    endings = (".".join(parts[start:]) for start in range(len(parts)))
    names = (x for ending in endings for x in (ending, f"model.{ending}") if x in tensors)
    if (name := next(names, None)) is None:
        raise InputError(f"{file} changes {key}, which the base's text model does not have.")
    return name


def _factors(
    pair: Mapping[str, LazyArray],
    module: str,
    shape: Shape,
    is_a_table: bool,
    config: Mapping[str, Any],
    file: Path,
) -> Factors:
    rank, alpha = (
        _for_module(config, module, *keys)
        for keys in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
    )
    a, b = pair.get("A"), pair.get("B")
    if a and b and is_a_table:  # It has a row for each input.
        a, b = (x.map(np.transpose, x.shape[::-1]) for x in (b, a))
    if not (a and b and (a.shape, b.shape) == ((rank, shape[-1]), (shape[0], rank))):
        raise InputError(
            f"In {file}, {module} has factors of {b and b.shape} and {a and a.shape}, but the "
            f"rank is {rank} and the base's matrix is {shape}; check the base."
        )
    return Factors(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _for_module(config: Mapping[str, Any], module: str, key: str, by_pattern: str) -> float:
    try:
        patterns = (config.get(by_pattern) or {}).items()
        own = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module))
        value = next(own, config.get(key, 8))
    except (re.error, AttributeError) as error:
        raise InputError(f"The adapter's {by_pattern} cannot be read ({error}).") from None
    is_number = type(value) in (int, float) and math.isfinite(value)
    require(is_number, f"The adapter's {key} is {value!r:.40}, and not a number.")
    return value
