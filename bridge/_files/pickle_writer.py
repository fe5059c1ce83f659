"""Writes what `torch.save` would, a tensor at a time. That function needs them all at once."""

import collections
import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from bridge._files.pickles import import_torch
from bridge._files.safetensors import bytes_of
from minillm_jax._checkpoint.lazy_array import LazyArray

STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}
ALIGNMENT = 64  # Of each tensor in the file, so that it can be mapped.
ENTRY_HEADER = 30 + 20 + 4  # ZIP's own, ZIP64's sizes, and the start of our padding.


class _Storage(NamedTuple):
    number: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, torch: Any) -> None:
        super().__init__(file, protocol=2)
        self._torch = torch
        self.arrays: list[LazyArray] = []

    def reducer_override(self, value: Any) -> Any:
        """Called once for an array that stands twice, as a tied head does."""
        if not isinstance(value, LazyArray):
            return NotImplemented
        self.arrays.append(value)
        shape, storage = tuple(map(int, value.shape)), _Storage(len(self.arrays) - 1)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        arguments: Any = (storage, 0, shape, strides, False, collections.OrderedDict())
        return self._torch._utils._rebuild_tensor_v2, arguments

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        array = self.arrays[value.number]
        kind = getattr(self._torch, STORAGES[array.dtype.name])
        return "storage", kind, str(value.number), "cpu", int(math.prod(array.shape))


def write_pickle(path: Path, content: Any) -> None:
    """Each `LazyArray` in the content becomes a tensor."""
    pickler = _Pickler(structure := io.BytesIO(), import_torch(f"Writing {path.name}"))
    pickler.dump(content)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes | memoryview) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + ENTRY_HEADER + len(entry.filename)) % ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as opened:
                opened.write(data)

        add("data.pkl", structure.getvalue())
        add("byteorder", b"little")
        for number, array in enumerate(pickler.arrays):
            add(f"data/{number}", bytes_of(array))
        add("version", b"3\n")
