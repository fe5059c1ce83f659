"""PyTorch tensors to NumPy arrays and back, bfloat16 included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch


def on_host(array: Any) -> np.ndarray:
    """Shares the array's memory where it can."""
    if not isinstance(array, torch.Tensor):
        return np.asarray(array)
    tensor = array.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A copy."""
    copy = np.array(array, order="C")
    if copy.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
