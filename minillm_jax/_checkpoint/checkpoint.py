"""One checkpoint: arrays that Orbax wrote, and a manifest whose presence commits them.

Arrays are read back with TensorStore, on which Orbax is built, so that one array, or one device's
part of it, can be read with no other host taking part.
"""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import tensorstore
from etils import epath
from jaxtyping import Array, Bool, UInt32

from minillm_jax._base.errors import InputError, cause_of, is_storage_fault, require, validated
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.migrations import was_left_unmerged
from minillm_jax._checkpoint.plain_path import plain_path
from minillm_jax._io.claim import PATIENCE, kvstore_spec
from minillm_jax._io.documents import parse_json
from minillm_jax._io.paths import is_local, require_place_for_a_run, retried, to_json

T = TypeVar("T")

MANIFEST = "checkpoint.json"
UNFINISHED = ".unfinished"
"""Marks a folder that is being written or removed, so that it is not taken for a damaged one."""
PART = re.compile(r"arrays-[0-9]+")
# How TensorStore says that it could read, and found a part missing, cut short or garbled.
PROOF_OF_DAMAGE = re.compile(
    r"(?!.*(OS error|os_error_code))"
    r"(NOT_FOUND|DATA_LOSS|OUT_OF_RANGE|.*(Not enough data|Error decoding))",
    re.DOTALL,
)
ARRAYS_AT_ONCE = 16


class DamagedCheckpoint(InputError):
    """A checksum differs, or a part is missing. A read that fails proves no such thing."""


@dataclass(frozen=True)
class Entry:
    part: str
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str
    checksum: int

    def __post_init__(self) -> None:
        require(PART.fullmatch(self.part), f"part is {self.part!r}")
        require(self.dtype in np.sctypeDict, f"dtype is {self.dtype!r}")


@dataclass(frozen=True)
class Manifest:
    step: int
    val_loss: pydantic.FiniteFloat | None
    arrays: dict[str, Entry]
    base: str | None = None
    """The digest of the run's base, if it has one."""


class Checkpoint:
    def __init__(self, folder: epath.Path) -> None:
        require_place_for_a_run(folder)
        self.folder = folder
        content = self._attempt((folder / MANIFEST).read_bytes)
        try:
            manifest = validated(Manifest, parse_json(content, MANIFEST), MANIFEST)
            require(
                str(manifest.step) == folder.name or not folder.name.isdecimal(),
                f"{MANIFEST} is of step {manifest.step}",
            )
        except InputError as error:
            raise self._damaged(str(error)) from None
        self.step, self.val_loss, self.entries = manifest.step, manifest.val_loss, manifest.arrays
        self.base = manifest.base

    @property
    def digest(self) -> str:
        checksums = sorted((name, entry.checksum) for name, entry in self.entries.items())
        return hashlib.sha256(to_json(checksums)).hexdigest()[:32]

    def lazy(self, prefix: str) -> Lazy:
        """The arrays of one group, such as "weights."."""
        return {
            name.removeprefix(prefix): LazyArray(
                entry.shape, np.dtype(entry.dtype), functools.partial(self._read, name)
            )
            for name, entry in self.entries.items()
            if name.startswith(prefix)
        }

    def restore(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, Array]:
        """Each host reads only what its own devices hold. Follow it with `verify`."""

        context = tensorstore.Context(PATIENCE)

        def restored(name: str) -> Array:
            stored = self._open(name, context)
            parts = shardings[name].addressable_devices_indices_map(stored.shape).values()
            distinct = {
                repr(part): part for part in parts
            }  # A slice has no hash before Python 3.12.
            reads = {key: stored[part].read() for key, part in distinct.items()}
            return jax.make_array_from_callback(
                stored.shape, shardings[name], lambda part: reads[repr(part)].result()
            )

        with ThreadPoolExecutor(ARRAYS_AT_ONCE) as pool:  # Each takes several round trips.
            attempts = [functools.partial(restored, name) for name in shardings]
            return dict(zip(shardings, pool.map(self._attempt, attempts), strict=True))

    def verify(self, arrays: Mapping[str, Array]) -> None:
        for name, (checksum, _) in examine(arrays).items():
            self._compare(name, checksum)

    def _open(self, name: str, context: tensorstore.Context) -> tensorstore.TensorStore:
        entry = self.entries[name]
        if 0 in entry.shape:
            return tensorstore.array(np.zeros(entry.shape, entry.dtype))
        part = plain_path(self.folder) / entry.part
        base = {"driver": "file", "path": f"{part}/"}
        if not is_local(part):
            base = kvstore_spec(f"{part}/")
        elif was_left_unmerged(part):
            base["path"] += "ocdbt.process_0/"
        spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
        stored = tensorstore.open(spec, read=True, context=context).result()
        if (stored.shape, stored.dtype.numpy_dtype) != (entry.shape, np.dtype(entry.dtype)):
            raise self._damaged(f"{name} has another shape or dtype than {MANIFEST} says")
        return stored

    def _read(self, name: str) -> np.ndarray:
        array = self._attempt(
            lambda: self._open(name, tensorstore.Context(PATIENCE)).read().result()
        )
        self._compare(name, checksum_of(array))
        return array

    def _compare(self, name: str, checksum: Any) -> None:
        if int(checksum) != self.entries[name].checksum:
            raise self._damaged(f"{name} does not match its checksum")

    def _attempt(self, read: Callable[[], T]) -> T:
        def is_damage(error: Exception) -> bool:
            return isinstance(error, FileNotFoundError) or bool(PROOF_OF_DAMAGE.match(str(error)))

        def is_fault(error: Exception) -> bool:
            return type(error) is ValueError or is_storage_fault(error)

        try:
            return retried(read, lambda error: is_fault(error) and not is_damage(error))
        except Exception as error:
            if not is_fault(error):
                raise
            if is_damage(error):
                raise self._damaged(cause_of(error)) from None
            raise InputError(
                f"The checkpoint {self.folder} could not be read ({cause_of(error)}). It is left "
                "as it is; mend the cause, and run the same command again."
            ) from None

    def _damaged(self, cause: str) -> DamagedCheckpoint:
        return DamagedCheckpoint(f"The checkpoint {self.folder} is damaged ({cause}).")


def checksum_of(array: Any) -> UInt32[Array, ""]:
    """The sum of the bit patterns: exact, and so the same however the array is sharded."""
    bits = min(8 * array.dtype.itemsize, 32)
    whole = array.reshape(-1) if array.dtype.itemsize > 4 else array
    return whole.view(f"uint{bits}").sum(dtype=np.uint32)


def examine(arrays: Mapping[str, Array]) -> dict[str, tuple[int, bool]]:
    # One at a time: with dozens of collectives in flight, CPU hosts deadlock.
    return {name: jax.device_get(_examine_one(array)) for name, array in arrays.items()}


@jax.jit
def _examine_one(array: Array) -> tuple[UInt32[Array, ""], Bool[Array, ""]]:
    return checksum_of(array), jnp.isfinite(array).all()
