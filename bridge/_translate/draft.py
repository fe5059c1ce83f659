"""A port's source and its mapping, from one trace of the module. Nothing is proved yet."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from bridge._match.file import Contents
from bridge._match.formula import Formula
from bridge._match.names import generalised, listed
from bridge._match.source import Source as Tensors
from bridge._match.stored_names import stored_names
from bridge._translate.examples import Example
from bridge._translate.graph import Graph, Node
from bridge._translate.passes import tidy
from bridge._translate.passes.attention import find_attention
from bridge._translate.passes.layers import use_layers
from bridge._translate.passes.masks import shorten_masks, tidy_padding
from bridge._translate.passes.products import find_experts, find_projections
from bridge._translate.passes.scopes import choose_scopes
from bridge._translate.passes.tables import fold_scalars, write_tables
from bridge._translate.passes.weightless import add_weightless_layers
from bridge._translate.record.loan import Mode
from bridge._translate.settings import Settings
from bridge._translate.shapes.domain import Branch, Domain, integers
from bridge._translate.shapes.replay import Shapes
from bridge._translate.write.parts import Parts
from bridge._translate.write.source import Source, write_source

AGAINST_A_LENGTH = (
    "lt",
    "le",
    "gt",
    "ge",
    "add",
    "sub",
    "tril",
    "triu",
    "clamp",
    "floor_divide",
    "number",
)


@dataclass(frozen=True)
class Draft:
    graph: Graph
    domain: Domain
    source: Source
    tables: dict[str, np.ndarray]
    windows: set[int]
    """The numbers that a length or a position is held against."""
    mode: Mode
    training_places: tuple[set[str], bool]

    @classmethod
    def of(
        cls, example: Example, shapes: Shapes, mode: Mode, kept: Container[Branch] = ()
    ) -> "Draft":
        """`kept` are the branches on a size whose other way is known to compute something else."""
        graph, settings = example.trace(shapes, mode), Settings(example.module)
        in_training = graph.training_places
        domain = Domain(graph)
        domain.settle(kept)
        windows = integers(
            x for x in graph.nodes if x.op in AGAINST_A_LENGTH and not (x.is_data or x.is_static)
        )
        tidy_padding(graph, domain)
        tidy.drop_identities(graph)
        fold_scalars(graph, domain)
        tidy.drop_identities(graph)  # Some show only once others are gone.
        find_attention(graph, domain)
        shorten_masks(graph, domain)
        windows |= {x.kwargs["window"] or 0 for x in graph.nodes if x.op == "attention"}
        find_projections(graph)
        find_experts(graph)
        tidy.free_shapes(graph)
        use_layers(graph, settings, example.training)
        add_weightless_layers(graph, settings)
        choose_scopes(graph)
        tidy.merge_repeats(graph)
        tables = write_tables(graph, settings)
        return cls(graph, domain, write_source(graph, settings), tables, windows, mode, in_training)

    @property
    def longest_function(self) -> int:
        """In operations. A loop that stays unrolled makes it long."""
        return max(Counter(node.scope.written for node in self.graph.nodes).values(), default=0)

    @property
    def origins(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {
            name: (rule.torch[0], rule.axes) for name, rule in _rules(self.source.parts).items()
        }

    def mapping(self) -> Contents:
        tensors, rules = Tensors.of(self.graph.module), _rules(self.source.parts)
        used = {tensors.canonical[rule.torch[0]] for rule in rules.values()}
        left = [
            name for name, first in tensors.canonical.items() if name == first and name not in used
        ]
        parameters = tensors.parameters or []
        return Contents(
            generalised(rules),
            unused=listed([name for name in left if name in parameters], used),
            buffers=listed([name for name in left if name not in parameters], used),
            tied={name: first for name, first in tensors.canonical.items() if name != first},
            stored_as=stored_names(self.graph.module),
        )


def _rules(parts: Parts) -> dict[str, Formula]:
    rules = {}
    for route, held in parts.root.walk():
        name = ".".join(map(str, route))
        if isinstance(held, Node) and held.op == "weight":
            rules[name] = Formula((held.path,))
        elif isinstance(held, Node):
            for key, weight in held.value.weights.items():
                axes = {"axes": held.value.axes} if key == "kernel" and held.value.axes else {}
                rules |= {f"{name}.{key}": Formula((weight.path,), **axes)} if weight else {}
    return rules
