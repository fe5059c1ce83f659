"""Puts the file together: its constants, the helpers that it uses, and its own code."""

import ast
import collections
import functools
import itertools
import math
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge._translate.graph import Graph
from bridge._translate.names import identifier
from bridge._translate.settings import Settings
from bridge._translate.write.classes import Classes
from bridge._translate.write.functions import Functions
from bridge._translate.write.parts import Parts
from bridge._translate.write.repeats import evaluated, expression, is_named

IMPORTS = {
    "math": "import math",
    "Callable": "from collections.abc import Callable",
    "Path": "from pathlib import Path",
    "": "",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "nnx": "from flax import nnx",
}
BUILD = '"""With fresh weights, in train() mode. The translated ones are in weights/."""'
SPECIAL = {
    float(np.finfo(np.float32).max): "jnp.finfo(jnp.float32).max",
    float(np.finfo(np.float32).tiny): "jnp.finfo(jnp.float32).tiny",
    math.sqrt(2 / math.pi): "math.sqrt(2 / math.pi)",
    math.pi: "math.pi",
}


class Source(NamedTuple):
    text: str
    parts: Parts


def write_source(graph: Graph, settings: Settings) -> Source:
    parts, taken = Parts(graph), {*_helpers()}
    functions = Functions(graph, parts, taken)
    classes = Classes(graph, parts, settings, taken)
    name = classes.root.partition("(")[0]
    own = [text.replace("def _(", f"def {x}(", 1) for (_, text), x in functions.functions.items()]
    build = f"def build(rngs: nnx.Rngs) -> {name}:\n    {BUILD}\n    return {classes.root}"
    tree = ast.parse(text := "\n".join([*own, *classes.definitions, build]))
    finishing = _Finishing(tree, taken | {*re.findall(r"\b[A-Z_]+\b", text)})
    finishing.visit(tree)
    body = [*_used_helpers(tree), *map(_unparsed, tree.body)]
    constants = [f"{key} = {text}" for key, text in finishing.constants.items()]
    words = {
        x.id for x in ast.walk(ast.parse("\n".join(constants + body))) if isinstance(x, ast.Name)
    }
    imports = [line for word, line in IMPORTS.items() if word in words or not word]
    title = f'"""{name}, translated from PyTorch to Flax NNX."""'
    text = "\n\n".join([title, "\n".join(imports).strip(), "\n".join(constants), *body])
    return Source(_formatted(text), parts)


class _Finishing(ast.NodeTransformer):
    def __init__(self, tree: ast.AST, taken: set[str]) -> None:
        values = {(x.args[0].value, evaluated(x)) for x in ast.walk(tree) if is_named(x)}
        counts = collections.Counter(name for name, _ in values)
        self._vague = {name for name, count in counts.items() if count > 3}
        """A name with many values, as `out_channels` has, makes no constant."""
        self.constants: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._taken, self._class = taken, ""

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self._class = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", node.name)
        return self.generic_visit(node)

    def visit_Call(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if is_named(node):
            return self._constant(node.args[0].value, node.args[1])
        return _repeated(*node.args) if getattr(node.func, "id", "") == "repeated" else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """A rule may give a pair, of which one is used."""
        if isinstance(node.value, ast.Tuple) and isinstance(node.slice, ast.Constant):
            return self.visit(node.value.elts[node.slice.value])  # type: ignore[index]
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return expression(f"jnp.{node.id}") if node.id in ("inf", "nan") else node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        text = ast.unparse(self.generic_visit(node))
        return expression(text[1:-3] + "min") if text == "-jnp.finfo(jnp.float32).max" else node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        is_special = type(node.value) is float and node.value in SPECIAL
        return expression(SPECIAL[node.value]) if is_special else node  # type: ignore[index]

    def _constant(self, name: str, value: ast.expr) -> ast.expr:
        if (
            name in self._vague
            or isinstance(value, ast.Name)
            or "jnp" in (text := ast.unparse(value))
        ):
            return value
        number = evaluated(value, self._values)
        if (key := (name, repr(number))) not in self._names:
            wanted = name.strip("_").upper()
            wanted = f"{self._class}_{wanted}".upper() if wanted in self._taken else wanted
            self._names[key] = constant = identifier(wanted, self._taken)
            self._taken.add(constant)
            self.constants[constant], self._values[constant] = text, number
        return ast.Name(self._names[key])


def _unparsed(tree: ast.stmt) -> str:
    """With messages in short lines, and without the brackets that Python gives each tuple."""
    text = ast.unparse(tree) + "\n"
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Raise):
            message = statement.exc.args[0].value  # type: ignore[union-attr]
            lines = textwrap.wrap(message, 80, drop_whitespace=False)
            text = text.replace(repr(message), " ".join(map(repr, lines)))
        if isinstance(statement, ast.Return | ast.Assign) and isinstance(
            statement.value, ast.Tuple
        ):
            whole, value = ast.unparse(statement), ast.unparse(statement.value)
            text = (
                text.replace(f" {whole}\n", f" {whole.removesuffix(value)}{value[1:-1]}\n")
                if statement.value.elts[1:]
                else text
            )
    return text


def _repeated(count: ast.expr, listed: ast.List) -> ast.expr:
    texts, number = [*map(ast.unparse, listed.elts)], ast.unparse(count)
    period = next(n for n in range(1, len(texts) + 1) if texts == texts[:n] * (len(texts) // n))
    if period == len(texts) and (period > 1 or number == "1"):
        runs = [(text, len([*run])) for text, run in itertools.groupby(texts)]
        each = (f"*({text} for _ in range({n}))" if n > 1 else text for text, n in runs)
        return expression(f"[{', '.join(each)}]")
    if period == 1:
        return expression(f"[{texts[0]} for _ in range({number})]")
    turns = len(texts) // period if number.isdecimal() else f"({number}) // {period}"
    return expression(f"[layer for _ in range({turns}) for layer in ({', '.join(texts[:period])})]")


@functools.cache
def _helpers() -> dict[str, str]:
    source = (Path(__file__).parents[1] / "helpers.py").read_text(encoding="utf-8")
    found = (x for x in ast.parse(source).body if isinstance(x, ast.ClassDef | ast.FunctionDef))
    return {
        x.name: re.sub(r" +# type: .*", "", ast.get_source_segment(source, x) or "") for x in found
    }


def _used_helpers(tree: ast.AST) -> list[str]:
    def called(tree: ast.AST) -> set[str]:
        calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call)]
        cells = (x.args[0] for x in calls if getattr(x.func, "id", "") == "recurrent")
        bases = (base for x in ast.walk(tree) for base in getattr(x, "bases", ()))
        return {getattr(x, "id", "") for x in (*(x.func for x in calls), *cells, *bases)} & {
            *_helpers()
        }

    used = called(tree)
    used |= {name for one in used for name in called(ast.parse(_helpers()[one]))}
    return [text for name, text in _helpers().items() if name in used]


def _formatted(text: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length=100", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
