"""Figures of two sets of logits, a few positions at a time, since a vocabulary may be large."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bridge._compare.report.tolerance import CHUNK, as_float64, relative_l2, sliceable


def by_positions(logits: Any) -> Iterator[torch.Tensor]:
    """In float64, each [batch, a few, vocab]."""
    batch, time, vocab = logits.shape
    logits, few = sliceable(logits), max(CHUNK // (batch * vocab), 1)
    return (as_float64(logits[:, start : start + few]) for start in range(0, time, few))


def logit_figures(ours: Any, pytorch: Any) -> tuple[dict[str, float], list[float]]:
    """The summary, and the error at each position."""
    columns = []
    for found, expected in zip(by_positions(ours), by_positions(pytorch), strict=True):
        difference, log_p = found - expected, expected.log_softmax(-1)
        at_each_position = [
            difference.abs().amax((0, 2)),
            (log_p.exp() * (log_p - found.log_softmax(-1))).sum(-1).mean(0),
            (found.argmax(-1) == expected.argmax(-1)).double().mean(0),
            difference.norm(dim=(0, 2)) / expected.norm(dim=(0, 2)).clamp_min(1e-300),
        ]
        columns.append(torch.stack(at_each_position))
    largest, kl, same_top, errors = torch.cat(columns, 1)
    figures = {
        "relative_l2": relative_l2(ours, pytorch),
        "largest_difference": float(largest.max()),
        "kl": float(kl.mean().clamp_min(0)),
        "top1_agreement": float(same_top.mean()),
    }
    return figures, errors.tolist()


def differing_places(found: Any, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """For outputs of [batch, time, features], whether each place differs beyond doubt."""
    apart, sizes = np.zeros((2, *expected.shape[:2]))
    for row, (one, other) in enumerate(zip(np.asarray(found), expected, strict=True)):
        counted = np.isfinite(other) & (other > np.float32(-1e8))
        one, other = (np.where(counted, x, 0).astype(np.float32) for x in (one, other))
        apart[row], sizes[row] = (
            np.linalg.norm(one - other, axis=-1),
            np.linalg.norm(other, axis=-1),
        )
    return ~(apart <= 2 * tolerance * np.maximum(sizes, np.sqrt(np.mean(sizes**2))))
