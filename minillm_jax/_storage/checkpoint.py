"""One checkpoint: arrays that Orbax writes, and a manifest whose presence commits them.

Arrays are read back with TensorStore, on which Orbax is built, so that one array, or one device's
part of it, can be read with no other host taking part.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath
from jaxtyping import Array, Bool, UInt32

from minillm_jax._errors import CheckFailed, InputError
from minillm_jax._files import is_local, read_json, to_json, write_whole
from minillm_jax._storage.snapshot import Lazy, LazyArray

if TYPE_CHECKING:
    import orbax.checkpoint

MANIFEST = "checkpoint.json"
PART_BYTES = 2**28  # What a streamed write holds in memory at once.
ALWAYS_FINITE = ("weights.", "mu.", "nu.")  # Other state may start at infinity, as a minimum does.


class DamagedCheckpoint(InputError):
    pass


class Checkpoint:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        with self._reading():
            manifest = read_json(folder / MANIFEST)
            self.step: int = manifest["step"]
            self.val_loss: float | None = manifest["val_loss"]
            self.entries: dict[str, dict[str, Any]] = manifest["arrays"]

    def lazy(self, prefix: str) -> Lazy:
        """The arrays of one group, such as "weights."."""
        return {
            name.removeprefix(prefix): LazyArray(
                tuple(entry["shape"]), np.dtype(entry["dtype"]), functools.partial(self._read, name)
            )
            for name, entry in self.entries.items()
            if name.startswith(prefix)
        }

    def restore(self, shardings: Mapping[str, jax.sharding.Sharding]) -> dict[str, Array]:
        """Each host reads only what its own devices hold. Follow it with `verify`."""

        def restored(name: str) -> Array:
            if 0 in self.entries[name]["shape"]:
                return jax.device_put(self._read(name), shardings[name])
            stored = self._open(name)
            return jax.make_array_from_callback(
                stored.shape, shardings[name], lambda part: stored[part].read().result()
            )

        with self._reading():
            return {name: restored(name) for name in shardings}

    def verify(self, arrays: Mapping[str, Array]) -> None:
        with self._reading():
            for name, (checksum, _) in _examine(arrays).items():
                self._compare(name, checksum)

    def _open(self, name: str) -> tensorstore.TensorStore:
        part = f"{self.folder / self.entries[name]['part']}/"
        base = {"driver": "file", "path": part} if is_local(part) else part
        kvstore = {"driver": "ocdbt", "base": base, "path": name}
        return tensorstore.open({"driver": "zarr", "kvstore": kvstore}, read=True).result()

    def _read(self, name: str) -> np.ndarray:
        if 0 in (entry := self.entries[name])["shape"]:
            return np.zeros(entry["shape"], entry["dtype"])
        with self._reading():
            array = self._open(name).read().result()
            self._compare(name, _checksum(array))
        return array

    def _compare(self, name: str, checksum: Any) -> None:
        if int(checksum) != self.entries[name]["checksum"]:
            raise ValueError(f"{name} does not match its checksum")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, OSError) as error:
            raise DamagedCheckpoint(
                f"The checkpoint {self.folder} is damaged or unfinished ({_brief(error)}); "
                "an earlier one is needed."
            ) from None


class Writer:
    """Saves arrays from their devices. It returns once they are on the host, and writes later."""

    def __init__(self) -> None:
        self._checkpointer: orbax.checkpoint.AsyncCheckpointer | None = None
        self._folder: epath.Path | None = None

    def save(
        self,
        folder: epath.Path,
        arrays: Mapping[str, Array],
        step: int,
        val_loss: float | None,
        on_commit: Callable[[], None],
    ) -> None:
        import orbax.checkpoint as ocp  # Slow to import, and reading does not need it.

        self.wait()
        entries = {}
        for name, (checksum, finite) in _examine(arrays).items():
            if not finite and name.startswith(ALWAYS_FINITE):
                raise CheckFailed(f"{name} is not finite after step {step}, so it was not saved.")
            entries[name] = _entry(arrays[name], "arrays-0", checksum)

        def commit() -> None:  # Orbax calls this on the first host, when all have written.
            _commit(folder, entries, step, val_loss)
            on_commit()

        options = ocp.AsyncOptions(timeout_secs=3600, post_finalization_callback=commit)
        self._checkpointer, self._folder = (
            ocp.AsyncCheckpointer(_handler(), async_options=options),
            folder,
        )
        with _writing(folder):
            self._checkpointer.save(folder / "arrays-0", args=ocp.args.PyTreeSave(_filled(arrays)))

    def wait(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer is not None:
            with _writing(self._folder):
                checkpointer.close()


def write_streamed(folder: epath.Path, arrays: Lazy, step: int) -> None:
    import orbax.checkpoint as ocp

    entries: dict[str, Any] = {}
    for index, names in enumerate(in_parts(arrays, PART_BYTES)):
        part, values = f"arrays-{index}", {name: arrays[name].read() for name in names}
        entries |= {name: _entry(value, part, _checksum(value)) for name, value in values.items()}
        with _writing(folder), ocp.Checkpointer(_handler()) as checkpointer:
            checkpointer.save(folder / part, args=ocp.args.PyTreeSave(_filled(values)))
        values.clear()
    _commit(folder, entries, step, None)


def in_parts(arrays: Lazy, most_bytes: int) -> list[list[str]]:
    """The names in order, cut into runs of at most `most_bytes` or of one array."""
    parts: list[list[str]] = []
    room = 0
    for name, array in arrays.items():
        if array.nbytes > room:
            parts.append([])
            room = most_bytes
        parts[-1].append(name)
        room -= array.nbytes
    return parts


def _handler() -> "orbax.checkpoint.PyTreeCheckpointHandler":
    import orbax.checkpoint as ocp

    # Spelt out, since `_open` relies on them. Weights barely compress, and trying is slow.
    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)


def _filled(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Orbax refuses an array with no elements, of which the manifest says everything."""
    return {name: array for name, array in arrays.items() if array.size}


def _entry(array: Array | np.ndarray, part: str, checksum: Any) -> dict[str, Any]:
    return {
        "part": part,
        "shape": array.shape,
        "dtype": array.dtype.name,
        "checksum": int(checksum),
    }


def _commit(
    folder: epath.Path, entries: Mapping[str, Any], step: int, val_loss: float | None
) -> None:
    write_whole(folder / MANIFEST, to_json({"step": step, "val_loss": val_loss, "arrays": entries}))


def _checksum(array: Any) -> UInt32[Array, ""]:
    """The sum of the bit patterns: exact, and so the same however the array is sharded."""
    bits = min(8 * array.dtype.itemsize, 32)
    whole = array.reshape(-1) if array.dtype.itemsize > 4 else array
    return whole.view(f"uint{bits}").sum(dtype=np.uint32)


def _examine(arrays: Mapping[str, Array]) -> dict[str, tuple[int, bool]]:
    # One at a time: with dozens of collectives in flight, CPU hosts deadlock.
    return {name: jax.device_get(_examine_one(array)) for name, array in arrays.items()}


@jax.jit
def _examine_one(array: Array) -> tuple[UInt32[Array, ""], Bool[Array, ""]]:
    return _checksum(array), jnp.isfinite(array).all()


@contextlib.contextmanager
def _writing(folder: epath.Path | None) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:  # TensorStore reports a full disk as a ValueError.
        raise InputError(
            f"The checkpoint {folder} could not be written ({_brief(error)}). Earlier ones are "
            "whole; make room, and run the same command again."
        ) from None


def _brief(error: Exception) -> str:
    """TensorStore appends pages of specs and source locations, each in square brackets."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
