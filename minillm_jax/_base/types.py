"""Names for types that several packages share. It imports no JAX, so `--help` stays quick."""

from typing import Literal

Shape = tuple[int, ...]
Precision = Literal["float32", "mixed", "bfloat16"]
Remat = Literal["none", "minimal", "full"]
Activation = Literal["silu", "gelu_tanh"]
TokenDtype = Literal["uint16", "uint32", "int64"]
