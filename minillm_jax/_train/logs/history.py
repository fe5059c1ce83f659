"""A run's metrics, with what its steps had cost by each of them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from minillm_jax._base.errors import require
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._io.paths import locate
from minillm_jax._model.sizes import flops_per_token
from minillm_jax._train.logs.metrics import METRICS, read_metrics

Cost = Literal["step", "tokens", "flops", "time"]
UNKNOWN = {
    "tokens": "does not say how many tokens a step has",
    "flops": "has frozen weights, or a module or loss of its own, so its cost is unknown",
    "time": "lacks the speed of some steps",
}


@dataclass(frozen=True)
class History:
    name: str
    rows: list[dict[str, Any]]
    record: RunRecord | None

    @classmethod
    def of(cls, name: str) -> "History":
        rows, folder = read_metrics(locate(name)), RunFolder(locate(name))
        require(rows, f"{name} has no steps in a {METRICS}; name a run folder that has trained.")
        return cls(name, rows, folder.record() if folder.exists() else None)

    @property
    def settings(self) -> dict[str, Any]:
        return (self.record and self.record.settings) or {}

    @property
    def metrics(self) -> list[str]:
        return list({name: None for row in self.rows for name in row if name != "step"})

    def values(self, metric: str) -> Float[np.ndarray, " rows"]:
        """NaN at the steps that lack it."""
        return np.array([row.get(metric) for row in self.rows], float)

    def spent(self, cost: Cost) -> Float[np.ndarray, " rows"] | None:
        """Up to each row, with what came before a branch. Time is in minutes. None if unknown."""
        steps, settings, record = self.values("step"), self.settings, self.record
        if cost == "step" or not (record and settings.get("seq_len")):
            return steps if cost == "step" else None
        earlier = record.branch.batches if record.branch else {}
        shapes = [*earlier.values(), (settings["batch_size"], settings["seq_len"])]
        of_each = np.array([rows * length for rows, length in shapes], float)
        stages = np.searchsorted([*earlier], steps)
        if cost == "time":
            rates = self.values("tokens_per_s")
            return np.cumsum(of_each[stages] / rates) / 60 if (rates > 0).all() else None
        if cost == "flops":
            changed = any(map(settings.get, ("freeze", "lora_rank", "dpo_beta")))
            if not record.model or record.module or record.loss_fn or changed:
                return None
            of_each *= [flops_per_token(record.model, length) for _, length in shapes]
        return np.cumsum(np.diff(steps, prepend=0) * of_each[stages])
