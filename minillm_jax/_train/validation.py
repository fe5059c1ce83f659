"""A run's validation loss, and that of each of its sets."""

from collections.abc import Sequence

import numpy as np

from minillm_jax._evaluate import Scorer
from minillm_jax._model.skeleton import Arrays
from minillm_jax._train.feed import HeldOut


def validation_metrics(
    scorer: Scorer, sets: Sequence[HeldOut], arrays: Arrays, most: int
) -> dict[str, float]:
    means = [scorer(arrays, held_out.sequences, most).means for held_out in sets]
    weights = [x.weight for x in sets] if any(x.weight for x in sets) else None
    metrics = {
        f"val_{name}": float(np.average([one[name] for one in means], weights=weights))
        for name in means[0]
    }
    each = {f"val_loss/{x.name}": one["loss"] for x, one in zip(sets, means, strict=True) if x.name}
    return metrics | each
