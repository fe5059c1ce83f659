"""The one table of which attention kernel can do what."""

from collections.abc import Container

from minillm_jax._model.execution import Execution, Kernel
from minillm_jax._model.visibility import Visibility

FEATURES = {
    "dropout": "has no dropout",
    "repeatable dropout": "draws dropout from a counter of its own, which serves only the stock "
    "decoder and loss, without --deterministic, --scan-layers or --remat",
    "float32": "does not keep float32's precision",
    "segments": "cannot keep packed examples apart",
    "window": "has no window",
    "cap": "cannot cap the scores",
    "lookahead": "is always causal here",
}
"""What a layer can ask for, and how to say that a kernel lacks it."""

KERNELS: dict[Kernel, Container[str]] = {
    "xla": FEATURES,
    "splash": {"segments", "window", "cap"},
    "cudnn": {"segments", "window", "dropout"},
}
LONGEST_MASK = 2**15  # Tokens. A row's mask then takes 2 GiB.


def obstacle(
    run: Execution, visible: Visibility, time: int, head_dim: int, *, dropout: bool
) -> str | None:
    """Why the execution's kernel cannot serve such a layer."""
    asked = {
        "dropout": dropout,
        "repeatable dropout": dropout and run.tuning.dropout_seed is None,
        "float32": run.precision == "float32",
        "segments": visible.segments is not None,
        "window": visible.window is not None,
        "cap": visible.cap is not None,
        "lookahead": not visible.causal,
    }
    for feature, lacking in FEATURES.items():
        if asked[feature] and feature not in KERNELS[run.kernel]:
            return f"{run.kernel} {lacking}"
    if run.kernel == "cudnn" and head_dim not in range(8, run.tuning.largest_head + 1, 8):
        return f"cudnn needs a head size of 8, 16, ... {run.tuning.largest_head}"
    if run.kernel == "cudnn" and asked["segments"] and time > LONGEST_MASK:
        return f"cudnn's mask for packed examples is too large past {LONGEST_MASK:,} tokens"
    return None
