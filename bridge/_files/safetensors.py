"""safetensors files, whole or in shards, read and written a tensor at a time."""

import functools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

from minillm_jax._base.errors import InputError
from minillm_jax._checkpoint.checkpoint_writer import in_parts
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._io.paths import to_json

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
EXACT = {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8, "BOOL": np.bool_}
"""Counters and masks, which are only ever written back as they came."""


def read_safetensors(path: Path, only_floats: bool = False) -> Lazy:
    """`only_floats` passes over counters and masks, which would be refused."""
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
        if not (only_floats and dtype in ("I64", "BOOL"))
    }


def read_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "np") as file:
        return file.metadata() or {}


def usable_dtype(dtype: str, name: str, where: object) -> np.dtype:
    """From safetensors' name for it, or NumPy's."""
    for short, known in DTYPES.items():
        if dtype in (short, np.dtype(known).name):
            return np.dtype(known)
    raise InputError(
        f"{name} in {where} is {dtype}. Quantised and float64 weights cannot be kept exactly; "
        "save the model in float32, bfloat16 or float16."
    )


def write_safetensors(path: Path, tensors: Lazy, **metadata: str) -> None:
    """The library would hold all of a file's tensors at once."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # Aligned.
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    codes, end = {np.dtype(known): short for short, known in (DTYPES | EXACT).items()}, 0
    for name in names:
        tensor, span = tensors[name], [end, end := end + tensors[name].nbytes]
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(bytes_of(tensors[name]))


def write_shards(folder: Path, tensors: Lazy, shard_bytes: int) -> None:
    shards = in_parts(tensors, shard_bytes)
    if not shards[1:]:
        write_safetensors(folder / "model.safetensors", tensors)
        return
    shard_of: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file, {name: tensors[name] for name in names})
        shard_of |= dict.fromkeys(names, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_bytes(to_json(index))


def bytes_of(tensor: LazyArray) -> memoryview:
    array = np.asarray(tensor.read())
    assert (array.shape, array.dtype) == (tuple(tensor.shape), tensor.dtype)
    return array.ravel().view(np.uint8).data


def _read(path: Path, name: str) -> np.ndarray:
    # Opened anew each time, since the pages of a file that stays mapped count as memory.
    try:
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} changed while it was being read ({error}).") from None
