"""A folder from `torch.distributed.checkpoint`, as FSDP and torchtitan save.

Its `.metadata` is a pickle that says where each rank's chunk of each tensor lies. A chunk is a
small `torch.save` file inside a `.distcp` file.
"""

import functools
import io
import math
import pickle
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge._files.pickles import StandIn, import_torch, lazy_tensor
from bridge._files.safetensors import usable_dtype
from minillm_jax._base.errors import InputError, require
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._io.paths import read_range

METADATA = ".metadata"


class Chunk(NamedTuple):
    place: tuple[slice, ...]
    file: Path
    start: int
    length: int


class _AsData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})


def read_distributed(metadata: Path, state_keys: Sequence[str]) -> Lazy:
    """The tensors under one of `state_keys`, or else those at the top."""
    try:
        with metadata.open("rb") as file:
            stated = _AsData(file).load().state
        groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for key, entry in stated["state_dict_metadata"].items():
            *owner, name = (stated.get("planner_data") or {}).get(key, [key])
            is_a_tensor = entry.name.endswith("TensorStorageMetadata")
            if is_a_tensor and _size(entry.state["size"]):  # A single number is a step or a loss.
                groups[tuple(owner)][name] = key
        owners = [owner for owner in groups if owner and owner[-1] in state_keys] or [()]
        require(not owners[1:], f"{metadata.parent} holds two models; save one alone.")
        require(
            groups[owners[0]],
            f"{metadata.parent} has no state dict, bare or under {', '.join(state_keys[:3])}.",
        )
        places = {_index(key.state): where.state for key, where in stated["storage_data"].items()}
        return {
            name: _tensor(key, stated["state_dict_metadata"][key].state, places, metadata.parent)
            for name, key in groups[owners[0]].items()
        }
    except (InputError, OSError):
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{metadata} is not that of a torch.distributed.checkpoint folder ({error!r:.200}); "
            "copy it again."
        ) from None


def _index(state: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    return state["fqn"], _size(state["offset"]) if state.get("offset") else ()


def _size(size: StandIn) -> tuple[int, ...]:
    return tuple(map(int, size.arguments[0]))


def _tensor(key: str, entry: dict[str, Any], places: dict[Any, Any], folder: Path) -> LazyArray:
    shape, chunks = _size(entry["size"]), []
    for chunk in entry["chunks"]:
        offsets, sizes = _size(chunk.state["offsets"]), _size(chunk.state["sizes"])
        if not math.prod(sizes):
            continue
        where = places[key, offsets]
        file, start, length = folder / where["relative_path"], where["offset"], where["length"]
        require(file.parent == folder, f"{folder / METADATA} names {file}, outside its folder.")
        require(not where.get("transform_descriptors"), f"{file} is compressed; save it plainly.")
        require(
            file.is_file() and file.stat().st_size >= start + length,
            f"The shard {file} is missing or cut short; copy every rank's file.",
        )
        place = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
        chunks.append(Chunk(place, file, start, length))
    dtype = usable_dtype(entry["properties"].state[0].name.removeprefix("torch."), key, folder)
    return LazyArray(shape, dtype, functools.partial(_read, key, shape, dtype, chunks))


def _read(key: str, shape: tuple[int, ...], dtype: np.dtype, chunks: list[Chunk]) -> np.ndarray:
    torch = import_torch("Reading a torch.distributed.checkpoint folder")
    whole, is_filled = np.empty(shape, dtype), np.zeros(shape, bool)
    for place, file, start, length in chunks:
        content = io.BytesIO(read_range(file, start, start + length))
        try:
            tensor = torch.load(content, "cpu", weights_only=True)
            whole[place] = lazy_tensor(tensor, key, file).read().reshape(whole[place].shape)
        except (RuntimeError, ValueError, AttributeError, pickle.UnpicklingError):
            raise InputError(f"{key} is damaged in {file}; copy it again.") from None
        is_filled[place] = True
    require(is_filled.all(), f"No rank has saved a part of {key}; save the checkpoint again.")
    return whole
