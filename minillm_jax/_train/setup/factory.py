"""The class or function that `model=` or `--module FILE.py:NAME` gives, and building its module."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.errors import UnexpectedTracerError

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._base.user_code import building, described, named_object, required_arguments
from minillm_jax._checkpoint.snapshot import AnySnapshot
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import Skeleton, require_module
from minillm_jax._model.traits import traced_logits
from minillm_jax._ops.execution import Execution
from minillm_jax._train.sharded_init import InitProgram, trace_factory

KEEPS_TRACERS = (
    "{} is built under jit, and keeps a JAX array from one call to the next, as functools.cache "
    "does. Make that array with NumPy, or give a module that is built already."
)


class ModelFactory:
    """A module, or a class or function whose arguments may be `config` and `rngs`."""

    def __init__(self, named: Any, label: str, offers: Mapping[str, Any] = {}) -> None:
        """`label` is its name in messages, and `offers` are further arguments that it may take."""
        self._named, self._label, self._offers = named, label, offers
        self._arguments = [] if isinstance(named, nnx.Module) else _arguments(named)
        unknown = [name for name in self._arguments if name not in ("config", "rngs", *offers)]
        require(
            not unknown,
            f"{label} needs {', '.join(unknown)}, but can be given only config and rngs; give a "
            "function that supplies the rest.",
        )

    @classmethod
    def at(cls, address: str) -> "ModelFactory":
        return cls(named_object(address, "--module"), address)

    @property
    def takes_config(self) -> bool:
        return "config" in self._arguments

    def build(self, config: ModelConfig | None, seed: int) -> Any:
        """Calls it as it is, on one device."""
        if isinstance(self._named, nnx.Module):
            return self._named
        require(
            config or not self.takes_config,
            f"{self._label} takes a config, but the stored module had none; give a function that "
            "builds it without.",
        )
        offered = {"config": config, "rngs": nnx.Rngs(seed), **self._offers}
        with building(self._label):
            return self._named(**{name: offered[name] for name in self._arguments})

    def trace(self, config: ModelConfig | None, seed: int) -> tuple[Any, InitProgram | None]:
        """The module with abstract weights and the program for them, or else the whole module."""
        if isinstance(self._named, nnx.Module):
            return self._named, None
        try:
            module, init = trace_factory(lambda: self.build(config, seed))
            require(not _has_leak(module), "it keeps an array outside the module's attributes")
        except Exception as error:  # If it also fails untraced, that error is the one to show.
            try:
                Skeleton.of(module := self.build(config, seed))
                is_poisoned = _has_leak(module)
            except InputError as again:
                if not (is_poisoned := isinstance(again.__cause__, UnexpectedTracerError)):
                    raise again from again.__cause__
            require(not is_poisoned, KEEPS_TRACERS.format(self._label))
            log.warning(
                "%s cannot run under jit, so it is built whole on one device (%s).",
                self._label,
                described(error.__cause__ or error).splitlines()[0],
            )
            return module, None
        return module, init


def named_module(address: str | None, snapshot: AnySnapshot) -> nnx.Module | None:
    """The module for a stored run's arrays to fill."""
    config = snapshot.factory_config or snapshot.config
    return None if address is None else ModelFactory.at(address).trace(config, 0)[0]


def _has_leak(module: nnx.Module) -> bool:
    """Whether it uses an array that was traced and then kept in a closure or a cache."""
    try:
        constants = traced_logits(module, 2, Execution())[0].consts
        return any(isinstance(x, jax.core.Tracer) for x in constants)
    except Exception as error:  # Any other fault is for the real inputs to show.
        return isinstance(error, UnexpectedTracerError)


def _arguments(function: Any) -> list[str]:
    if not callable(function):
        require_module(function)
    bound = function if isinstance(function, functools.partial) else functools.partial(function)
    kind = bound.func if inspect.isclass(bound.func) else None
    if kind and kind.__init__ is object.__init__:
        return []
    # An NNX class hides its signature behind its metaclass's.
    plain = kind.__init__.__get__(object()) if kind else bound.func
    own = functools.partial(plain, *bound.args, **bound.keywords)
    parameters = inspect.signature(own).parameters
    passes_on = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    inherited = (
        ("config", "rngs")[len(bound.args) > 0 :]
        if kind and issubclass(kind, Decoder) and passes_on
        else ()
    )
    offered = [
        x for x in ("config", "rngs") if x in (*parameters, *inherited) and x not in bound.keywords
    ]
    return list(dict.fromkeys(offered + required_arguments(own)))
