"""One class for all the modules of a kind. Where they differ, its constructor takes an argument."""

import ast
import collections
import copy
import re
import statistics
from collections.abc import Callable
from typing import Any

from bridge._translate.graph import Graph, Node
from bridge._translate.names import identifier
from bridge._translate.passes.layers import is_trained
from bridge._translate.passes.tables import formula, values_of
from bridge._translate.settings import Settings
from bridge._translate.write.parts import Part, Parts
from bridge._translate.write.repeats import evaluated, expression, is_named

Hole = Callable[[list[Any], str], ast.expr]


class Classes:
    def __init__(self, graph: Graph, parts: Parts, settings: Settings, taken: set[str]) -> None:
        self._graph, self._settings, self._taken = graph, settings, taken
        self._made: dict[Part, str] = {}
        self._first_members: dict[type, set[str]] = {}
        self.definitions: list[str] = []
        groups = collections.defaultdict(list)
        for part in sorted(parts.classes.values(), key=_height):
            skeletons = tuple(map(_skeleton, part.methods))
            groups[type(part.module), _height(part), (*part.keys.values(),), skeletons].append(part)
        for group in groups.values():
            self._define(group, group[0] is parts.root)
        self.root = self._made[parts.root]

    def _define(self, group: list[Part], is_root: bool) -> None:
        first, arguments = group[0], dict[tuple[str, ...], tuple[str, list[str]]]()
        members = {"deterministic": "False"} if is_root and self._graph.untrainable else {}

        def argument(values: list[Any], hint: str) -> ast.expr:
            if (key := tuple(map(_meaning, values))) not in arguments:
                arguments[key] = (
                    identifier(hint, [name for name, _ in arguments.values()]),
                    [*map(ast.unparse, values)],
                )
            return ast.Name(arguments[key][0])

        def attribute(values: list[Any], hint: str) -> ast.expr:
            given = ast.unparse(argument(values, hint))
            name = next((k for k, x in members.items() if x == given), identifier(given, members))
            members[name] = given
            return expression(f"self.{name}")

        for place, key in enumerate(first.keys.values()):
            made = [expression(self._member(part, [*part.children][place])) for part in group]
            members[str(key)] = ast.unparse(_unified(made, str(key), argument))
        methods = []
        for place, name in enumerate(first.methods.values()):
            trees = [ast.parse([*part.methods][place]) for part in group]
            methods.append(
                ast.unparse(_unified(trees, "value", attribute)).replace(
                    "def _(", f"def {name}(", 1
                )
            )
        draws = any("rngs" in re.findall(r"\w+", text) for text in members.values())
        parameters = [f"{name}: {_annotation(values)}" for name, values in arguments.values()]
        parameters += ["rngs: nnx.Rngs"] * draws
        head = f"def __init__({', '.join(['self', *parameters])}) -> None:"
        init = "\n    ".join([head, *(f"self.{key} = {text}" for key, text in members.items())])
        name = self._name(type(first.module), {*map(str, first.keys.values())})
        body = "\n\n".join([init] * bool(members) + methods).replace("\n", "\n    ")
        self.definitions.append(f"class {name}(nnx.Module):\n    {body}")
        for place, part in enumerate(group):
            given = [f"{key}={values[place]}" for key, values in arguments.values()]
            self._made[part] = f"{name}({', '.join(given + ['rngs=rngs'] * draws)})"

    def _name(self, kind: type, members: set[str]) -> str:
        """A second class for one of PyTorch's is named after what it has or lacks."""
        first = self._first_members.setdefault(kind, members)
        more = [f"With_{x}" for x in sorted(members - first)] + [
            f"Without_{x}" for x in sorted(first - members)
        ]
        name = identifier(kind.__name__)
        name += more[0].title().replace("_", "") if more else ""
        numbered = (name + str(n) * (n > 1) for n in range(1, len(self._taken) + 2))
        self._taken.add(name := next(x for x in numbered if x not in self._taken))
        return name

    def _member(self, part: Part, name: str) -> str:
        child, settings = part.children[name], self._settings.child(part.path)
        if isinstance(child, Node):
            return _layer(child) if child.op == "member" else self._weight(child, settings, name)
        if child.kind == "class":
            return self._made[child]
        each = {key: self._member(child, name) for name, key in child.keys.items()}
        if child.kind == "dict":
            return f"nnx.Dict({', '.join(f'{key}={text}' for key, text in each.items())})"
        [count] = settings.of(name, len(each))
        return f"nnx.List(repeated({count}, [{', '.join(each.values())}]))"

    def _weight(self, weight: Node, settings: Settings, name: str) -> str:
        """Fresh values are the usual ones for such a weight, and not those of PyTorch's class."""
        sizes = settings.of(name, *weight.shape)
        shape = repr(sizes[0] if len(sizes) == 1 else tuple(sizes))
        is_gain = re.search(r"weight|scale|gamma|var|^[gD]$", name)
        flat = f"jnp.{'ones' if is_gain else 'zeros'}({shape})"
        if not is_trained(weight, self._graph):
            return f"nnx.Variable({formula(values_of(weight), most_listed=1) or flat})"
        if weight.value.squeeze().ndim < 2 or "bias" in name:
            return f"nnx.Param({flat})"
        return f"nnx.Param(0.02 * rngs.params.normal({tuple(sizes)}))"


def _layer(member: Node) -> str:
    layer = member.value
    given = [*map(repr, layer.sizes), *(f"{key}={x!r}" for key, x in layer.options.items())]
    return (
        f"{layer.kind}({', '.join(given + ['rngs=rngs'] * (layer.kind != 'DotProductAttention'))})"
    )


def _height(part: Part | Node) -> int:
    return 1 + max(map(_height, part.children.values()), default=0) if isinstance(part, Part) else 0


def _is_numeric(tree: ast.AST) -> bool:
    if isinstance(tree, ast.BinOp | ast.UnaryOp):
        return all(_is_numeric(x) for x in ast.iter_child_nodes(tree) if isinstance(x, ast.expr))
    return is_named(tree) or (isinstance(tree, ast.Constant) and type(tree.value) in (int, float))


def _meaning(tree: ast.AST) -> str:
    """Its text without the names of its numbers."""

    class Unnamed(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.Constant(evaluated(node)) if _is_numeric(node) else self.generic_visit(node)

    return ast.dump(Unnamed().visit(copy.deepcopy(tree)))


def _skeleton(method: str) -> str:
    """Its text without its numbers."""

    class Blank(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.Constant(0) if _is_numeric(node) else self.generic_visit(node)

    return ast.dump(Blank().visit(ast.parse(method)))


def _unified(trees: list[Any], hint: str, hole: Hole) -> Any:
    """What they have in common, with a hole wherever they differ."""
    first = trees[0]
    if len({*map(_meaning, trees)}) == 1:
        return max(trees, key=lambda tree: ast.dump(tree).count("'named'"))
    if isinstance(first, ast.keyword):
        return ast.keyword(first.arg, _unified([x.value for x in trees], f"={first.arg}", hole))
    if len({*map(_outline, trees)}) > 1 or any(map(_is_numeric, trees)):
        names = [
            x.args[0].value
            for tree in trees
            for x in ast.walk(tree)
            if is_named(x) and _is_numeric(tree)
        ]
        usual = f"{hint}_size" if _is_numeric(first) and hint != "value" else hint
        return hole(trees, hint[1:] if hint.startswith("=") else statistics.mode(names or [usual]))
    made = copy.copy(first)
    for name, value in ast.iter_fields(first):
        each = [getattr(tree, name) for tree in trees]
        if isinstance(value, list):
            setattr(made, name, [_unified(list(x), hint, hole) for x in zip(*each, strict=True)])
        elif isinstance(value, ast.AST):
            setattr(made, name, _unified(each, hint, hole))
    return made


def _outline(tree: Any) -> str:
    """What must be the same for two trees to be compared part by part."""
    if isinstance(tree, ast.Call):
        is_list = ast.unparse(tree.func) == "nnx.List"
        inner = len(tree.args[0].args[1].elts) if is_list else len(tree.args)  # type: ignore[attr-defined]
        called = (
            ast.unparse(tree.func)
            if isinstance(tree.func, ast.Name)
            or re.fullmatch(r"(nnx|jnp)\.\w+", ast.unparse(tree.func))
            else ""
        )
        return f"{called}{inner}{[x.arg for x in tree.keywords]}"
    fields = (
        len(x)
        if isinstance(x, list)
        else None
        if isinstance(x, ast.expr)
        else type(x)
        if isinstance(x, ast.AST)
        else x
        for _, x in ast.iter_fields(tree)
    )
    return f"{type(tree)}{[*fields]}"


def _annotation(values: list[str]) -> str:
    def kind(tree: Any) -> str:
        if _is_numeric(tree):
            is_float = any(
                isinstance(x, ast.Div) or type(getattr(x, "value", 0)) is float
                for x in ast.walk(tree)
            )
            return "float" if is_float else "int"
        if isinstance(tree, ast.Constant):
            return "None" if tree.value is None else type(tree.value).__name__
        called = ast.unparse(tree).partition("(")[0]
        kinds = {
            "": "tuple",
            "nnx.List": "nnx.List",
            "nnx.Param": "nnx.Param",
            "nnx.Variable": "nnx.Variable",
        }
        return kinds.get(
            called,
            "nnx.Module" if re.fullmatch(r"(nnx\.)?[A-Z]\w*", called) else "jax.typing.ArrayLike",
        )

    return " | ".join(sorted({kind(expression(x)) for x in values}, key=lambda x: (x == "None", x)))
