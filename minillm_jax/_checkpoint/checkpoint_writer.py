"""Writes a checkpoint through Orbax, and commits it once that has finished."""

import concurrent.futures
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Array

from minillm_jax._base.errors import CheckFailed, writing
from minillm_jax._checkpoint.checkpoint import MANIFEST, UNFINISHED, checksum_of, examine
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.plain_path import plain_path
from minillm_jax._io.paths import make_folder, remove, sync, to_json, write_whole

if TYPE_CHECKING:
    import orbax.checkpoint

PART_BYTES = 2**28  # What a streamed write holds in memory at once.
ALWAYS_FINITE = ("weights.", "mu.", "nu.", "momentum.")
"""Other state may start at infinity, as a minimum does."""


class Writer:
    """Saves arrays from their devices. It returns once they are on the host, and writes later."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._saving: concurrent.futures.Future[None] | None = None

    def save(
        self,
        folder: epath.Path,
        arrays: Mapping[str, Array],
        step: int,
        val_loss: float | None,
        on_commit: Callable[[], None],
        base: str | None = None,
    ) -> None:
        """The first host must have begun the folder, and it alone commits."""
        import orbax.checkpoint as ocp  # Slow to import, and reading does not need it.

        self.wait()
        entries = {}
        for name, (checksum, finite) in examine(arrays).items():
            if not finite and name.startswith(ALWAYS_FINITE):
                raise CheckFailed(f"{name} is not finite after step {step}, so it was not saved.")
            entries[name] = _entry(arrays[name], "arrays-0", checksum)
        options, what = ocp.AsyncOptions(timeout_secs=3600), f"The checkpoint {folder}"
        checkpointer = ocp.AsyncCheckpointer(_handler(), async_options=options)
        with writing(what):
            contents = ocp.args.PyTreeSave(_filled(arrays))
            checkpointer.save(plain_path(folder) / "arrays-0", args=contents)

        def finish() -> None:
            with writing(what):
                checkpointer.close()  # Orbax's own callback would come before its last rename.
                if jax.process_index() == 0:
                    _commit(
                        folder,
                        {"step": step, "val_loss": val_loss, "base": base, "arrays": entries},
                    )
                    on_commit()

        self._saving = self._thread.submit(finish)

    def then(self, action: Callable[[], None]) -> None:
        """In the background, once the checkpoint that is being written has been committed."""
        before = self._saving

        def follow() -> None:
            if before:
                before.result()
            action()

        self._saving = self._thread.submit(follow)

    def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()


def _without_traceback(record: logging.LogRecord) -> bool:
    """Orbax logs each error that it is about to raise, and we say it in a sentence."""
    return record.levelno < logging.ERROR or "orbax" not in record.pathname


def write_streamed(folder: epath.Path, arrays: Lazy, step: int) -> None:
    import orbax.checkpoint as ocp

    make_folder(folder)
    entries: dict[str, Any] = {}
    alone = ocp.options.MultiprocessingOptions()
    if jax.distributed.is_initialized():  # Or Orbax would wait for the other hosts to write too.
        this = ocp.multihost.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    for index, names in enumerate(in_parts(arrays, PART_BYTES)):
        part, values = f"arrays-{index}", {name: arrays[name].read() for name in names}
        entries |= {name: _entry(value, part, checksum_of(value)) for name, value in values.items()}
        checkpointer = ocp.Checkpointer(_handler(alone), multiprocessing_options=alone)
        with writing(f"The checkpoint {folder}"), checkpointer:
            checkpointer.save(plain_path(folder) / part, args=ocp.args.PyTreeSave(_filled(values)))
        values.clear()
    _commit(folder, {"step": step, "val_loss": None, "base": None, "arrays": entries})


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


def _handler(hosts: Any = None) -> "orbax.checkpoint.PyTreeCheckpointHandler":
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_without_traceback)
    # Spelt out, since reading relies on them. Weights barely compress, and trying is slow.
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=True,
        use_zarr3=False,
        use_compression=False,
        multiprocessing_options=hosts or ocp.options.MultiprocessingOptions(),
    )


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


def _commit(folder: epath.Path, manifest: Mapping[str, Any]) -> None:
    sync(folder, deep=True)
    write_whole(folder / MANIFEST, to_json(manifest))
    for above in (folder.parent, folder.parent.parent):
        sync(above)
    remove(folder / UNFINISHED)
