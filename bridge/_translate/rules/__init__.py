"""What each of PyTorch's functions is in JAX.

A rule takes the function's own arguments and returns text. A tensor or a size is a `Node`, which
prints as its variable, and `result` is the node of the call itself. A rule returns None for
arguments that it does not cover. Names that are not JAX's are those of `helpers.py`.
"""

import inspect

from bridge._translate.graph import Node, Refusal, leaves, mapped
from bridge._translate.rules import elementwise, indices, layers, shapes
from bridge._translate.rules.text import Text

RULES = elementwise.RULES | shapes.RULES | indices.RULES | layers.RULES
WHOLE = ("dropout", "dropout1d", "dropout2d")
"""These are written in Python, but are not looked into, since a pass makes layers of them."""


def text_of(node: Node) -> str:
    if node.template:
        every = [*map(repr, node.args)]
        return node.template.format(*every, all=", ".join(every), rest=", ".join(every[1:]))
    if node.op not in RULES:
        raise Refusal(f"{node.op}, which has no rule", node)
    rule = RULES[node.op]
    args, kwargs = mapped(lambda x: Text(x) if isinstance(x, str) else x, (node.args, node.kwargs))
    kwargs.pop("dtype", None)
    if not args and (first := kwargs.pop("input", None)):
        args = (first,)
    kwargs |= {"result": node} if "result" in inspect.signature(rule).parameters else {}
    is_plain = all(
        x is None or x is ... or isinstance(x, Node | int | float | complex | str)
        for x in leaves((args, kwargs))
    )
    try:
        text = rule(*args, **kwargs) if is_plain else None
    except TypeError:  # An argument that the rule does not take.
        text = None
    if text is None:
        raise Refusal(f"{node.op} with these arguments", node)
    return text
