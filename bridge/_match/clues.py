"""What PyTorch's own operations tell about each weight: if it is fused, turned or scaled."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Values

PRODUCTS = ("mm", "bmm", "baddbmm", "convolution")
CUTS = ("split", "unsafe_split", "split_with_sizes", "slice", "select", "unbind")
ON_THE_WAY = ("add", "view", "unsafe_view", "transpose", "t", "permute", "clone", "squeeze")
LINEAR = (
    *ON_THE_WAY,
    *CUTS,
    "mul",
    "div",
    "neg",
    "cat",
    "stack",
    "expand",
    "unsqueeze",
    "to_copy",
    "bmm",
)


@dataclass
class Clue:
    parts: int = 1
    """Into how many its result is cut."""
    shares: tuple[int, ...] = ()
    """Their proportions, if they are unequal."""
    head_dim: int | None = None
    """For a weight of the queries, keys or values."""
    rotated: set[int] = field(default_factory=set)
    """Which of its parts may go through RoPE."""
    rotary_dims: set[int] = field(default_factory=set)
    scales: set[float] = field(default_factory=set)
    """The numbers that its result is multiplied by, which a port may have folded into it."""
    sums: set[int] = field(default_factory=set)
    """For a bias, the sums that it goes into before anything else reads it."""
    operation: str = ""
    """In which it first meets the inputs."""


def clues(trace: Trace) -> dict[str, Clue]:
    values, found = trace.values, collections.defaultdict[str, Clue](Clue)
    roles = collections.defaultdict[str, dict[str, bool]](dict)
    for role, head_dim, way in _attention_operands(values):
        products = [
            values[i].shape[-1] for i in way if values[i].operation == "mul" and values[i].shape
        ]
        is_complex = any(values[i].operation == "view_as_complex" for i in way)
        turned = role != "v" and (len(products) > 1 or is_complex)
        for name in {name for index in way for name in values[index].weights}:
            roles[name][role], found[name].head_dim = turned, head_dim
            widths = {n * width for width in products for n in (1, 2)} | {head_dim}
            found[name].rotary_dims |= {
                n for n in widths if turned and 2 < n <= head_dim and n % 2 == 0
            }
    children = collections.defaultdict(list)
    for index, value in values.items():
        for parent in value.parents:
            children[parent].append(index)
    for name, first in trace.first_uses.items():
        turned_parts = [roles[name][role] for role in "qkv" if role in roles[name]]
        found[name].rotated = {part for part, turned in enumerate(turned_parts) if turned}
        found[name].operation = values[first].operation
        found[name].scales = _scales(values, _linear_after(values, children, first))
        found[name].sums = _sums(values, children, first)
        whole, pieces = _pieces(values, children, first)
        equal = (whole // size for size in pieces if whole <= 8 * size and whole % size == 0)
        found[name].parts = len(turned_parts) or next(equal, 1)
        if not turned_parts and sum(pieces) == whole and len({*pieces}) > 1:
            found[name].shares = tuple(size // math.gcd(*pieces) for size in pieces)
            found[name].parts = len(pieces)
    taken = {scale for clue in found.values() for scale in clue.scales}
    for name, first in trace.first_uses.items():  # A factor on the weight itself, or on its input.
        found[name].scales |= _scales(values, _linear_before(values, first)) - taken
    of_queries = {c for name in [*found] if "q" in roles[name] for c in found[name].scales}
    for name in (name for name, own in roles.items() if own.keys() == {"k"}):
        found[name].scales -= of_queries  # Either would do, and ports fold it into the queries.
    return found


def _attention_operands(values: Values) -> Iterator[tuple[str, int, set[int]]]:
    """q, k or v, the size of a head, and the values between the projection and the attention."""
    products = {}
    for index, value in values.items():
        varying = [parent for parent in value.parents if values[parent].varies]
        if value.operation in ("bmm", "baddbmm") and len(varying) > 1 and not value.weights:
            products[index] = varying[-2:]
            left, right = (_way_back(values, operand) for operand in varying[-2:])
            if left & products.keys():
                yield "v", value.shape[-1], right
            else:
                head_dim = values[varying[-2]].shape[-1]
                yield from (("q", head_dim, left), ("k", head_dim, right))


def _way_back(values: Values, end: int) -> set[int]:
    way, pending = set(), [end]
    while pending:
        if (index := pending.pop()) not in way and values[index].varies:
            way.add(index)
            pending += () if values[index].operation in PRODUCTS else values[index].parents
    return way


def _pieces(values: Values, children: dict[int, list[int]], index: int) -> tuple[int, list[int]]:
    """A value's size, and the sizes of what is soon cut from it."""
    for _ in range(6):
        whole, following = math.prod(values[index].shape), children[index]
        sizes = (math.prod(values[i].shape) for i in following if values[i].operation in CUTS)
        if pieces := [size for size in sizes if 0 < size < whole]:
            return whole, pieces
        if len(following) != 1 or values[following[0]].operation not in ON_THE_WAY:
            break
        [index] = following
    return whole, []


def _linear_before(values: Values, first: int) -> set[int]:
    near, edge = set(), {first}
    for _ in range(3):
        edge = {p for i in edge for p in values[i].parents if values[p].operation in LINEAR}
        near |= edge
    return near


def _linear_after(values: Values, children: dict[int, list[int]], first: int) -> set[int]:
    near, edge = set[int](), {first}
    for _ in range(16):
        following = (child for index in edge for child in children[index])
        edge = {i for i in following if values[i].operation in LINEAR} - near
        near |= edge
    return near


def _scales(values: Values, indices: set[int]) -> set[float]:
    scalings = (values[i] for i in indices if values[i].operation in ("mul", "div"))
    found = {c if x.operation == "mul" else 1 / c for x in scalings for c in x.constants if c > 0}
    return found - {1, math.inf}


def _sums(values: Values, children: dict[int, list[int]], first: int) -> set[int]:
    found, edge = set(), {first} if values[first].operation == "add" else set()
    for _ in range(8):
        found |= {index for index in edge if values[index].operation == "add"}
        passed_on = (
            i for i in edge if all(values[c].operation in ON_THE_WAY + CUTS for c in children[i])
        )
        edge = {child for index in passed_on for child in children[index]}
    return found
