"""A module's forward pass, as a list of PyTorch's calls in the order in which they were made."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from minillm_jax._base.errors import InputError

HELD = ("weight", "table", "member")
"""What a module holds. These nodes are arguments of others, and have no place in the list."""
CHECKS = ("guard", "assume")
"""What the module's Python took to be true of a size, or of a tensor made from sizes."""
_numbers = itertools.count()


@dataclass(eq=False)
class Scope:
    """One call of a module or of a Python function."""

    kind: Literal["module", "function", "inline", "hidden"]
    """The last two are written into their caller, and an inline one lends it its variables."""
    name: str
    path: str
    """Of the module, or of the one that the function was called from."""
    parent: "Scope | None" = None
    parameters: list["Node"] = field(default_factory=list)

    def chain(self) -> list["Scope"]:
        """From the outermost call down to this one."""
        return [*(self.parent.chain() if self.parent else ()), self]

    @property
    def is_merged(self) -> bool:
        return self.kind in ("inline", "hidden")

    @property
    def written(self) -> "Scope":
        """The one in whose text its operations stand."""
        return self.parent.written if self.is_merged and self.parent else self

    @property
    def owner(self) -> "Scope":
        return self.parent.owner if self.kind != "module" and self.parent else self


@dataclass(eq=False, repr=False)
class Node:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    value: Any
    """A tensor with no contents, a number, or a tuple of those. A held tensor is the real one."""
    scope: Scope
    place: str = ""
    """Its file and line."""
    func: Any = None
    """Computes it again from its arguments."""
    template: str = ""
    """Its text, with `{0}` for an argument, if it has no rule."""
    path: str = ""
    """The name of an input, or of what a module holds."""
    is_data: bool = False
    """It depends on the values of an input or a parameter, and not on shapes alone."""
    learns: bool = False
    loop: "Node | None" = None
    names: dict[Scope, list[str]] = field(default_factory=dict)
    """The variables that held it in each call."""
    shapes: tuple[Any, ...] = ()
    """Its shape, or a number's value, at each probed size of the inputs."""
    number: int = field(default_factory=_numbers.__next__)

    def __repr__(self) -> str:
        return f"_{self.number}"

    @property
    def operands(self) -> list["Node"]:
        return [x for x in leaves((self.args, self.kwargs)) if type(x) is Node]

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor)

    @property
    def is_static(self) -> bool:
        return len(set(self.shapes)) == 1

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def where(self) -> str:
        owner = self.scope.owner
        return f"{owner.path or 'the module'} ({owner.name}), at {self.place}"

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def swap(self, old: "Node", new: "Node") -> None:
        self.args, self.kwargs = swapped((self.args, self.kwargs), {old: new})

    def become(self, op: str, *args: Any, template: str = "") -> None:
        """The same value, computed in another way."""
        self.op, self.args, self.kwargs, self.template = op, args, {}, template


@dataclass(eq=False)
class Graph:
    module: nn.Module
    inputs: list[Node]
    nodes: list[Node]
    output: Any
    """A node, or tuples and dicts of them."""
    conditions: list[tuple[str, str]] = field(default_factory=list)
    """What the file checks first, and what it says if that is true."""
    untrainable: str | None = None
    """Where train() mode does something that the graph lacks."""

    @property
    def training_places(self) -> tuple[set[str], bool]:
        """All that bears on training, and that a comparison of outputs cannot see."""
        unseen = (x for x in self.nodes if x.op == "detach" and x.args[0].learns)
        dropouts = (x for x in self.nodes if x.op.startswith("dropout"))
        return {x.place for x in (*unseen, *dropouts)}, bool(self.untrainable)

    @property
    def outputs(self) -> list[Node]:
        return [x for x in leaves(self.output) if type(x) is Node]

    @property
    def held(self) -> list[Node]:
        used = (*(x for node in self.nodes for x in node.operands), *self.outputs)
        return [*dict.fromkeys(x for x in used if x.op in HELD)]

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the output."""
        users = defaultdict[Node, list[Node | None]](list)
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        for node in self.outputs:
            users[node].append(None)
        return users

    def copy(self) -> "Graph":
        copies = {node: replace(node) for node in (*self.inputs, *self.nodes)}
        for node in copies.values():
            node.args, node.kwargs, node.loop = swapped((node.args, node.kwargs, node.loop), copies)
        return Graph(self.module, *swapped((self.inputs, self.nodes, self.output), copies))

    def prune(self) -> None:
        live = ancestors([*self.outputs, *(node for node in self.nodes if node.op in CHECKS)])
        self.nodes = [node for node in self.nodes if node in live]

    def rewrite(self, change: Callable[[Node], Any]) -> None:
        """`change` may edit each node in turn, or return what takes its place."""
        replaced: dict[Node, Any] = {}
        for node in self.nodes:
            node.args, node.kwargs = swapped((node.args, node.kwargs), replaced)
            if (new := change(node)) is not None:
                replaced[node] = new
                for scope, names in node.names.items() if type(new) is Node else ():
                    new.names[scope] = [*dict.fromkeys(new.names.get(scope, []) + names)]
                    scope.parameters = [new if x is node else x for x in scope.parameters]
        self.output = swapped(self.output, replaced)
        self.prune()


class Refusal(InputError):
    """Something in the module that has no translation."""

    def __init__(self, what: str, node: Node) -> None:
        super().__init__(f"Cannot translate {what}, in {node.where}. Nothing was written.")
        self.what, self.node = what, node


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict | slice):
        parts = (tree.start, tree.stop, tree.step) if isinstance(tree, slice) else tree
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from leaves(part)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(change, part) for key, part in tree.items()}
    if isinstance(tree, slice):
        return slice(*mapped(change, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)([mapped(change, x) for x in tree])
    return change(tree)


def swapped(tree: Any, replaced: dict[Node, Any]) -> Any:
    return mapped(lambda x: replaced.get(x, x) if type(x) is Node else x, tree)


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """With the nodes themselves, but without what only those at which it stops depend on."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if stop(node) else node.operands
    return found


def is_op(x: Any, *ops: str) -> bool:
    return type(x) is Node and x.op in ops


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_within(path: str, owner: str) -> bool:
    return not owner or path.startswith(f"{owner}.")
