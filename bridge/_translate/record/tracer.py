"""Records each call of a PyTorch function while the module runs on real tensors."""

import inspect
import numbers
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakIdKeyDictionary

from bridge._translate.graph import HELD, Node, Refusal, is_op, joined, leaves, mapped
from bridge._translate.names import is_number
from bridge._translate.record.frames import Frames
from bridge._translate.record.loan import Loan
from bridge._translate.record.rewrites import REWRITES, canonical
from bridge._translate.record.sizes import FloatSize, IntSize, guard, is_size, value_of
from bridge._translate.rules import RULES, WHOLE
from bridge._translate.rules.shapes import FACTORIES

READS = {"item", "tolist", "numpy", "array", "equal", "allclose", "contains", "is_nonzero"}
READS |= {"__bool__", "__int__", "__float__", "__index__"}
"""These hand a tensor's values to Python."""
RANDOM = {"rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "uniform"}
RANDOM |= {"rand_like", "randn_like", "exponential"}
EFFECTS = {"set": "an assignment to a tensor's attribute", "register_hook": "a hook on a gradient"}
SHAPE_ONLY = ("size", "zeros_like", "ones_like", "empty_like", "full_like")
RESHAPES = ("reshape", "unsqueeze", "squeeze", "flatten", "unflatten")


@dataclass
class _Bound:
    node: Node
    version: int
    """PyTorch counts the writes to a tensor and to all its views."""
    base: Tensor | None = None
    view: Node | None = None
    """How it was taken from its base."""


class Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, loan: Loan) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.refusal: Refusal | None = None
        """Kept, since the module may catch the exception."""
        self.is_open = True
        self._bound, self._loan = WeakIdKeyDictionary(), loan
        self.frames = Frames(module, self._find, loan.enter)
        self._stored = {x for x in module.state_dict(keep_vars=True).values() if torch.is_tensor(x)}
        self._paths: dict[int, str] = {}
        for path, part in module.named_modules():
            for name, x in (part._parameters | part._buffers | vars(part)).items():
                self._paths.setdefault(id(x), joined(path, name))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = kwargs or {}
        op, in_place, args, kwargs = canonical(func, args, given)
        if op in REWRITES:
            with self:
                if (result := REWRITES[op](*args, **kwargs)) is not NotImplemented:
                    return result
        if op in ("shape", "size"):
            shape = torch.Size([self._size(args[0], axis) for axis in range(args[0].ndim)])
            return (
                shape[value_of(axis)]
                if (axis := kwargs.get("dim", [*args, None][1])) is not None
                else shape
            )
        if op == "tensor" and isinstance(args[0] if args else None, np.ndarray):
            return func(*args, **given)  # It will be met as a constant.
        if op in ("set", "register_hook") or "out" in kwargs or kwargs.get("max_norm"):
            self._refuse(EFFECTS.get(op, f"{op}, which here writes to another tensor"))
        if op in READS:
            return self._read(func, args, given)
        if op not in RULES and op not in WHOLE and inspect.isfunction(func):
            with self:  # It is written in Python, so its own calls may have rules.
                return redispatch_function(func, types, args, given)
        return self._call(op, in_place, func, args, kwargs, given)

    def compute(self, op: str, template: str, func: Any, *args: Any) -> Any:
        """An operation on sizes."""
        value = func(*map(value_of, args))
        if not self.is_open:
            return value
        with torch._C.DisableTorchFunction():
            node = self._add(op, mapped(self.node_of, args), {}, value, func)
        node.template, node.is_data = template, False
        return (IntSize if type(value) is int else FloatSize)(self, node)

    def input(self, name: str, tensor: Tensor) -> Node:
        node = Node("input", (), {}, _blank(tensor), self.frames.root, path=name, is_data=True)
        node.learns = tensor.is_floating_point()
        self._bound[tensor] = _Bound(node, tensor._version)
        return node

    def refuse_hidden_draws(self) -> None:
        if self._loan.has_drawn:
            self._refuse("the random numbers that Python or NumPy drew just before")

    def node_of(self, x: Any) -> Any:
        if is_size(x):
            return x.traced
        if not isinstance(x, Tensor):  # NumPy's numbers and enums would print as themselves.
            kinds: Any = ((int, numbers.Integral), (float, numbers.Real))
            is_plain = is_number(x) or type(x) is bool
            return x if is_plain else next((to(x) for to, kind in kinds if isinstance(x, kind)), x)
        bound = self._bound.get(x) or self._held(x)
        if bound.version != x._version:
            if not (bound.view and bound.base is not None):
                self._refuse("a write through a view that cannot be followed back")
            bound.node, bound.version = (
                self._again(bound.view, self.node_of(bound.base)),
                x._version,
            )
        return bound.node

    def _call(self, op: str, in_place: bool, func: Any, args: Any, kwargs: Any, given: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = func(first := args[0].clone(), *args[1:], **kwargs) if in_place else None
            return (first if result is None else result) if in_place else func(*args, **kwargs)

        self.refuse_hidden_draws()
        operands, options = mapped(self.node_of, (args, kwargs))
        if in_place and self._root(args[0]).op in HELD:
            self._refuse(f"a call that changes the module's own {self._root(args[0]).path}")
        if not options.keys() & {"input", "other"} and _counts_data(op, operands):
            self._refuse(
                f"{'a mask as an index' if op == 'getitem' else op}, whose shape depends on data"
            )
        if op == "batch_norm" and kwargs.get("training") and args[1] is not None:
            self._refuse("running statistics that are not those of an nn.BatchNorm")
        real = mapped(value_of, (args, given))
        if op.startswith("dropout"):  # It drops nothing here, so both modes give the same values.
            func, real = lambda x, *_, **__: x if in_place else x.clone(), (args[:1], {})
        result = func(*real[0], **real[1])
        result = args[0] if in_place else result
        if not any(isinstance(x, Tensor) for x in leaves(result)):
            return result
        if not in_place and any(result is x for x in args):
            if op in ("to", "clone"):
                return result
            result = result.view_as(result)  # At other sizes it may be another tensor.
        if not (torch.is_grad_enabled() or op in SHAPE_ONLY or self.frames.has_own_backward):
            operands, options = mapped(self._detached, (operands, options))
        if op == "to" or (op not in FACTORIES and options.pop("dtype", None)):
            dtype = result.dtype
            cast: Any = (operands[:1], {}, _blank(args[0]).to(dtype), lambda x: x.to(dtype))
            operands = (self._add("to", *cast), *operands[1:])
        if op == "to":
            node = operands[0]
        else:
            node = self._add(op, operands, options, mapped(_blank, result), run)
        if _may_overflow(node, result):
            self._refuse("a product of integers that may not fit in JAX's 32 bits")
        if in_place:
            self._write(result, node)
        elif isinstance(result, Tensor):
            self._bind(result, node, args)
        else:
            self._bind_each(result, node, args)
        return None if op == "setitem" else result

    def _add(self, op: str, args: Any, kwargs: Any, value: Any, func: Any) -> Node:
        node = Node(op, args, kwargs, value, *self.frames.here(), func)
        sources = [] if op in SHAPE_ONLY else node.operands
        node.is_data = op in RANDOM or any(x.is_data for x in sources)
        is_exact = node.is_tensor and not (value.is_floating_point() or value.is_complex())
        node.learns = op != "detach" and not is_exact and any(x.learns for x in sources)
        self.nodes.append(node)
        return node

    def _bind(self, tensor: Tensor, node: Node, args: Any) -> None:
        base = args[0] if args and isinstance(args[0], Tensor) else None
        is_view = base is not None and torch._C._is_alias_of(base, tensor)  # type: ignore[attr-defined]
        self._bound[tensor] = _Bound(node, tensor._version, *((base, node) if is_view else ()))

    def _bind_each(self, result: Any, node: Node, args: Any) -> None:
        count = self._add("number", (node,), {}, len(result), len)
        count.template, count.is_data = "len({0})", False
        guard(IntSize(self, count), "eq", len(result), is_branch=False)
        for index, tensor in enumerate(result):
            if isinstance(tensor, Tensor):
                item = self._add("item", (node, index), {}, _blank(tensor), lambda x, n: x[n])
                self._bind(tensor, item, args)

    def _again(self, view: Node, base: Node) -> Node:
        first = self._again(view.args[0], base) if view.op == "item" else base
        return self._add(view.op, (first, *view.args[1:]), view.kwargs, view.value, view.func)

    def _write(self, tensor: Tensor, node: Node) -> None:
        """Gives it the new value, and its base too. Other views are taken again when read."""
        bound = self._bound[tensor]
        bound.node, bound.version = node, tensor._version
        if bound.base is None or (view := bound.view) is None:
            return
        old = self._bound[bound.base].node
        if view.op == "getitem":
            new = self._add("setitem", (old, view.args[1], node), {}, old.value, _with_item)
        elif view.op in RESHAPES:
            shape = tuple(self._size(old, axis).traced for axis in range(old.ndim))
            new = self._add("reshape", (node, shape), {}, old.value, torch.reshape)
        elif view.op == "transpose":
            new = self._add(view.op, (node, *view.args[1:]), view.kwargs, old.value, view.func)
        else:
            return
        self._write(bound.base, new)

    def _size(self, x: Any, axis: int) -> Any:
        node = x if type(x) is Node else (self._bound.get(x) or self._held(x)).node
        return IntSize(self, self._add("size", (node, axis), {}, node.shape[axis], Tensor.size))

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        operands, result = mapped(self.node_of, args), func(*mapped(value_of, args), **kwargs)
        drawn, bound = operands[0].args if is_op(operands[0], "lt") else (None, None)
        if is_op(drawn, "rand") and is_number(bound) and bound <= 0:  # type: ignore[operator]
            return result  # A layer is skipped with a probability of 0.
        if any(type(x) is Node and x.is_data for x in operands):
            self._refuse("a branch on data, or a tensor's values taken into Python")
        self._add("assume", operands, {}, result, func)
        return result

    def _held(self, tensor: Tensor) -> _Bound:
        is_parameter = isinstance(tensor, nn.Parameter) and tensor in self._stored
        if (tensor.requires_grad and not is_parameter) or torch._C._functorch.is_batchedtensor(
            tensor
        ):
            self._refuse("a tensor from code that cannot be traced, such as TorchScript or vmap")
        op = "weight" if tensor in self._stored and tensor.is_floating_point() else "table"
        node = Node(op, (), {}, tensor, *self.frames.here(), path=self._paths.get(id(tensor), ""))
        node.is_data = node.learns = is_parameter and op == "weight"
        self._bound[tensor] = bound = _Bound(node, tensor._version)
        return bound

    def _root(self, tensor: Tensor) -> Node:
        bound = self._bound[tensor]
        return bound.node if bound.base is None else self._root(bound.base)

    def _detached(self, x: Any) -> Any:
        if not (type(x) is Node and x.learns):
            return x
        return self._add("detach", (x,), {}, _blank(x.value), Tensor.detach)

    def _find(self, x: Any) -> Node | None:
        if is_size(x):
            return x.traced
        bound = self._bound.get(x) if isinstance(x, Tensor) else None
        return bound.node if bound else None

    def _refuse(self, what: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(what, Node("", (), {}, None, *self.frames.here()))
        raise self.refusal


def _counts_data(op: str, operands: Any) -> bool:
    given = [x for x in leaves(operands) if type(x) is Node and x.is_data and x.is_tensor]
    if op == "getitem":
        return any(x.dtype == torch.bool and x is not operands[0] for x in given)
    is_counting = op in ("nonzero", "argwhere", "unique", "unique_consecutive", "masked_select")
    return bool(given) and (is_counting or (op == "where" and len(operands) == 1))


def _may_overflow(node: Node, result: Any) -> bool:
    """As a hash does. The example's ids may be far smaller than others."""
    if node.op not in ("mul", "pow", "lshift") or not node.is_data or node.dtype != torch.int64:
        return False
    factors = [abs(x) for x in node.args if is_number(x)]
    return max(factors, default=0) >= 2**13 or bool((result.abs() >= 2**28).any())


def _blank(x: Any) -> Any:
    return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x


def _with_item(x: Tensor, index: Any, value: Any) -> Tensor:
    x = x.clone()
    x[index] = value
    return x
