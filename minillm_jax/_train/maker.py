"""Builds the module that `--module FILE.py:NAME` names."""

import inspect
from collections.abc import Mapping
from typing import Any

from flax import nnx

from minillm_jax._errors import require
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import require_module
from minillm_jax._user_code import building, named_object, required_arguments


class Maker:
    """NAME is a module, or a class or function whose arguments may be `config` and `rngs`."""

    def __init__(self, address: str, named: Any = None, offers: Mapping[str, Any] = {}) -> None:
        """`named` is what the address names, if that is known. `offers` are further arguments."""
        self.address, self._offers = address, offers
        self._named = named_object(address, "--module") if named is None else named
        self.arguments = [] if isinstance(self._named, nnx.Module) else _arguments(self._named)
        unknown = [name for name in self.arguments if name not in ("config", "rngs", *offers)]
        require(
            not unknown,
            f"{address} needs {', '.join(unknown)}, but can be given only config and rngs; name a "
            "function that supplies the rest.",
        )

    @property
    def takes_config(self) -> bool:
        return "config" in self.arguments

    def __call__(self, config: ModelConfig | None, seed: int = 0) -> nnx.Module:
        require(
            config or not self.takes_config,
            f"{self.address} takes a config, but the stored module had none; name a function that "
            "builds it without.",
        )
        require_module(made := self.make(config, seed))
        return made

    def make(self, config: ModelConfig | None, seed: int) -> Any:
        if isinstance(self._named, nnx.Module):
            return self._named
        offered = {"config": config, "rngs": nnx.Rngs(seed), **self._offers}
        with building(self.address):
            return self._named(**{name: offered[name] for name in self.arguments})


def named_module(address: str | None, config: ModelConfig | None) -> nnx.Module | None:
    return None if address is None else Maker(address)(config)


def _arguments(function: Any) -> list[str]:
    if not callable(function):
        require_module(function)
    is_class = inspect.isclass(function)
    # An NNX class hides its signature behind its metaclass's.
    own = function.__init__.__get__(object()) if is_class else function
    if is_class and function.__init__ is object.__init__:
        return []
    parameters = inspect.signature(own).parameters
    passes_on = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    inherits = is_class and issubclass(function, Decoder) and passes_on
    offered = [name for name in ("config", "rngs") if name in parameters or inherits]
    return list(dict.fromkeys(offered + required_arguments(own)))
