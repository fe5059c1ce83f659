"""The PyTorch models to race: our twins, or the originals if there is a path to them."""

from pathlib import Path
from typing import Any

from scripts import originals


def module(preset: str, folder: Path | None, seq_len: int = 0) -> Any:
    from bridge import twins
    from bridge._layouts import LAYOUTS
    from minillm_jax import ModelConfig

    config = ModelConfig.preset(preset, **{"context_len": seq_len} if seq_len else {})
    fields = LAYOUTS[config.init]._config(config, {})
    if folder:
        return originals.build(config.init, fields, folder)
    return (twins.PicoDecoder if config.init == "pico" else twins.GPT)(fields)


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
