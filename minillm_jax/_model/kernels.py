"""The one table of which attention kernel can do what, and the choice between them."""

from collections.abc import Container
from typing import NamedTuple

import jax

from minillm_jax._model.config import ModelConfig, Precision
from minillm_jax._model.execution import Kernel
from minillm_jax._model.visibility import Visibility

FEATURES = {
    "dropout": "has no dropout",
    "float32": "does not keep float32's precision",
    "segments": "cannot keep packed examples apart",
    "window": "has no window",
    "lookahead": "is always causal here",
}
"""What a layer can ask for, and how to say that a kernel lacks it."""


class Abilities(NamedTuple):
    features: Container[str]
    head_dims: range | None = None


KERNELS: dict[Kernel, Abilities] = {
    "xla": Abilities(FEATURES),
    "splash": Abilities({"segments", "window"}),
    "cudnn": Abilities({"window"}, range(8, 129, 8)),
}


def needs(visible: Visibility, *, dropout: bool, precision: Precision) -> list[str]:
    asked = {
        "dropout": dropout,
        "float32": precision == "float32",
        "segments": visible.segments is not None,
        "window": visible.window is not None,
        "lookahead": not visible.causal,
    }
    return [feature for feature in FEATURES if asked[feature]]


def obstacle(kernel: Kernel, needed: list[str], head_dim: int) -> str | None:
    features, sizes = KERNELS[kernel]
    for feature in needed:
        if feature not in features:
            return f"{kernel} {FEATURES[feature]}"
    if sizes is not None and head_dim not in sizes:
        return f"{kernel} needs a head size of {sizes[0]}, {sizes[1]}, ... {sizes[-1]}"
    return None


def choose_kernel(
    device: jax.Device, config: ModelConfig, precision: Precision, *, packed: bool = False
) -> tuple[Kernel, str]:
    """The fastest training kernel that computes the right thing on this device, and why."""
    if device.platform == "cpu":
        return "xla", "a CPU has no fused kernel"
    fused: Kernel = "splash" if device.platform == "tpu" else "cudnn"
    needed = needs(Visibility(), dropout=config.dropout > 0, precision=precision)
    if reason := obstacle(fused, needed + ["segments"] * packed, config.head_dim):
        return "xla", reason
    if fused == "splash":
        return fused, "the fused kernel for TPUs"
    if "nvidia" not in device.device_kind.lower() or float(device.compute_capability) < 8:
        return "xla", "cuDNN needs an NVIDIA GPU of compute capability 8.0 or later"
    return fused, "the fused kernel for NVIDIA GPUs"
