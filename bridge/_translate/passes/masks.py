"""Tells what a mask is by computing it at many lengths, however the module spelt it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge._translate.graph import HELD, Graph, Node, ancestors, is_op
from bridge._translate.names import named
from bridge._translate.shapes.domain import Domain, integers
from bridge._translate.shapes.replay import Replay, extent

HIDDEN = -1e4
"""A score this low has a weight of exactly 0."""


class Mask(NamedTuple):
    node: Node
    hides: bool = False
    """True marks what is hidden, and not what is seen."""


class Band(NamedTuple):
    is_causal: bool = False
    window: int | None = None


def tidy_padding(graph: Graph, domain: Domain) -> None:
    """Padding's mask is often picked apart by counters, and joined with one that hides nothing."""
    users, probes = graph.users(), [x for x in domain.probes if extent(x.shapes) < 512]

    def is_always(node: Any, test: Callable[[Tensor], Any]) -> bool:
        if type(node) is not Node or node.is_data or not node.is_tensor or not probes:
            return False
        sources = ancestors([node], lambda x: x.op == "size")
        if any(x.op in HELD for x in sources) or max(integers(sources), default=0) > 4:
            return False  # It may change at a length that is not tried.
        return not node.loop and all(test(probe.real(node)) for probe in probes)

    def counts(x: Tensor) -> bool:
        return torch.equal(x.flatten(), torch.arange(x.numel()))

    def change(node: Node) -> Any:
        if node.op == "and" and all(is_op(x, "expand") for x in users[node]):
            is_idle = node.dtype == torch.bool and is_always(node.args[0], torch.all)
            return node.args[1] if is_idle else None
        if node.op == "getitem" and node.args[0].ndim == 2 and len(node.operands) == 3:
            mask, rows, columns = node.operands
            is_whole = node.shapes == tuple((b, 1, 1, t) for b, t in mask.shapes)
            if (
                is_whole
                and is_always(rows, counts)
                and is_always(columns, counts)
                and rows.shape[1:] == (1, 1, 1)
            ):
                node.args = mask, (slice(None), None, None)
        return None

    graph.rewrite(change)


def shorten_masks(graph: Graph, domain: Domain) -> None:
    """A causal one that attention did not take over is made in one line."""
    users = graph.users()
    for node in reversed(graph.nodes):
        is_square = node.is_tensor and node.ndim > 1 and node.shape[-1] == node.shape[-2]
        if is_square and node.dtype == torch.bool and not (node.is_data or node.is_static):
            is_last = any(
                not x or x.is_data or not x.is_tensor or x.dtype != torch.bool for x in users[node]
            )
            sources = ancestors([node], lambda x: x.op == "size")
            is_long = len(sources) > 5 or any(x.op in HELD for x in sources)
            band = (
                is_last and is_long and band_of([Mask(node)], [x[-2:] for x in node.shapes], domain)
            )
            if band:
                sizes = [_size(node, axis) for axis in range(node.ndim)]
                if all(x is not None for x in sizes):
                    window = named("sliding_window", band.window)
                    seen = "jnp.tri({1}, dtype=bool)" if band.is_causal else "True"
                    seen += " & ~jnp.tri({1}, k=-{2}, dtype=bool)" * bool(window)
                    node.become(
                        "text",
                        tuple(sizes),
                        sizes[-1],
                        window,
                        template=f"jnp.broadcast_to({seen}, {{0}})",
                    )
    graph.prune()


def _size(mask: Node, axis: int) -> Any:
    """One of the mask's own, as a number or as read from something that it was made with."""
    sizes = tuple(shape[axis] for shape in mask.shapes)
    if len({*sizes}) == 1:
        return sizes[0]
    read = [
        x
        for x in ancestors([mask], lambda x: x.op == "size")
        if x.op == "size" and x.shapes == sizes
    ]
    return min(read, key=lambda x: x.number, default=None)


def band_of(masks: list[Mask], lengths: list[tuple[int, int]], domain: Domain) -> Band | None:
    """What the masks come to at every length, up to past each number that they are made with."""
    if any(mask.node.is_data for mask in masks):
        return None
    sources = ancestors((mask.node for mask in masks), lambda x: x.is_data or x.op == "size")
    marks = integers(x for x in sources if not x.is_data and x.op != "size")
    marks |= {size for x in sources if x.op in HELD for size in x.shape}
    marks |= {x.value for x in sources if x.op == "size" and x.is_static}
    enough = min((t for t, _ in lengths if t > max(marks, default=0) + 1), default=max(lengths)[0])
    chosen = [
        (shape, probe)
        for shape, probe in zip(lengths, domain.probes, strict=True)
        if shape[0] <= max(enough, 2 * lengths[0][0])
        and (shape[1] <= max(enough, 2 * lengths[0][1]))
    ]
    band = None
    with contextlib.suppress(LookupError):
        for shape, probe in sorted(chosen, key=lambda one: one[0], reverse=True):
            seen = _seen(masks, probe, shape)
            band = band or _guess(seen)
            if seen is None or not (seen == _drawn(band, shape)).all():
                return None
            if band.is_causal and shape[0] != shape[1]:
                return None
        return band
    return None


def _seen(masks: list[Mask], probe: Replay, shape: tuple[int, int]) -> Tensor | None:
    """None if a mask also shifts scores."""
    seen = torch.ones(shape, dtype=torch.bool)
    for mask in masks:
        values = probe.real(mask.node)
        if values.is_floating_point():
            if not ((values == 0) | (values <= HIDDEN)).all():
                return None
            values = values == 0
        seen = seen & (values != mask.hides)
    return seen


def _guess(seen: Tensor | None) -> Band:
    if seen is None or seen.all():
        return Band()
    width = int(seen.reshape(-1, seen.shape[-1])[-1].sum())
    return Band(True, width if width < seen.shape[-1] else None)


def _drawn(band: Band, shape: tuple[int, int]) -> Tensor:
    seen = torch.ones(shape, dtype=torch.bool)
    seen = seen.tril() if band.is_causal else seen
    return seen.triu(1 - band.window) if band.window else seen
