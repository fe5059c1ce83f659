"""Names with `{i}` for a layer's number, which let one rule serve a model of any depth."""

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from bridge._match.formula import Formula
from minillm_jax._base.errors import InputError, require

NUMBER = re.compile(r"[0-9]+")
COUNTER = re.compile(r"\{\s*(?:([1-9][0-9]*)\s*\*\s*)?i\s*(?:\+\s*([0-9]+)\s*)?\}")
"""`{i}`, or with a stride and an offset, `{4*i+1}`."""


def without_numbers(name: str) -> str:
    return NUMBER.sub("#", COUNTER.sub("#", name))


def slot_name(weight: str, axis: int | None, index: int | str) -> str:
    """Such as `blocks.kernel[2]`, or `blocks.kernel[:, 2]` for a stack along axis 1."""
    return weight if axis is None else f"{weight}[{':, ' * axis}{index}]"


def stacked_axis(name: str) -> tuple[str, int | None]:
    """From a slot's name, its weight's name and axis."""
    found = re.fullmatch(r"(.*)\[((?::, )*)[^:\]]+\]", name)
    return (found[1], len(found[2]) // 3) if found else (name, None)


def layer_of(pattern: str, name: str) -> int | None:
    """The `i` with which the pattern gives this name."""
    counter = COUNTER.search(pattern)
    if counter is None:
        return 0 if pattern == name else None
    start = NUMBER.match(name, counter.start())
    if start is None:
        return None
    layer = (int(start[0]) - int(counter[2] or 0)) // int(counter[1] or 1)
    return layer if layer >= 0 and filled(pattern, layer) == name else None


def filled(pattern: str, layer: int) -> str:
    return COUNTER.sub(lambda found: str(int(found[1] or 1) * layer + int(found[2] or 0)), pattern)


def rule_for(slot: str, rules: Mapping[str, Formula]) -> tuple[str, Formula] | None:
    """Its key, and the rule with its numbers filled in. A name without `{i}` wins."""
    layers = {key: layer_of(key, slot) for key in ([slot] if slot in rules else rules)}
    keys = [key for key, layer in layers.items() if layer is not None]
    require(len(keys) < 2, f"The mapping has several rules for {slot}: {', '.join(keys)}.")
    for key in keys:
        names = tuple(filled(name, layers[key] or 0) for name in rules[key].torch)
        return key, dataclasses.replace(rules[key], torch=names)
    return None


def generalised(rules: Mapping[str, Formula]) -> dict[str, Formula]:
    """The same rules, with `{i}` wherever it gives each weight the rule that it has."""
    alike = collections.defaultdict(list)
    for slot, rule in rules.items():
        blank = dataclasses.replace(rule, torch=tuple(map(without_numbers, rule.torch)))
        alike[without_numbers(slot), blank].append(slot)
    general: dict[str, tuple[str, Formula]] = {}
    for slots in (one for group in alike.values() for one in _series(group, rules)):
        patterns = _patterns([[slot, *rules[slot].torch] for slot in slots])
        if patterns and [s for s in rules if layer_of(patterns[0], s) is not None] == sorted(
            slots, key=[*rules].index
        ):
            rule = dataclasses.replace(rules[slots[0]], torch=tuple(patterns[1:]))
            general |= dict.fromkeys(slots, (patterns[0], rule))
    return dict(general.get(slot, (slot, rule)) for slot, rule in rules.items())


def _series(slots: list[str], rules: Mapping[str, Formula]) -> list[list[str]]:
    """Groups the slots whose tensors differ in one number alone: the first that varies at all."""
    numbers = {slot: _numbers(rules[slot].torch[0]) for slot in slots}
    columns = enumerate(zip(*numbers.values(), strict=True))
    place = next((index for index, column in columns if len({*column}) > 1), 0)
    series = collections.defaultdict(list)
    for slot in sorted(slots, key=numbers.__getitem__):
        series[(*numbers[slot][:place], *numbers[slot][place + 1 :])].append(slot)
    return [*series.values()]


def _patterns(layers: Sequence[Sequence[str]]) -> list[str] | None:
    """From the names in each layer, if their numbers rise in even steps."""
    patterns = []
    for names in zip(*layers, strict=True):
        first = _numbers(names[0])
        if names[1:]:
            strides = [b - a for a, b in zip(first, _numbers(names[1]), strict=True)]
        else:  # With one layer to go by, its number is the first 0.
            strides = [int(0 in first and place == first.index(0)) for place in range(len(first))]
        written = iter(list(map(_written, strides, NUMBER.findall(names[0]))))
        pattern = NUMBER.sub(lambda _: next(written), names[0])  # noqa: B023
        if [filled(pattern, layer) for layer in range(len(names))] != list(names):
            return None
        patterns.append(pattern)
    return patterns if all(COUNTER.search(pattern) for pattern in patterns) else None


def _written(stride: int, start: str) -> str:
    if stride <= 0:
        return start
    return (
        "{"
        + (f"{stride}*" if stride > 1 else "")
        + "i"
        + (f"+{start}" if int(start) > 0 else "")
        + "}"
    )


def _numbers(name: str) -> list[int]:
    return [int(number) for number in NUMBER.findall(name)]


def with_a_star(rule: Formula, tensors: Collection[str]) -> Formula:
    """The same rule with `*` for an expert's number, so that it serves any number of experts."""
    for each, number in itertools.product((1, 2), NUMBER.finditer(rule.torch[0])):
        start, end = number.span()
        names = tuple(f"{name[:start]}*{name[end:]}" for name in rule.torch[:each])
        if number[0] == "0" and rule.torch[each:] and not (rule.summed or rule.rope):
            with contextlib.suppress(InputError):
                short = dataclasses.replace(rule, torch=names, parts=rule.parts[:each])
                if without_a_star(short, tensors) == rule:
                    return short
    return rule


def without_a_star(rule: Formula, tensors: Collection[str]) -> Formula:
    if not all("*" in name for name in rule.torch):
        return rule
    each = ([name.replace("*", str(n)) for name in rule.torch] for n in itertools.count())
    found = [*itertools.takewhile(lambda names: any(name in tensors for name in names), each)]
    names = tuple(itertools.chain(*found))
    return dataclasses.replace(rule, torch=names, parts=rule.parts * len(found)) if found else rule


def indexed(name: str) -> tuple[str, int | None]:
    """From `experts[3]`, the tensor's name and the index along its first axis."""
    found = re.fullmatch(r"(.*)\[([0-9]+)\]", name)
    return (found[1], int(found[2])) if found else (name, None)


def listed(names: Sequence[str], others: Iterable[str]) -> tuple[str, ...]:
    """Each with `{i}` for its first number, unless that would cover one of the others."""
    others, patterns = [*others], []
    for name in names:
        pattern = NUMBER.sub("{i}", name, count=1)
        is_safe = layer_of(pattern, name) is not None and all(
            layer_of(pattern, one) is None for one in others
        )
        patterns.append(pattern if is_safe else name)
    return tuple(dict.fromkeys(patterns))


def is_listed(name: str, patterns: Iterable[str]) -> bool:
    return any(layer_of(pattern, name) is not None for pattern in patterns)


def layer_in(array: np.ndarray, axis: int | None, index: int) -> np.ndarray:
    """A view of one layer of a stack, or with no axis of the whole array."""
    return array if axis is None else np.moveaxis(array, axis, 0)[index, ...]
