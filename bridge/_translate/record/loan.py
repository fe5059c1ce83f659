"""Makes a module ready to be traced, and afterwards leaves it, and Python, as they were."""

import builtins
import contextlib
import copy
import inspect
import random
import sys
from collections.abc import Container, Iterator
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
from torch import nn

from bridge._translate.names import is_number, named, plain
from bridge._translate.record.sizes import STAND_INS
from bridge._translate.settings import Settings, config_of

Mode = Literal["exporting", "compiling", "eager"]
"""What the module is told of its call. Libraries avoid branches on data in the first two."""


class Loan:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack, self._entered = stack, set[int]()
        self._states = random.getstate(), np.random.get_state()
        stack.callback(random.setstate, self._states[0])
        stack.callback(np.random.set_state, self._states[1])

    @property
    def has_drawn(self) -> bool:
        """From a generator that the tracer cannot see."""
        ours, then = np.random.get_state(), self._states[1]
        return random.getstate() != self._states[0] or not all(map(np.array_equal, ours, then))

    def enter(self, names: dict[str, Any]) -> None:
        """Gives the globals of one of the model's files the stand-ins that can follow a size."""
        package = str(names.get("__name__")).partition(".")[0]
        is_theirs = package not in (*sys.stdlib_module_names, "torch", "numpy", "jax")
        if (
            id(names) in self._entered
            or not is_theirs
            or "._translate" in str(names.get("__name__"))
        ):
            return
        self._entered.add(id(names))
        for name, own in (vars(builtins) | names).items():
            if id(own) in STAND_INS:
                undo = (names.__setitem__, name, own) if name in names else (names.pop, name)
                self._stack.callback(*undo)
                names[name] = STAND_INS[id(own)]


@contextlib.contextmanager
def lent(module: nn.Module, training: Container[nn.Module], mode: Mode) -> Iterator[Loan]:
    """Its numbers know their names meanwhile, and whatever it sets on itself is undone."""
    parts, settings = dict(module.named_modules()), Settings(module)
    configs = [vars(x) for x in map(config_of, parts.values()) if x is not None]
    with contextlib.ExitStack() as stack:
        for table in (*configs, *(x for one in parts.values() for x in (vars(one), one._buffers))):
            stack.enter_context(mock.patch.dict(table))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(mock.patch("torch.compiler._is_compiling_flag", mode != "eager"))
        stack.enter_context(mock.patch("torch.compiler._is_exporting_flag", mode == "exporting"))
        for path, part in parts.items():
            # Flax's layer has both of a batch norm's modes.
            part.training = part in training and not is_norm(part)
            for name, x in vars(part).items() if not is_native(part) else ():
                if is_number(x):
                    vars(part)[name] = settings.child(path).attribute(name, plain(x))
        for config in configs:
            config.update({k: named(k, plain(x)) for k, x in config.items() if is_number(x)})
        loan = Loan(stack)
        for function in _functions(module):
            loan.enter(function.__globals__)
        yield loan


def _functions(module: nn.Module) -> list[Any]:
    """Those that may run. Any other is entered at its first operation, which can be too late."""
    own = (x for part in module.modules() for x in (type(part).forward, *vars(part).values()))
    first = [inspect.unwrap(x) for x in own if inspect.isfunction(x)]
    near = (x.__globals__.get(name) for x in first for name in x.__code__.co_names)
    return [*first, *filter(inspect.isfunction, near)]


def parts_that_train(module: nn.Module) -> set[nn.Module]:
    """People freeze a part's dropout and statistics by hand, or in a `train` of their own."""
    parts = [*module.modules()]
    if module.training or all(type(x).train is nn.Module.train for x in parts):
        return {x for x in parts if x.training or not module.training}
    tensors = (x for one in parts for x in (one._parameters | one._buffers | vars(one)).values())
    blanks = {id(x): _blank(x) for x in tensors if torch.is_tensor(x)}
    twin = copy.deepcopy(module, blanks)  # Its `train` may change weights, as LoRA's does.
    twin.train()
    return {x for x, same in zip(parts, twin.modules(), strict=True) if same.training}


def _blank(x: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(x, device="cpu")  # It takes no memory until it is written.
    return nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank


def is_native(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)
