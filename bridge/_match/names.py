"""Names with `{i}` for a layer's number, which let one rule serve a model of any depth."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from bridge._layouts.rule import Rule
from minillm_jax._base.errors import require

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


def rule_for(slot: str, rules: Mapping[str, Rule]) -> tuple[str, Rule] | None:
    """Its key, and the rule with its numbers filled in. A name without `{i}` wins."""
    layers = {key: layer_of(key, slot) for key in ([slot] if slot in rules else rules)}
    keys = [key for key, layer in layers.items() if layer is not None]
    require(len(keys) < 2, f"The mapping has several rules for {slot}: {', '.join(keys)}.")
    for key in keys:
        names = tuple(filled(name, layers[key] or 0) for name in rules[key].torch)
        return key, dataclasses.replace(rules[key], torch=names)
    return None


def generalised(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """The same rules, with `{i}` wherever it gives each weight the rule that it has."""
    alike = collections.defaultdict(list)
    for slot, rule in rules.items():
        blank = dataclasses.replace(rule, torch=tuple(map(without_numbers, rule.torch)))
        alike[without_numbers(slot), blank].append(slot)
    general: dict[str, tuple[str, Rule]] = {}
    for slots in (one for group in alike.values() for one in _series(group, rules)):
        patterns = _patterns([[slot, *rules[slot].torch] for slot in slots])
        if patterns and [s for s in rules if layer_of(patterns[0], s) is not None] == sorted(
            slots, key=[*rules].index
        ):
            rule = dataclasses.replace(rules[slots[0]], torch=tuple(patterns[1:]))
            general |= dict.fromkeys(slots, (patterns[0], rule))
    return dict(general.get(slot, (slot, rule)) for slot, rule in rules.items())


def _series(slots: list[str], rules: Mapping[str, Rule]) -> list[list[str]]:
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
