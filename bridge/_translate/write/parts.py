"""The port's tree of attributes: the module's own, less what it never uses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from bridge._translate.graph import Graph, Node, joined
from bridge._translate.names import identifier

LISTS, DICTS = (nn.ModuleList, nn.ParameterList, nn.Sequential), (nn.ModuleDict, nn.ParameterDict)


@dataclass(eq=False)
class Part:
    module: Any
    path: str
    kind: Literal["class", "list", "dict"]
    children: dict[str, "Part | Node"] = field(default_factory=dict)
    """By PyTorch's names."""
    methods: dict[str, str] = field(default_factory=dict)
    """From the text of each way in which it was called, to that method's name."""

    @property
    def keys(self) -> dict[str, str | int]:
        """From PyTorch's name for each child to the port's."""
        keys: dict[str, Any] = {}
        for place, name in enumerate(self.children):
            keys[name] = place if self.kind == "list" else identifier(name, keys.values())
        return keys

    def walk(self, route: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], "Part | Node"]]:
        yield route, self
        for name, key in self.keys.items():
            child = self.children[name]
            yield from (
                child.walk((*route, key)) if isinstance(child, Part) else [((*route, key), child)]
            )


class Parts:
    def __init__(self, graph: Graph) -> None:
        self.root = Part(graph.module, "", "class")
        scopes = dict.fromkeys(x for node in graph.nodes for x in node.scope.chain())
        for scope in scopes:
            if scope.kind == "module":
                self._part(scope.path)
        for node in graph.held:
            owner, _, name = node.path.rpartition(".")
            self._holder(self._part(owner), name).children[name] = node
        for _, part in list(self.root.walk()):
            if isinstance(part, Part):
                order = [*part.module._parameters, *part.module._buffers, *part.module._modules]
                places = {name: at for at, name in enumerate(order)}
                part.children = dict(
                    sorted(part.children.items(), key=lambda x: places.get(x[0], len(places)))
                )
        self.routes = {x.path: route for route, x in reversed([*self.root.walk()])}
        self.classes = {
            x.path: x for _, x in self.root.walk() if isinstance(x, Part) and x.kind == "class"
        }

    def lengths_in(self, path: str) -> dict[str, int]:
        """Of a module's lists, by their text."""
        parts = self.classes[path].walk()
        return {attribute(at): len(x.children) for at, x in parts if isinstance(x, Part)}

    def reach(self, path: str, start: str) -> str:
        """Such as `self.layers[2].mlp`."""
        return attribute(self.routes[path][len(self.routes[start]) :])

    def _part(self, path: str) -> Part:
        part = self.root
        for name in filter(None, path.split(".")):
            holder = self._holder(part, name)
            if name not in holder.children:
                module = (
                    getattr(part.module, name)
                    if name not in part.module._modules
                    else part.module._modules[name]
                )
                is_numbered = all(map(_is_number, (*module._modules, *module._parameters)))
                is_container = type(module) in (*LISTS, *DICTS)
                kind: Any = ("list" if is_numbered else "dict") if is_container else "class"
                holder.children[name] = Part(module, joined(part.path, name), kind)
            child = holder.children[name]
            assert isinstance(child, Part)
            part = child
        return part

    def _holder(self, part: Part, name: str) -> Part:
        """The numbered children of a class of its own go into a list."""
        if part.kind != "class" or not _is_number(name):
            return part
        listed = part.children.setdefault("layers ", Part(part.module, part.path, "list"))
        assert isinstance(listed, Part)
        return listed


def attribute(route: tuple[Any, ...]) -> str:
    return "self" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in route)


def _is_number(name: str) -> bool:
    return bool(re.fullmatch("[0-9]+", name))
