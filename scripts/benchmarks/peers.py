"""The PyTorch models to race: our twins, or the originals if there is a path to them."""

import ctypes
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from scripts import originals

AS_ON_INTEL = """
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_intel_cpu(void) { return 1; }
int mkl_serv_cpuiszen(void) { return 0; }
"""


def is_amd() -> bool:
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def tune() -> None:
    """Gives PyTorch, before its import, our trainer's malloc settings and its fastest matmuls.

    MKL picks slow kernels on a CPU that is not Intel's, so on AMD's we answer its check of the
    maker. That is faster than calling oneDNN, and also speeds up attention.
    """
    from minillm_jax._train.devices.allocator import keep_freed_memory

    keep_freed_memory()
    if is_amd():
        with tempfile.TemporaryDirectory() as folder:
            command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/maker.so"]
            subprocess.run(command, input=AS_ON_INTEL, text=True, check=True)
            ctypes.CDLL(f"{folder}/maker.so", ctypes.RTLD_GLOBAL)


def tuned_name(name: str, on_cpu: bool) -> str:
    return f"{name}, MKL as on Intel" if on_cpu and is_amd() else name


def module(preset: str, folder: Path | None, seq_len: int = 0) -> Any:
    from bridge import twins
    from bridge._layouts.registry import LAYOUTS
    from minillm_jax import ModelConfig

    config = ModelConfig.preset(preset, **{"context_len": seq_len} if seq_len else {})
    fields = LAYOUTS[config.init]._config(config, {})
    if folder:
        return originals.build(config.init, fields, folder)
    return (twins.PicoDecoder if config.init == "pico" else twins.GPT)(fields)


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
