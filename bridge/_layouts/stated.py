"""What is known of a model: from its config, from its tensors' shapes, and from flags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge._hints import Hints
from minillm_jax._errors import InputError, log, require, validated
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.initial import Shape


@dataclass(frozen=True)
class Stated:
    where: object
    config: Mapping[str, Any]
    shapes: Mapping[str, Shape]
    n_layers: int
    """As many as there are tensors for."""
    tied: bool
    """As the config says, or else as the tensors show."""
    hints: Hints

    def get(self, *keys: str) -> Any:
        return next((self.config[key] for key in keys if self.config.get(key) is not None), None)

    def size(self, key: str, tensor: str, axis: int = 0) -> Any:
        """The config's value, so that one that disagrees with the tensors is found out."""
        return self.get(key) or self.dimension(tensor, axis)

    def dimension(self, tensor: str, axis: int = 0) -> int:
        shape = self.shapes.get(tensor)
        if shape is None or len(shape) != 2:
            fault = "missing" if shape is None else f"of shape {shape}, not a matrix"
            raise InputError(
                f"The tensor {tensor} in {self.where} is {fault}; save the whole model."
            )
        return shape[axis]

    def setting(self, name: str, stated: Any, usual: float | None = None) -> Any:
        """One that no shape tells. Falling back on the `usual` is announced."""
        hint, flag = getattr(self.hints, name), f"--{name.replace('_', '-')}"
        require(
            None in (hint, stated) or hint == stated or name == "context_len",
            f"{self.where} says that {name} is {stated}, not {hint}; leave out {flag}.",
        )
        value = stated if hint is None else hint
        if value is None:
            require(
                usual is not None,
                f"{self.where} does not say what {name} is, and the weights cannot tell; give it "
                f"with {flag} ({name}= in Python).",
            )
            log.warning(
                "%s has no %s, so it is taken to be %g; see %s.", self.where, name, usual, flag
            )
            return usual
        require(
            type(value) in (int, float) and (value > 0 or name == "norm_eps"),
            f"{name} is {value!r} for {self.where}; it must be a positive number.",
        )
        return value

    def build(self, **fields: Any) -> ModelConfig:
        return validated(ModelConfig, fields, f"The config of {self.where}")
