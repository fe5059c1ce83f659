"""Made-up accelerators. Our code is told that it is on one, and JAX lowers for it."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from minillm_jax._ops.execution import Execution
from minillm_jax._train.devices.mesh import make_mesh


def gpu(kind, capability):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


H100, A100, T4 = gpu("NVIDIA H100", "9.0"), gpu("A100-SXM4-40GB", "8.0"), gpu("Tesla T4", "7.5")
B200 = gpu("NVIDIA B200", "10.0")
MI300 = gpu("AMD Instinct MI300X", "gfx942")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")


@contextlib.contextmanager
def pretending(device):
    """Meshes are of this machine's CPU devices all the same."""

    def on_cpus(shape, devices):
        return make_mesh(shape, jax.devices()[: len(devices)])

    def at_least(capability):
        return float(device.compute_capability) >= float(capability)

    with (
        mock.patch.object(Execution, "platform", device.platform),
        mock.patch("minillm_jax._train.devices.placement.make_mesh", on_cpus),
        mock.patch.object(cudnn, "check_cudnn_version", lambda: 91500),
        mock.patch.object(cudnn, "check_compute_capability", at_least),
    ):
        yield
