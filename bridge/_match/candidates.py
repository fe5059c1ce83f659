"""The rules that are worth trying for a slot, in tiers from the likeliest to the last resort."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bridge._layouts.rule import fits
from bridge._match.clues import Clue
from bridge._match.forms import Forms
from bridge._match.formula import Formula
from bridge._match.names import NUMBER, without_numbers
from bridge._match.stages import Slot
from minillm_jax._base.errors import InputError
from minillm_jax._base.types import Shape

WINDOW = 8
"""The two sides use their weights in nearly the same order: within this many, as a rule."""
MOST_JOINED = 4

Chosen = Mapping[Slot, Formula | None]
"""None keeps the port's own values."""


class Candidates:
    def __init__(
        self, shapes: Mapping[str, Shape], clues: Mapping[str, Clue], forms: Forms
    ) -> None:
        """`shapes` are PyTorch's, in the order of first use."""
        self._shapes, self._clues, self._forms = shapes, clues, forms
        self._order = {name: place for place, name in enumerate(shapes)}
        self._namesakes = collections.defaultdict(list)
        for name in shapes:
            self._namesakes[without_numbers(name)].append(name)

    def by_analogy(self, slot: Slot, chosen: Chosen) -> Iterator[tuple[Slot, Formula]]:
        """What was right for a namesake in an earlier layer, moved on, and which slot that was."""
        used, pattern, seen = _Used(chosen), without_numbers(slot.name), set()
        for earlier, rule in reversed([*chosen.items()]):
            if not rule or (without_numbers(earlier.name), earlier.shape) != (pattern, slot.shape):
                continue
            for place in range(len(NUMBER.findall(rule.torch[0]))):
                pieces = itertools.zip_longest(rule.torch, rule.parts)
                names = tuple(
                    next((n for n in self._after(name, place) if used.allows(n, rule, part)), "")
                    for name, part in pieces
                )
                moved = dataclasses.replace(rule, torch=names)
                if (
                    all(names)
                    and moved not in seen
                    and self._shapes_of(moved) == self._shapes_of(rule)
                ):
                    seen.add(moved)
                    yield earlier, moved

    def _after(self, name: str, place: int) -> Iterator[str]:
        """The later tensors whose names differ from it in the number at that place alone."""

        def others(one: str) -> list[str]:
            return [number for index, number in enumerate(NUMBER.findall(one)) if index != place]

        namesakes, own = self._namesakes[without_numbers(name)], others(name)
        return (one for one in namesakes[namesakes.index(name) + 1 :] if others(one) == own)

    def _shapes_of(self, rule: Formula) -> list[Shape]:
        return [self._shapes[name] for name in rule.torch]

    def is_next(self, rule: Formula, chosen: Chosen) -> bool:
        """Whether it takes the first tensor that is still free."""
        return self._free(_Used(chosen))[0] in rule.torch

    def as_its_kernel(self, slot: Slot, chosen: Chosen) -> Iterator[Formula]:
        """A bias is cut, reordered and joined as the rows of its kernel are."""
        used = _Used(chosen)
        for rule in filter(None, [*chosen.values()][-MOST_JOINED:]):
            names = tuple(re.sub("weight(?!.*weight)", "bias", name) for name in rule.torch)
            if rule.channels_last or names == rule.torch:
                continue
            bias = dataclasses.replace(rule, torch=names, axis=0, flipped=False, axes=(), offset=0)
            if all(name in self._shapes for name in names) and used.allows_all(bias):
                unscaled = dataclasses.replace(bias, scale=1)
                sums = self._forms.summed(self._window(chosen), math.prod(slot.shape))
                others = [one for one in sums if names[0] in one.torch and used.allows_all(one)]
                yield from self._oriented(
                    dict.fromkeys([bias, unscaled, *others]), slot.shape, thorough=False
                )

    def nearby(self, slot: Slot, chosen: Chosen, thorough: bool) -> Iterator[Formula]:
        used = _Used(chosen)
        free, window, size = self._free(used), self._window(chosen), math.prod(slot.shape)
        rules = itertools.chain(
            (rule for name in window for rule in self._from_one(name, size, used, thorough)),
            self._from_several([name for name in window if name not in used.parts], size),
            self._from_experts(window, {*free}, size),
            (rule for rule in self._forms.summed(window, size) if used.allows_all(rule)),
        )
        turned = (one for rule in rules for one in self._with_rope(rule, thorough))
        return self._forms.scaled(self._oriented(turned, slot.shape, thorough), slot, thorough)

    def unusual(self, slot: Slot, chosen: Chosen, thorough: bool) -> Iterator[Formula]:
        tables = [name for name in self._shapes if self._clues[name].operation == "embedding"]
        rules = self._forms.unusual(dict.fromkeys(self._window(chosen) + tables), slot)
        return self._forms.scaled(self._oriented(rules, slot.shape, thorough), slot, thorough)

    def _window(self, chosen: Chosen) -> list[str]:
        free, last = (
            self._free(_Used(chosen)),
            next(filter(None, reversed([*chosen.values()])), None),
        )
        after = [name for name in free if last and self._order[name] > self._order[last.torch[0]]]
        return [*dict.fromkeys(free[: WINDOW + 4] + after[:WINDOW])]

    def anywhere(self, slot: Slot, chosen: Chosen, thorough: bool) -> Iterator[Formula]:
        """Far from where PyTorch uses it, or used a second time, as a tied head is."""
        size, nothing = math.prod(slot.shape), _Used({})
        names = dict.fromkeys([*self._free(_Used(chosen)), *self._shapes])
        rules = (rule for name in names for rule in self._from_one(name, size, nothing, False))
        turned = (one for rule in rules for one in self._with_rope(rule, False))
        return self._forms.scaled(self._oriented(turned, slot.shape, thorough), slot, thorough)

    def _free(self, used: "_Used") -> list[str]:
        return [name for name in self._shapes if not used.is_whole(name)] or [*self._shapes]

    def _from_one(self, name: str, size: int, used: "_Used", thorough: bool) -> Iterator[Formula]:
        shape, clue = self._shapes[name], self._clues[name]
        total = math.prod(shape)
        if total == size and name not in used.parts:
            yield Formula((name,))
            yield from self._channels_last(name)
            if math.prod(shape[2:]) > 1:
                yield Formula((name,), flipped=True)
        for whole in self._cuts(name, size, thorough) if size <= total else ():
            count = whole.count
            runs: list[Sequence[int]] = [(part,) for part in range(count)]
            if count == clue.parts:
                runs += [range(a, b) for a in range(count) for b in range(a + 2, count + 1)]
            for run in runs:
                reordered = len(run) == 2 or (thorough and len(run) <= MOST_JOINED)
                for parts in itertools.permutations(run) if reordered else [tuple(run)]:
                    if all(used.allows(name, whole, part) for part in parts):
                        rule = dataclasses.replace(whole, torch=(name,) * len(parts), parts=parts)
                        yield from self._joinings(rule)

    def _cuts(self, name: str, size: int, thorough: bool) -> Iterator[Formula]:
        shape, clue = self._shapes[name], self._clues[name]
        ratio, rest = divmod(math.prod(shape), size)
        is_stack = len(shape) > 2 and ratio == shape[0]
        may_be_fused = ratio <= 8 and (thorough or re.search(r"(weight|bias)_(ih|hh)", name))
        counts = {clue.parts, ratio if not rest and (is_stack or may_be_fused) else 1}
        for axis in range(len(shape)) if len(shape) <= 3 else [0]:
            cuts: list[tuple[Any, dict[str, int]]] = [(n, {}) for n in sorted(counts - {1})]
            cuts += [(clue.shares, {})] if clue.shares else []
            if clue.head_dim and clue.parts == 3:
                heads = shape[axis] // clue.head_dim
                cuts += [
                    ("qkv", {"queries_per_key": n}) for n in range(2, heads) if heads % (n + 2) == 0
                ]
            for cut, sizes in cuts:
                for by, more in self._interleavings(name, cut if isinstance(cut, int) else 3):
                    yield Formula((name,), axis, cut, by, (0,), sizes=_sorted(sizes | more))

    def _from_several(self, window: list[str], size: int) -> Iterator[Formula]:
        """Neighbours of the same width, in any order."""
        for axis in range(3):
            alike = collections.defaultdict(list)
            for name in window:
                if axis < len(shape := self._shapes[name]) and (len(shape) <= 3 or not axis):
                    alike[shape[:axis], shape[axis + 1 :]].append(name)
            for names, count in itertools.product(alike.values(), range(2, MOST_JOINED + 1)):
                for start in range(min(len(names) - count + 1, 3)):
                    if (
                        sum(math.prod(self._shapes[n]) for n in names[start : start + count])
                        == size
                    ):
                        for order in itertools.permutations(names[start : start + count]):
                            yield from self._joinings(Formula(order, axis))

    def _from_experts(self, window: list[str], free: set[str], size: int) -> Iterator[Formula]:
        """One tensor of each expert, a half of one, or two side by side."""
        series = []
        for name in window:
            for number in NUMBER.finditer(name):  # The first expert may have had no token.
                start, end = name[: number.start()], name[number.end() :]
                numbered = (f"{start}{n}{end}" for n in itertools.count())
                series.append(tuple(itertools.takewhile(self._shapes.__contains__, numbered)))
        series = [names for names in dict.fromkeys(series) if names[1:] and free.issuperset(names)]
        for names in series:
            total, count = len(names) * math.prod(self._shapes[names[0]]), len(names)
            if total == size:
                yield Formula(names)
            for part in (0, 1) if total == 2 * size else ():
                yield Formula(names, cut=2, parts=(part,) * count)
            for others in series if 2 * total == size else ():
                if others != names and len(others) == count:
                    yield Formula(tuple(itertools.chain(*zip(names, others, strict=True))))

    def _joinings(self, rule: Formula) -> Iterator[Formula]:
        options = self._interleavings(rule.torch[0], len(rule.torch))
        for by, sizes in options if rule.torch[1:] else options[:1]:
            yield dataclasses.replace(rule, join_by=by, sizes=_sorted(dict(rule.sizes) | sizes))

    def _interleavings(self, name: str, count: int) -> list[tuple[Any, dict[str, int]]]:
        options: list[tuple[Any, dict[str, int]]] = [("block", {})]
        if head_dim := self._clues[name].head_dim:
            return [*options, ("head", {"head_dim": head_dim})]
        return options + ([("row", {})] if count == 2 else [])

    def _channels_last(self, name: str) -> Iterator[Formula]:
        """A convolution done as a product, or a product on a flattened image."""
        shape = self._shapes[name]
        if len(shape) > 2 and shape[1] > 1:
            yield Formula((name,), channels_last=True)
        before = [one for one in [*self._shapes.values()][: self._order[name]] if len(one) > 1]
        if len(shape) == 2 and before and len(before[-1]) > 2 and 1 < before[-1][0] < shape[1]:
            yield Formula((name,), channels_last=True, sizes=(("channels", before[-1][0]),))

    def _with_rope(self, rule: Formula, thorough: bool) -> Iterator[Formula]:
        yield rule
        clues = [self._clues[name] for name in rule.torch]
        parts = rule.parts or (0,) * len(clues)
        rotated = tuple(index for index, clue in enumerate(clues) if parts[index] in clue.rotated)
        if not rotated or rule.channels_last or (not rule.parts and clues[0].parts > 1):
            return
        clue = clues[rotated[0]]
        axes = [rule.axis] if rule.moves_rows else range(min(len(self._shapes[rule.torch[0]]), 2))
        widths = sorted(clue.rotary_dims, reverse=True)
        for axis, width, way in itertools.product(axes, widths, ("to_halves", "to_pairs")):
            sizes = {"head_dim": clue.head_dim} | (
                {"rotary_dim": width} if width != clue.head_dim else {}
            )
            changes: dict[str, Any] = {"axis": axis, "rope": way, "rotated": rotated}
            yield dataclasses.replace(rule, **changes, sizes=_sorted(dict(rule.sizes) | sizes))

    def _oriented(
        self, rules: Iterable[Formula], shape: Shape, thorough: bool
    ) -> Iterator[Formula]:
        for rule in rules:
            joined = self._joined(rule, shape)
            for axes in _orientations(joined, shape, thorough) if joined else ():
                yield dataclasses.replace(rule, axes=axes)

    def _joined(self, rule: Formula, shape: Shape) -> Shape | None:
        with contextlib.suppress(InputError):
            joined = rule.joined(self._shapes_of(rule), shape)
            return joined if math.prod(joined) == math.prod(shape) else None
        return None


class _Used:
    """Which tensors are taken, and of those that are cut, how and which parts."""

    def __init__(self, chosen: Chosen) -> None:
        self.parts: dict[str, set[int | None]] = {}
        self._cuts: dict[str, Formula] = {}
        for rule in filter(None, chosen.values()):
            for name, part in itertools.zip_longest(rule.torch, rule.parts):
                self.parts.setdefault(name, set()).add(part)
                self._cuts[name] = rule

    def is_whole(self, name: str) -> bool:
        return name in self.parts and len(self.parts[name]) >= self._cuts[name].count

    def allows_all(self, rule: Formula) -> bool:
        return all(
            self.allows(name, rule, part)
            for name, part in itertools.zip_longest(rule.torch, rule.parts)
        )

    def allows(self, name: str, rule: Formula, part: int | None) -> bool:
        def cutting(one: Formula) -> tuple[Any, ...]:
            return one.axis, one.cut, one.cut_by, dict(one.sizes).get("queries_per_key")

        if name not in self.parts:
            return True
        return part not in self.parts[name] and cutting(self._cuts[name]) == cutting(rule)


@functools.cache
def _orientations(joined: Shape, shape: Shape, thorough: bool) -> list[tuple[int, ...]]:
    """The values of `axes` that fit. Axes of size 1 go where a larger model would have them."""
    own, ends = tuple(range(len(shape))), {*itertools.accumulate(joined, operator.mul)}

    def likelihood(axes: tuple[int, ...]) -> tuple[bool, int]:
        jumps = sum(b != a + 1 for a, b in itertools.pairwise(axes))
        return tuple(shape[axis] for axis in axes) != joined, jumps

    found: dict[tuple[int, ...], tuple[int, ...]] = {}
    for axes in sorted(itertools.permutations(own) if len(own) < 7 else [own], key=likelihood):
        long = tuple(axis for axis in axes if shape[axis] > 1)
        passed = itertools.accumulate((shape[axis] for axis in long), operator.mul)
        in_order = all(
            a < b or end in ends
            for (a, b), end in zip(itertools.pairwise(long), passed, strict=False)
        )
        if fits(joined, tuple(shape[axis] for axis in axes)) and (in_order or thorough):
            found.setdefault(long, () if axes == own else axes)
    return [*found.values()]


def _sorted(sizes: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(sizes.items()))
