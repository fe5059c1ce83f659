"""Reads from Python's stack which call an operation belongs to, and what its values are called."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from bridge._translate.graph import Node, Scope, leaves

OURS, TORCH = (f"{folder}/" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
MODULE_CALL = nn.Module._call_impl.__code__
OWN_BACKWARD = torch.autograd.Function.apply.__code__


class Frames:
    def __init__(
        self, module: nn.Module, find: Callable[[Any], Node | None], enter: Callable[[Any], None]
    ) -> None:
        """`find` gives a value's node, and `enter` is told the globals of each function met."""
        self._paths = {part: path for path, part in module.named_modules()}
        self._find, self._enter = find, enter
        self.root = Scope("module", type(module).__name__, "")
        self.bottom: FrameType | None = None
        self._stack: list[tuple[FrameType, Scope, bool]] = []

    @property
    def has_own_backward(self) -> bool:
        self.here()
        return any(frame.f_code is OWN_BACKWARD for frame, *_ in self._stack)

    def here(self) -> tuple[Scope, str]:
        frames, frame = list[FrameType](), sys._getframe(1)
        while frame is not self.bottom and frame.f_back:
            frames += [] if frame.f_code.co_filename.startswith(OURS) else [frame]
            frame = frame.f_back
        frames.reverse()
        pairs = zip(frames, self._stack, strict=False)
        kept = sum(frame is old for frame, (old, *_) in pairs)
        # A frame that has returned still shows its variables.
        for frame, scope, has_names in reversed(self._stack[max(kept - 1, 0) :]):
            if has_names:
                self._read_names(frame, scope)
        del self._stack[kept:]
        for frame in frames[kept:]:
            self._stack.append((frame, *self._opened(frame)))
        own = [x for x in frames if not x.f_code.co_filename.startswith(TORCH)] or [
            x for x in frames if x.f_code.co_name == "forward"
        ]
        place = f"{own[-1].f_code.co_filename}, line {own[-1].f_lineno}" if own else ""
        return self._stack[-1][1] if self._stack else self.root, place

    def _opened(self, frame: FrameType) -> tuple[Scope, bool]:
        """Its scope, and whether its variables give names."""
        code, parent = frame.f_code, self._stack[-1][1] if self._stack else self.root
        own = frame.f_locals.get("self")
        path = self._paths.get(own) if isinstance(own, nn.Module) else None
        if code is MODULE_CALL:
            is_new = path and path != parent.path
            return Scope(
                "module", type(own).__name__, path or "", parent
            ) if is_new else parent, False
        if not code.co_filename.startswith(TORCH):
            self._enter(frame.f_globals)
        is_forward = code.co_name == "forward" and path == parent.owner.path
        if code.co_name.startswith("<") or (code.co_filename.startswith(TORCH) and not is_forward):
            return parent, False
        if is_forward and not parent.owner.parameters:
            scope = parent.owner
        else:
            kind: Any = "inline" if path is not None or code.co_name == "forward" else "function"
            scope = Scope(kind, code.co_name, parent.path, parent)
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        given = leaves([frame.f_locals.get(name) for name in arguments])
        scope.parameters = [*filter(None, map(self._find, given))]
        self._read_names(frame, scope)
        return scope, True

    def _read_names(self, frame: FrameType, scope: Scope) -> None:
        for name, value in frame.f_locals.items():
            if (node := self._find(value)) and name not in node.names.setdefault(scope, []):
                node.names[scope].append(name)
