"""Other people's programs, which tests and benchmarks compare with. They go into build/."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]


def packages(name: str) -> str:
    """A folder for Python's path, with requirements/NAME.txt and none of what that depends on."""
    folder, requirements = ROOT / "build" / name, ROOT / f"requirements/{name}.txt"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
    _once(name, requirements.read_text(), [*pip, "--target", folder, "-r", requirements])
    return str(folder)


def llama_cpp() -> Path | None:
    """The folder of its programs: LLAMA_CPP, or conda-forge's build if there is a micromamba."""
    if "LLAMA_CPP" in os.environ:
        return Path(os.environ["LLAMA_CPP"])
    if not shutil.which("micromamba"):
        return None
    folder, wanted = ROOT / "build/llama-cpp", "llama.cpp=*=cpu*"
    _once(
        folder.name, wanted, ["micromamba", "create", "-qyp", folder, "-c", "conda-forge", wanted]
    )
    return folder / "bin"


def native_llama_cpp() -> Path:
    """llama-batched-bench, compiled for this CPU, since conda-forge's build uses SSE3 alone.

    It takes CMake, a C++ compiler and several minutes. The source comes with llama-cpp-python's.
    """
    folder, script = ROOT / "build/llama-cpp-native", ROOT / "scripts/build_llama_cpp"
    _once(folder.name, script.read_text(), [script, sys.executable, folder])
    return folder / "bin/llama-batched-bench"


def _once(name: str, version: str, command: Sequence[str | Path]) -> None:
    """Test processes run side by side, so one installs and the others wait."""
    (ROOT / "build").mkdir(exist_ok=True)
    with (ROOT / f"build/{name}.installed").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        if Path(record.name).read_text() != version:
            subprocess.run(command, check=True)
            record.truncate(0)
            record.write(version)
