"""What a callback is told after each step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minillm_jax._base.errors import InputError, require
from minillm_jax._train.objective import require_free_name


class Event:
    """A step that the devices may still be working on. Only `metrics` and `model` wait for it."""

    def __init__(
        self, step: int, read_metrics: Callable[[], dict[str, float]], copy_model: Callable[[], Any]
    ) -> None:
        self.step = step
        """The steps done, this one included."""
        self._read_metrics = read_metrics
        self._copy_model: Callable[[], Any] | None = copy_model
        self._row: dict[str, float] | None = None
        self._logged: dict[str, Any] = {}
        self.samples: list[tuple[str, str]] = []
        """The prompts and texts that have been logged at this step."""
        self._model: Any = None

    @property
    def metrics(self) -> dict[str, float]:
        """This step's line of `metrics.jsonl`."""
        if self._row is None:
            self._row = self._read_metrics()
        return self._row | {name: float(value) for name, value in self._logged.items()}

    @property
    def model(self) -> Any:
        """A copy of the module after this step. It can be kept, and changing it changes no run."""
        if self._model is None:
            if self._copy_model is None:
                raise InputError(f"Step {self.step} is over; take event.model inside the callback.")
            self._model = self._copy_model()
        return self._model

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Adds scalars to this step's line of `metrics.jsonl`, and to TensorBoard."""
        require(self._copy_model, f"Step {self.step} is over; call event.log inside the callback.")
        for name, value in metrics.items():
            require_free_name(name, "A callback")
            is_number = np.ndim(value) == 0 and hasattr(value, "__float__")
            require(is_number, f"A callback must log {name} as one number, not as {value!r}.")
        self._logged |= metrics

    def log_sample(self, prompt: str, text: str) -> None:
        """Adds a line to `samples.jsonl`."""
        require(self._copy_model, f"Step {self.step} is over; log inside the callback.")
        require(isinstance(prompt, str) and isinstance(text, str), "A sample is two strings.")
        self.samples.append((prompt, text))

    def _close(self) -> None:
        """The next step is about to use up the arrays that the model would be copied from."""
        self._copy_model = None


class Callback:
    """A function of an `Event` is callback enough. Subclass this to hear of more than the steps."""

    def on_start(self, step: int, model: Callable[[], Any]) -> None:
        """Before this launch's first step. `model()` copies the module as it is after `step`."""

    def __call__(self, event: Event) -> None:
        """After each step."""

    def on_end(self) -> None:
        """After this launch's last step, also if a signal or an error ended it."""


Listener = Callable[[Event], object]
