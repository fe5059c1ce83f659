"""Tells whether a mapping's sizes hold for a module. A wrong head size fits every shape."""

import dataclasses
from collections.abc import Iterable

from bridge._match.file import Contents
from bridge._match.formula import Formula
from bridge._match.source import Source


def proved_on(contents: Contents, rules: Iterable[Formula], source: Source) -> Contents:
    """The contents, with a record of the module on which their sizes and scales were proved."""
    names = [name for rule in rules if _uses_sizes(rule, source) for name in rule.torch]
    shapes = tuple(sorted({tuple(source[name].shape) for name in names}))
    return dataclasses.replace(contents, sizes_are_for=shapes, sizes_go_with=source.numbers(names))


def what_changed(contents: Contents, rules: Iterable[Formula], source: Source) -> str | None:
    """How the module that the sizes were proved on differed from this one."""
    now = proved_on(contents, rules, source)
    if contents.sizes_are_for and not {*now.sizes_are_for} <= {*contents.sizes_are_for}:
        return "tensors of other shapes"
    for name, number in contents.sizes_go_with.items():
        if now.sizes_go_with.get(name, number) != number:
            return f"a module with {name} = {number}, not {now.sizes_go_with[name]}"
    return None


def _uses_sizes(rule: Formula, source: Source) -> bool:
    is_flat = rule.channels_last and len(source[rule.torch[0]].shape) == 2
    return bool(rule.needed_sizes or is_flat or rule.scale != 1)
