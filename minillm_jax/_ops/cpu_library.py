"""Compiles `kernels/` for this CPU on first use, and hands its kernels to XLA.

So the wheel stays pure Python, and fits every version of JAX.
"""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib

from minillm_jax._base.errors import log
from minillm_jax._io.paths import cache_folder, sync

SWITCH = "MINILLM_CPU_KERNELS"
SOURCE = Path(__file__).with_name("kernels") / "library.cc"
FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-fast-math", "-ffp-contract=fast", "-w"]
KERNELS = (
    "product",
    "few_rows",
    "grouped_product",
    "cross_entropy",
    "attention",
    "attention_gradients",
    "cached_attention",
)


def obstacle() -> str | None:
    """Why the kernels cannot be used. If they can, they are loaded when this returns."""
    if (switch := os.environ.get(SWITCH, "")).strip().lower() in ("0", "off", "false", "no"):
        return f"{SWITCH} is {switch}"
    return _load(os.environ.get("CXX") or "c++")


@functools.cache
def _load(compiler: str) -> str | None:
    try:
        command = shlex.split(compiler)
        if not (command and shutil.which(command[0])):
            return f"there is no C++ compiler named {compiler}"
        library = ctypes.CDLL(str(build([*command, *FLAGS])))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines() or [f"code {error.returncode}"]
        return f"{compiler} failed: {next((x for x in lines if 'error' in x), lines[0])}"
    except (OSError, RuntimeError, ValueError) as error:
        return f"they could not be built or loaded: {error}"
    for name in KERNELS:
        kernel = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(f"minillm_{name}", kernel, platform="cpu")
    return None


def build(command: list[str]) -> Path:
    """The compiled library, from the cache if it is there."""
    run = functools.partial(subprocess.run, capture_output=True, check=True)
    # Hosts share home folders. These macros name the compiler and each of this CPU's features.
    macros = run([*command, "-dM", "-E", "-x", "c++", os.devnull]).stdout
    texts = [file.read_bytes() for file in (SOURCE, *sorted(SOURCE.parent.glob("*.h")))]
    facts = (command, jaxlib.__version__, macros, texts)
    library = cache_folder() / "kernels" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        log.info("Compiling the kernels for this CPU, which is done once.")
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            draft, headers = Path(scratch, library.name), jax.ffi.include_dir()
            run([*command, "-shared", "-fPIC", "-I", headers, SOURCE, "-o", draft])
            sync(draft)
            draft.replace(library)
    return library
