"""The port, the module and the inputs that `parity` and `match` are pointed to."""

import inspect
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.user_code import building, named_objects, required_arguments
from minillm_jax._checkpoint.snapshot import AnySnapshot
from minillm_jax._io.paths import exists, locate
from minillm_jax._io.transfer import local_copy
from minillm_jax._model.config import ModelConfig
from minillm_jax._train.setup.factory import ModelFactory


@dataclass(frozen=True)
class GivenPort:
    model: Any
    params: Any = None

    @property
    def holder(self) -> Any:
        """What has the weights."""
        return self.model if self.params is None else self.params

    def holding(self, holder: Any) -> "GivenPort":
        return GivenPort(holder) if self.params is None else GivenPort(self.model, holder)


class Named:
    def __init__(self, seed: int, inputs: str | None = None, **addresses: str | None) -> None:
        """Each keyword is a flag's name, with its FILE.py:NAME."""
        self._inputs, self._seed = inputs, seed
        code = inputs if inputs and not inputs.lower().endswith((".npy", ".npz")) else None
        flags = sorted(addresses.items(), key=lambda item: item[0] != "torch_module")
        self._addresses = {
            f"--{name.replace('_', '-')}": address
            for name, address in (*flags, ("inputs", code))
            if address is not None
        }
        if "--torch-module" in self._addresses:
            import torch

            torch.manual_seed(seed)  # So that fresh weights are the same ones each time.
        self.objects = named_objects(self._addresses)

    def module(self) -> Any:
        import torch

        address, made = self._addresses["--torch-module"], self.objects["--torch-module"]
        if callable(made) and not isinstance(made, torch.nn.Module):
            needs = ", ".join(required_arguments(made))
            require(not needs, f"{address} needs {needs}; name a function that supplies that.")
            with building(address):
                made = made()
        return made

    def port_holding(self, snapshot: AnySnapshot, where: object) -> GivenPort:
        """The port, made from a checkpoint's config and filled with its arrays."""
        module = self.port(snapshot.factory_config or snapshot.config).model
        return GivenPort(snapshot.to_model(module, where))

    def port(self, config: ModelConfig | None = None) -> GivenPort:
        """A class, or a function of at most `config` and `rngs` or `key`, makes the port."""
        flag = "--jax-module" if "--jax-module" in self.objects else "--module"
        address, made = self._addresses[flag], self.objects[flag]
        if inspect.isclass(made) or (inspect.isroutine(made) and not _takes_inputs(made)):
            factory = ModelFactory(made, address, offers={"key": jax.random.key(self._seed)})
            require(
                config or not factory.takes_config,
                f"{address} takes a config, which only a checkpoint can give; name a function "
                "that builds it without.",
            )
            made = factory.build(config, self._seed)
        if isinstance(made, tuple) and len(made) == 2:
            return GivenPort(*made)
        require(
            callable(made) or isinstance(made, nnx.Module),
            f"{address} gives a {type(made).__name__}; name an NNX or Equinox module, a function "
            "of the inputs, or a pair (apply, params).",
        )
        return GivenPort(made)

    def inputs(self) -> Any:
        if "--inputs" in self.objects:
            with building(self._addresses["--inputs"]):
                named = self.objects["--inputs"]
                return named() if callable(named) else named
        if self._inputs is None:
            return None
        path = locate(self._inputs)
        require(exists(path), f"There is no file of inputs at {path}; check the path.")
        try:
            loaded = np.load(local_copy(path))
            if isinstance(loaded, np.ndarray):
                return loaded
            is_unnamed = all(name.startswith("arr_") for name in loaded)
            return tuple(loaded.values()) if is_unnamed else dict(loaded)
        except Exception as error:  # A damaged file can raise nearly anything.
            raise InputError(
                f"{path} is not a file of numbers from np.save or np.savez ({error})."
            ) from None

    @property
    def files(self) -> list[str]:
        addresses = [address.rpartition(":")[0] for address in self._addresses.values()]
        return addresses + ([self._inputs] if self._inputs else [])


def _takes_inputs(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    variadic = any(one.kind is one.VAR_POSITIONAL for one in parameters)
    return variadic or bool({*required_arguments(function)} - {"config", "rngs", "key"})
