"""Tells whether a mapping's sizes hold for a module. A wrong head size fits every shape."""

import collections
import dataclasses
from collections.abc import Iterable

from bridge._compare.sides.torch_side import Original
from bridge._layouts.rule import Rule
from bridge._match.file import Contents


def proved_on(contents: Contents, rules: Iterable[Rule], original: Original) -> Contents:
    """The contents, with a record of the module on which their sizes were proved."""
    names = [name for rule in rules if _uses_sizes(rule, original) for name in rule.torch]
    shapes = tuple(sorted({tuple(original.state[name].shape) for name in names}))
    return dataclasses.replace(
        contents, sizes_are_for=shapes, sizes_go_with=_stated_numbers(names, original)
    )


def what_changed(contents: Contents, rules: Iterable[Rule], original: Original) -> str | None:
    """How the module that the sizes were proved on differed from this one."""
    now = proved_on(contents, rules, original)
    if contents.sizes_are_for and not {*now.sizes_are_for} <= {*contents.sizes_are_for}:
        return "tensors of other shapes"
    for name, number in contents.sizes_go_with.items():
        if now.sizes_go_with.get(name, number) != number:
            return f"a module with {name} = {number}, not {now.sizes_go_with[name]}"
    return None


def _uses_sizes(rule: Rule, original: Original) -> bool:
    is_flat = rule.channels_last and original.state[rule.torch[0]].ndim == 2
    return bool(rule.needed_sizes or is_flat)


def _stated_numbers(tensors: list[str], original: Original) -> dict[str, int]:
    """The integers of the attention around each tensor, and what the configs say about heads."""
    numbers = collections.defaultdict(set)
    for tensor in tensors:
        path = tensor.split(".")[:-1]
        for depth in range(len(path) + 1):
            part = original.module.get_submodule(".".join(path[:depth]))
            config = getattr(part, "config", getattr(part, "cfg", None))
            stated = config if isinstance(config, dict) else getattr(config, "__dict__", {})
            about_heads = {name: n for name, n in stated.items() if "head" in str(name)}
            is_near = depth >= len(path) - 1 and type(part).__name__ != "Linear"
            for name, number in (about_heads | (vars(part) if is_near else {})).items():
                if type(number) is int:
                    numbers[name].add(number)
    return {name: min(found) for name, found in sorted(numbers.items()) if len(found) == 1}
