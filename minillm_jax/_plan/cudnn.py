"""cuDNN's attention for a card that is not there: the real call, and its workspace."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from jax._src.cudnn import fused_attention_stablehlo as cudnn

from minillm_jax._ops.fused import Use

VERSION = (9, 19)
"""The release whose answers `workspace` follows."""


@contextlib.contextmanager
def cudnn_for(capability: float) -> Iterator[None]:
    """Answers the questions that JAX would put to the library and the card."""
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 10_000 * VERSION[0] + 100 * VERSION[1],
        check_compute_capability=lambda least: capability >= float(least),
        is_cuda_compute_capability_equal=lambda other: capability == float(other),
    ):
        yield


def workspace(use: Use, deterministic: bool) -> int:
    """The bytes of one backward call. XLA asks the card for them, and with none it counts 0."""
    positions = use.rows * use.heads * (time := use.time + use.time % 2)
    row_sums = 4 * positions
    ungrouped_keys_and_values = 2 * 2 * positions * use.dim * (use.kv_heads < use.heads)
    # Adding up the queries' gradient in a fixed order takes the gradient of every score.
    for_queries = 2 * positions * time if deterministic else 4 * positions * use.dim
    return row_sums + ungrouped_keys_and_values + for_queries
