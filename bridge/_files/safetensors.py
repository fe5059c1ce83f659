"""safetensors files, whole or in shards, read a tensor and written a shard at a time."""

import functools
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from minillm_jax._errors import InputError
from minillm_jax._files import to_json
from minillm_jax._storage.checkpoint_writer import in_parts
from minillm_jax._storage.snapshot import Lazy, LazyArray

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def read_safetensors(path: Path) -> Lazy:
    try:
        with safetensors.safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (part.get_shape(), part.get_dtype()) for name, part in slices.items()}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated or not safetensors ({error}); copy it again."
        ) from None
    return {
        name: LazyArray(
            tuple(shape), usable_dtype(dtype, name, path), functools.partial(_read, path, name)
        )
        for name, (shape, dtype) in found.items()
    }


def usable_dtype(dtype: str, name: str, where: object) -> np.dtype:
    """From safetensors' name for it, or NumPy's."""
    for short, known in DTYPES.items():
        if dtype in (short, np.dtype(known).name):
            return np.dtype(known)
    raise InputError(
        f"{name} in {where} is {dtype}. Quantised and float64 weights cannot be kept exactly; "
        "save the model in float32, bfloat16 or float16."
    )


def write_safetensors(folder: Path, tensors: Lazy, shard_bytes: int) -> None:
    shards = in_parts(tensors, shard_bytes)
    shard_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if shards[1:]
            else "model.safetensors"
        )
        # safetensors would write an array that is not contiguous in the order of its memory.
        arrays = {name: np.ascontiguousarray(tensors[name].read()) for name in names}
        try:
            safetensors.numpy.save_file(arrays, folder / file, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # The library leaves it private.
        arrays.clear()
        shard_of |= dict.fromkeys(names, file)
    if shards[1:]:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": shard_of}
        (folder / "model.safetensors.index.json").write_bytes(to_json(index))


def _read(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, since the pages of a file that stays mapped count as memory.
    try:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} changed while it was being read ({error}).") from None
