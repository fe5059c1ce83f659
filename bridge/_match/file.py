"""A mapping as plain data, and as the TOML file in which a person can correct it."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic

from bridge._layouts.rule import SIZES
from bridge._match.formula import Formula
from bridge._match.names import COUNTER
from minillm_jax._base.errors import InputError, printable, require, require_known, validated
from minillm_jax._io.destination import Output
from minillm_jax._io.documents import read_toml
from minillm_jax._io.paths import PathLike

FORMAT_VERSION = 2
"""Format 2 only added keys, so a file in format 1 is read as it is."""
HEADER = """\
# How each JAX weight is made from PyTorch's tensors. {i} stands for a layer's number.
# docs/porting.md explains each key. After an edit, prove it with `minillm match --mapping`.
"""


@dataclass(frozen=True)
class Contents:
    weights: dict[str, Formula]
    sizes: dict[str, pydantic.PositiveInt] = field(default_factory=dict)
    sizes_are_for: tuple[tuple[int, ...], ...] = ()
    """The shapes of the tensors on which the sizes were proved."""
    sizes_go_with: dict[str, int] = field(default_factory=dict)
    """What the modules that held them stated then, such as their number of heads."""
    kept: tuple[str, ...] = ()
    """JAX arrays that come from no tensor."""
    inert: tuple[str, ...] = ()
    """Those that cannot change the outputs either, so zeros serve where they have no values."""
    unused: tuple[str, ...] = ()
    """PyTorch parameters that go into no JAX weight."""
    buffers: tuple[str, ...] = ()
    """The module's other tensors that go into none. A file cannot tell them from parameters."""
    tied: dict[str, str] = field(default_factory=dict)
    """Further names of a tensor. A file holds it under only one."""
    stored_as: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The names in files of the tensors that transformers renames or stacks as it loads them."""


def to_toml(contents: Contents, unfinished: Sequence[str] = ()) -> str:
    """`unfinished` are lines for a person to complete, which are written as comments."""
    head = {"format_version": FORMAT_VERSION} | _stated(contents)
    head.pop("weights", None)
    lines = [HEADER, *(f"{key} = {_value(value)}" for key, value in head.items()), "\n[weights]"]
    for slot, rule in contents.weights.items():
        torch = rule.torch if rule.torch[1:] else rule.torch[0]
        stated = (
            _stated(rule) | {"torch": torch} | ({"sizes": dict(rule.sizes)} if rule.sizes else {})
        )
        lines.append(f"{_value(slot)} = {_value(stated)}")
    return "\n".join([*lines, *(f"# {printable(line)}" for line in unfinished)]) + "\n"


def read(path: PathLike) -> Contents:
    table = read_toml(path, "mapping")
    version, rules = table.pop("format_version", None), table.get("weights")
    require(
        type(version) is int and isinstance(rules, dict),
        f"{path} is not a mapping: it needs a format_version, and then a [weights] table.",
    )
    require(
        1 <= version <= FORMAT_VERSION,
        f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade "
        "minillm-jax.",
    )
    require_known(table, _names(Contents), path)
    table["weights"] = {slot: _rule(slot, row, path) for slot, row in table["weights"].items()}
    contents = validated(Contents, table, path)
    require_known(contents.sizes, SIZES, f"{path}, sizes")
    return contents


def _rule(slot: str, row: Any, path: PathLike) -> Formula:
    where = f"{path}, {slot}"
    require(
        isinstance(row, dict) and "torch" in row,
        f'{where}: write a rule as "JAX name" = {{ torch = "PyTorch name" }}, with both in quotes.',
    )
    require_known(row, _names(Formula), where)
    sizes = row.get("sizes", {})
    require(
        isinstance(sizes, dict) and all(type(size) is int and size > 0 for size in sizes.values()),
        f"{where}: write sizes like {{ head_dim = 64 }}.",
    )
    require_known(sizes, SIZES, where)
    torch = [row["torch"]] if isinstance(row["torch"], str) else row["torch"]
    rule = validated(Formula, row | {"torch": torch, "sizes": sorted(sizes.items())}, where)
    for name in (slot, *rule.torch):
        require("{" not in COUNTER.sub("", name), f"{where}: write a number as {{i}} or {{2*i+1}}.")
    require(
        COUNTER.search(slot) or not any(map(COUNTER.search, rule.torch)),
        f"{where}: the PyTorch name has {{i}}, so the JAX name needs it too.",
    )
    return rule


def _names(kind: type) -> list[str]:
    return [one.name for one in dataclasses.fields(kind)]


def _stated(record: Any) -> dict[str, Any]:
    """The fields that are not at their defaults."""
    values = ((one, getattr(record, one.name)) for one in dataclasses.fields(record))
    return {one.name: value for one, value in values if value not in (one.default, {})}


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + " }"
        )
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else _value(name)


def _is_mapping(path: PathLike) -> bool:
    try:
        return bool(read(path))
    except InputError:
        return False


MAPPING = Output(noun="mapping", is_one=_is_mapping, could_write=lambda *_: False)
