"""The two original PyTorch models, imported from a folder outside this repository.

The folder holds `minillm/model.py`, with its `config.py`, and `pico/pico_decoder.py`.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

FOLDER = Path(os.environ.get("MINILLM_ORIGINALS") or Path(__file__).parents[2] / "shared/originals")


def build(layout: str, fields: Mapping[str, Any], folder: Path = FOLDER) -> Any:
    """mini-llm's `GPT` or Pico's `PicoDecoder`, with fresh weights."""
    if layout == "minillm":
        config = _imported("config", folder / "minillm/config.py").ModelConfig(**fields)
        return _imported("original_minillm", folder / "minillm/model.py").GPT(config)
    pico = _imported("original_pico", folder / "pico/pico_decoder.py")
    pico.RoPE._freqs_cis_tensor = None  # Otherwise it keeps the first model's theta.
    return pico.PicoDecoder(SimpleNamespace(**fields))


@functools.cache
def _imported(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode  # The folder is not ours.
    try:
        spec.loader.exec_module(module)
    finally:
        sys.dont_write_bytecode = before
    return module
