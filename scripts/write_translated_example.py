"""Writes examples/translated/minillm.py again, from our twin of mini-llm."""

import shutil
import tempfile
from pathlib import Path

from torch import nn

import bridge
from bridge import twins

EXAMPLE = Path(__file__).parents[1] / "examples/translated/minillm.py"


def module() -> nn.Module:
    sizes = {"vocab_size": 2048, "context_len": 256, "d_model": 128, "n_layers": 3, "n_heads": 4}
    return twins.GPT(sizes | {"ffn_mult": 8 / 3, "dropout": 0.0, "tie_embeddings": True}).eval()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bridge.translate(module(), out=f"{folder}/port")
        shutil.copy(f"{folder}/port/model.py", EXAMPLE)


if __name__ == "__main__":
    main()
