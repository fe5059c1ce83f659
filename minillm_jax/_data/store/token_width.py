"""How many bytes a token takes in a file that has no header to say."""

from typing import NamedTuple

import numpy as np
from etils import epath

from minillm_jax._base.errors import require
from minillm_jax._base.types import TokenDtype
from minillm_jax._io.paths import read_range

DTYPES = {"uint16": "<u2", "uint32": "<u4", "int64": "<i8"}
LARGEST_VOCABULARY = 2**22
SAMPLE_BYTES, TELLING = 2**16, 16


class Width(NamedTuple):
    """What is known of it besides the file."""

    vocab_size: int = 0
    stated: TokenDtype | None = None


UNKNOWN = Width()


def dtype_of(path: epath.Path, size: int, known: Width) -> str:
    """Read in halves, a wide id is a lower half of any size and an upper one near 0."""
    if known.stated:
        return DTYPES[known.stated]
    if size % 4:
        return "<u2"
    starts = {0, max(size - SAMPLE_BYTES, 0) // 16 * 8}
    sample = b"".join(read_range(path, at, at + SAMPLE_BYTES) for at in sorted(starts))
    ids = np.frombuffer(sample, "<u4")
    lower, upper = int((ids & 0xFFFF).max()), int(ids.max()) >> 16
    if ids.max() >= LARGEST_VOCABULARY or not ids.any():
        return "<u2"
    if len(ids) >= TELLING and lower >= 8 * upper:
        return "<i8" if size % 8 == 0 and not ids[1::2].any() else "<u4"
    require(
        known.vocab_size <= max(2**16, ids.max()),
        f"{path} has no header, and its ids could be of 16 bits or of 32; say which with "
        "--token-dtype.",
    )
    return "<u2"
